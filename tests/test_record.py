"""The record's store, written through the Recorder interface and read through Run."""

import asyncio
import json
import random
import shutil
import socket
import sqlite3
import subprocess
import sys
import uuid
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from postgres import postgres_url  # noqa: F401

from plangate import InputError, Run, StorageError
from plangate.record import open_recorder
from plangate.record.recorder import Event, ModelCalled, RunCompleted, RunStarted, ToolCalled


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.heavy)])
def place(request, tmp_path):
    url = request.getfixturevalue("postgres_url") if request.param == "postgres" else None
    return {"home": tmp_path / "home", "database_url": url}


class Turn:
    """Reports one root run."""

    def __init__(self, place, id="run", thread="thread", task="Why?"):
        self.id, self.place, self.recorder, self.clock = id, place, open_recorder(**place), 1000
        self.recorder.run_started(RunStarted(id, id, None, "turn", "lead", thread, task, 1000, {}))

    def model(self, messages, system="You are lead.", tools=(), tokens=(100, 10, 50), model="m", reply="Yes."):
        self.clock += 1
        said = (system, tools, messages, AIMessage(reply), None, *tokens, self.clock - 1, self.clock)
        self.recorder.model_call(ModelCalled(self.id, self.id, "lead", "agent", "talk", model, *said))

    def tool(self, args, result, run=None, during=(1000, 1001)):
        self.recorder.tool_call(ToolCalled(run or self.id, self.id, "lead", "c1", "look", args, result, "ok", *during))

    def child(self, id, started, ended, after=()):
        self.recorder.run_started(RunStarted(id, self.id, self.id, "child", id, "t", "", started, {"after": after}))
        self.recorder.run_completed(RunCompleted(id, self.id, "completed", "", ended))

    def end(self, outcome="completed"):
        self.recorder.run_completed(RunCompleted(self.id, self.id, outcome, "Because.", self.clock + 1))
        return self.read()

    def read(self):
        asyncio.run(self.recorder.flush())
        return Run.open(self.id, **self.place)


def test_what_was_reported_is_read_back(place):
    turn, tools = Turn(place), [{"type": "function", "function": {"name": "look"}}]
    asked = {"id": "c1", "name": "look", "args": {"key": "é"}}
    history = [HumanMessage("Why?"), AIMessage("", tool_calls=[asked]), ToolMessage("x" * 500, tool_call_id="c1")]
    turn.model(history, tools=tools)
    history.append(HumanMessage("appended after the report"))
    turn.tool({"key": "é"}, "x" * 500)
    turn.recorder.event(Event("run", "run", "verdict", {"approved": True}, 1001))
    run = turn.end()

    assert (run.status, run.task, run.result, run.verdict) == ("completed", "Why?", "Because.", {"approved": True})
    assert run.request(0) == {
        "system": "You are lead.",
        "tools": tools,
        "messages": [
            {"role": "user", "content": "Why?"},
            {"role": "assistant", "content": "", "tool_calls": [asked]},
            {"role": "tool", "content": "x" * 500, "tool_call_id": "c1"},
        ],
        "reply": {"role": "assistant", "content": "Yes."},
    }
    assert [(call["kind"], call["name"]) for call in run.to_dict()["calls"]] == [("model", "m"), ("tool", "look")]
    assert place["home"].exists() == (place["database_url"] is None)


TEXT = st.text(st.characters(codec="utf-8"), max_size=8)
TEXTS = TEXT | TEXT.map(lambda text: text * 40) | TEXT.map("\0".__add__)
VALUES = st.recursive(
    st.none() | st.integers() | TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=6
)


@settings(derandomize=True, max_examples=30, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(0, 4), st.lists(TEXTS, max_size=3)), max_size=5), VALUES, TEXTS)
def test_any_history_and_any_value_come_back_as_they_went(place, edits, value, text):
    turn, history, sent = Turn(place, uuid.uuid4().hex, thread=text, task=text), [], []
    for kept, added in edits:
        history = history[:kept] + [HumanMessage(each) for each in added]
        turn.model(history, system=text)
        sent.append([message.content for message in history])
    turn.tool({"value": value}, text, during=(2000, 2001))
    run = turn.end()

    assert [[each["content"] for each in run.request(n)["messages"]] for n in range(len(sent))] == sent
    assert (run.call_rows[-1]["args"], run.call_rows[-1]["result"]) == ({"value": value}, text)
    assert Run.list(**place, thread=text)[0]["task"] == text


def test_values_that_json_lacks_become_text(place):
    turn, loop = Turn(place), []
    loop.append(loop)
    turn.tool({"path": Path("a"), "nan": float("nan"), "half": "\ud83d", "loop": loop, "huge": 10**5000}, "")
    args = json.loads(json.dumps(turn.end().to_dict(), allow_nan=False))["calls"][0]["args"]
    assert (args["path"], args["nan"], args["half"]) == ("a", "NaN", "?")
    assert args["huge"] == "(an unprintable int)"
    assert "nested too deeply" in str(args["loop"])


def test_runs_are_listed_newest_first_and_opened_by_a_beginning(place):
    for id, thread in ("ab1", "x"), ("ab12", "y"), ("cd", "x"):
        Turn(place, id, thread).end()
    assert [run["id"] for run in Run.list(**place)] == ["cd", "ab12", "ab1"]
    assert [run["id"] for run in Run.list(**place, thread="x")] == ["cd", "ab1"]
    assert [run["status"] for run in Run.list(**place, limit=1)] == ["completed"]
    assert [Run.open(id, **place).id for id in (None, "C", "ab1")] == ["cd", "cd", "ab1"]
    with pytest.raises(InputError, match="2 runs begin with 'ab'"):
        Run.open("ab", **place)
    for unknown in "%", "":
        with pytest.raises(InputError, match="No run in"):
            Run.open(unknown, **place)


def test_reading_creates_nothing(place):
    assert Run.list(**place) == []
    with pytest.raises(InputError, match="No run is recorded in"):
        Run.open(**place)
    assert not place["home"].exists()


def test_the_settings_say_where_the_record_is(place, monkeypatch):
    Turn(place).end()
    monkeypatch.setenv("PLANGATE_HOME", str(place["home"]))
    monkeypatch.setenv("PLANGATE_DATABASE_URL", place["database_url"] or "")
    assert Run.open().id == "run"


def test_a_resumed_run_is_one_run_and_knows_what_it_spent(place):
    first = Turn(place)
    first.model([])
    assert first.end("waiting").status == "waiting"
    again = Turn(place)
    again.model([], tokens=(None, None, None))
    again.model([], model="other")
    assert again.read().status == Run.list(**place)[0]["status"] == "running"
    assert asyncio.run(again.recorder.spent("run")) == {"m": (100, 50, 10), "other": (100, 50, 10)}
    usage = again.end().usage
    assert (usage["model_calls"], usage["unreported_calls"], usage["cached_share"]) == (3, 1, 0.5)
    assert len(Run.list(**place)) == 1


def test_processes_share_a_record_and_store_what_is_left_at_exit(place):
    code = (
        "import sys; from test_record import *\n"
        "turn = Turn({'home': Path(sys.argv[1]), 'database_url': sys.argv[2]}, sys.argv[3])\n"
        "for n in range(50): turn.model([HumanMessage('same' * 50)] * n)"
    )
    command = [sys.executable, "-c", code, place["home"], place["database_url"] or ""]
    processes = [subprocess.Popen([*command, id], cwd=Path(__file__).parent) for id in "abc"]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert [len(Run.open(id, **place).request(49)["messages"]) for id in "abc"] == [49, 49, 49]


@pytest.fixture
def local(tmp_path):
    return {"home": tmp_path / "home", "database_url": None}


def test_a_conversation_takes_less_room_than_its_text(local):
    chance, history = random.Random(0), []
    for number in range(100):
        history.append(HumanMessage(chance.randbytes(1000).hex()))
        turn = Turn(local, str(number))
        turn.model([HumanMessage(each.content) for each in history], system="You are lead. " * 500)
        asyncio.run(turn.recorder.flush())
    assert (local["home"] / "record.sqlite").stat().st_size < 100 * 2000 * 1.1
    assert [each["content"] for each in turn.read().request(0)["messages"]] == [each.content for each in history]


def test_a_home_deleted_between_turns_is_made_again_whole(local):
    history = [HumanMessage("long " * 100)]
    for id in "ab":
        shutil.rmtree(local["home"], ignore_errors=True)
        turn = Turn(local, id)
        turn.model(history)
        assert turn.end().request(0)["messages"][0]["content"] == "long " * 100


def test_what_could_not_be_stored_is_stored_once_it_can_be(local):
    local["home"].write_text("a file in the way")
    turn = Turn(local)
    turn.model([HumanMessage("Why?")])
    with pytest.raises(StorageError, match=r"record\.sqlite can't be used"):
        turn.read()
    local["home"].unlink()
    assert turn.end().request(0)["messages"] == [{"role": "user", "content": "Why?"}]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("UPDATE plangate_record SET version = 2", "format 2.*Upgrade"),
        ("UPDATE plangate_chunks SET body = x'00'", "is damaged"),
    ],
)
def test_a_newer_or_damaged_record_says_so(local, sql, message):
    Turn(local).end()
    with closing(sqlite3.connect(local["home"] / "record.sqlite", isolation_level=None)) as connection:
        connection.execute(sql)
    with pytest.raises(StorageError, match=message):
        Run.open(**local)


def test_no_error_shows_the_password():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for url in f"postgresql://me:hunter2@127.0.0.1:{closed.getsockname()[1]}/db", "pg:/me:hunter2":
            with pytest.raises((StorageError, InputError)) as raised:
                Run.list(database_url=url)
            assert "hunter2" not in str(raised.value)


@pytest.mark.heavy
def test_a_dropped_connection_loses_nothing(postgres_url, tmp_path):  # noqa: F811
    turn = Turn({"home": tmp_path, "database_url": postgres_url})
    turn.read()
    with psycopg.connect(postgres_url) as admin:
        others = "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
        assert admin.execute(f"SELECT pg_terminate_backend(pid, 5000) FROM {others}").fetchall()
    turn.model([])
    assert turn.end().usage["model_calls"] == 1


def test_listing_and_showing_import_nothing_slow(local):
    Turn(local).end()
    code = "import sys; from plangate import Run; Run.list('home'); Run.open(None, 'home').to_dict()"
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code}; print(*sys.modules)"], cwd=local["home"].parent, text=True
    ).split()
    assert not {"pandas", "langchain_core", "langgraph", "jinja2", "pygraphviz"} & set(loaded)


@pytest.mark.parametrize(
    ("second", "where", "offset"),
    [
        ({"system": "You are lead. It is 10:02."}, "the system prompt", 24),
        ({"model": "n"}, "the model", 0),
        ({"tools": [{"name": "look"}], "system": "Also changed."}, "the tools", 1),
        ({"messages": [HumanMessage("Why?"), AIMessage("Yet."), HumanMessage("So?")]}, "message 2 (assistant)", 2),
        ({"messages": [HumanMessage("Why?")]}, "message 2 (assistant)", 0),
        ({}, None, None),
    ],
)
@pytest.mark.parametrize("next_turn", [False, True])
def test_a_cache_miss_names_the_first_change(local, second, where, offset, next_turn):
    first = {"system": "You are lead. It is 10:01.", "messages": [HumanMessage("Why?"), AIMessage("Yes.")]}
    turn = Turn(local)
    turn.model(**first, tokens=(1000, 1, 0))
    if next_turn:
        turn.end()
        Turn(local, "between", thread="another").end()
        turn = Turn(local, "next")
    turn.model(**first | second, tokens=(1100, 1, 0))
    assert [(miss["where"], miss["offset"]) for miss in turn.end().cache_misses] == [(where, offset)]


@pytest.mark.parametrize("cached", [960, None])
def test_a_longer_prompt_with_a_new_mark_is_no_miss(local, cached):
    turn = Turn(local)
    turn.model([AIMessage("Yes.")], tokens=(1000, 1, 0))
    turn.model(
        [AIMessage("Yes.", additional_kwargs={"plangate": "rejected"}), HumanMessage("No.")], tokens=(1100, 1, cached)
    )
    assert turn.end().cache_misses == []


def test_the_critical_path_follows_dependencies_and_waits_for_a_slot(local):
    turn = Turn(local)
    turn.child("first", 1000, 1002)
    turn.child("coincidence", 1000, 1002.001)
    turn.child("second", 1002.002, 1005, after=["first"])
    turn.child("quick", 1002.002, 1003)
    turn.child("queued", 1005, 1009, after=["quick"])
    assert [each.id for each in turn.end().executions if each.critical] == ["run", "first", "second", "queued"]
