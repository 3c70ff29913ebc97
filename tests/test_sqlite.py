"""The batched SQLite driver and its memory of histories must never differ from LangGraph's own checkpointers."""

import asyncio
import sqlite3
import threading
from contextlib import closing

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langchain_core.messages import HumanMessage, RemoveMessage, ToolMessage
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from teams import THREAD, running, team, user

from plangate import StorageError
from plangate.runtime import sqlite_history
from plangate.runtime.pregel import on_database_thread
from plangate.runtime.sqlite import is_stock
from plangate.testing import call, verdict

FILE = "checkpoints.db"


@pytest.fixture(params=["sync", "async"])
async def saver(request):
    if request.param == "sync":
        with SqliteSaver.from_conn_string(FILE) as saver:
            saver.conn.execute("PRAGMA synchronous = OFF")
            yield saver
    else:
        async with AsyncSqliteSaver.from_conn_string(FILE) as saver:
            await saver.conn.execute("PRAGMA synchronous = OFF")
            yield saver


def sql(statement):
    """Through a connection of its own, as another process would."""
    with closing(sqlite3.connect(FILE)) as db, db:
        return db.execute(statement).fetchall()


async def pragma(saver, text):
    return saver.conn.execute(text) if isinstance(saver, SqliteSaver) else await saver.conn.execute_fetchall(text)


def echo(request):
    return f"re {request.last}"


def texts(state):
    return [each.text for each in state["messages"]]


def sent(run):
    return [each["content"] for each in run.server.requests[-1].messages[1:]]


async def ask(run, text, config=THREAD):
    return await run.graph.ainvoke(user(text), config)


@settings(max_examples=10, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    st.lists(
        st.tuples(st.sampled_from(["ask", "fork", "edit", "remove", "spoil", "delete"]), st.integers(0, 9)),
        min_size=4,
        max_size=8,
    )
)
async def test_after_any_forks_edits_and_changes_by_the_caller_the_model_is_sent_what_is_stored(saver, actions):
    with running(echo, saver=saver) as run:
        graph, ends, history = run.graph, [], []
        await asyncio.to_thread(saver.get_tuple, THREAD)  # makes the tables
        await asyncio.to_thread(saver.delete_thread, "t1")
        for number, (action, pick) in enumerate([("ask", 0), ("ask", 0), *actions]):
            config, held = THREAD, (await asyncio.to_thread(graph.get_state, THREAD)).values.get("messages")
            if action == "fork":
                config, history = ends[pick % len(ends)]
            elif action == "edit":
                edited = held[(at := pick % len(held))].model_copy(update={"content": "edited"})
                await asyncio.to_thread(graph.update_state, THREAD, {"messages": [edited]})
                history = [*history[:at], "edited", *history[at + 1 :]]
            elif action == "remove":
                await asyncio.to_thread(graph.update_state, THREAD, {"messages": [RemoveMessage(held[-1].id)]})
                history = history[:-1]
            elif action == "delete":
                await asyncio.to_thread(saver.delete_thread, "t1")
                ends, history = [], []
            state = await ask(run, f"q{number}", config)
            assert sent(run) == [*history, f"q{number}"]
            stored = await asyncio.to_thread(graph.get_state, THREAD)
            history = [*history, f"q{number}", f"re q{number}"]
            assert texts(state) == texts(stored.values) == history
            ends.append((stored.config, history))
            if action == "spoil":
                state["messages"][pick % len(history)].content = "spoilt"


@pytest.mark.parametrize(
    "change",
    [
        lambda state: setattr(state["messages"][0], "content", "spoilt"),
        lambda state: state["messages"][1].tool_calls[0]["args"].update(key="spoilt"),
        lambda state: state["messages"][3].additional_kwargs.update(plangate="summary"),
        lambda state: state["messages"].clear(),
    ],
)
async def test_a_caller_who_changes_what_was_returned_changes_no_history(saver, change):
    with running([call("lookup", key="k"), "One.", "Two.", "Three.", "Four."], saver=saver) as run:
        for text in "123":
            state = await ask(run, text)
        change(state)
        await ask(run, "4")
        before, after = (each.messages for each in run.server.requests[-2:])
    assert after[: len(before)] == before


async def test_an_array_in_the_history_does_not_break_later_turns(saver):
    array = pytest.importorskip("numpy").arange(3)
    calls = {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "name": "lookup", "args": {}}]}
    earlier = [HumanMessage("0"), calls, ToolMessage("Data.", tool_call_id="1", artifact=array), HumanMessage("1")]
    with running(echo, saver=saver) as run:
        await run.graph.ainvoke({"messages": earlier}, THREAD)
        for text in "234":
            state = await ask(run, text)
    assert list(state["messages"][2].artifact) == [0, 1, 2]


async def test_turns_of_another_process_are_seen(saver):
    with (
        SqliteSaver.from_conn_string(FILE) as other,
        running(echo, saver=saver) as one,
        running(echo, saver=other) as two,
    ):
        for text, run in zip("12345", [one, one, two, two, one], strict=True):
            await ask(run, text)
        assert sent(one)[::2] == list("12345")


@pytest.mark.parametrize("table", ["checkpoints", "writes"])
async def test_deleted_rows_are_noticed_though_the_history_is_remembered(saver, table):
    with running(echo, saver=saver) as run:
        for text in "123":
            await ask(run, text)
        sql(f"DELETE FROM {table} WHERE checkpoint_id IN (SELECT checkpoint_id FROM checkpoints ORDER BY 1 LIMIT 3)")
        with pytest.raises(StorageError, match="has a hole"):
            await ask(run, "4")


async def test_only_so_many_threads_are_remembered(saver, monkeypatch):
    monkeypatch.setattr(sqlite_history, "THREADS_KEPT", 2)
    with running(echo, saver=saver) as run:
        for text in "123":
            for thread in "abc":
                await ask(run, text, {"configurable": {"thread_id": thread}})
                assert sent(run)[::2] == list("123"[: int(text)])
    assert len(sqlite_history._known[saver]) == 2


@pytest.mark.parametrize("spare_pages", range(0, 40, 5))
async def test_a_full_disk_is_a_clear_error_and_the_turn_goes_on_later_with_no_write_repeated(saver, spare_pages):
    written = []

    def save(n: int) -> str:
        """Save."""
        written.append(n)
        return "x" * 15_000

    def script(request):
        return call("save", n=request.turn) if 0 < request.turn < 12 else "Done."

    with running(script, team(save), saver) as run:
        await ask(run, "1")
        await pragma(saver, f"PRAGMA max_page_count = {sql('PRAGMA page_count')[0][0] + spare_pages}")
        with pytest.raises(StorageError, match="disk is full"):
            await ask(run, "2")
        assert sql("PRAGMA integrity_check") == [("ok",)]
        await pragma(saver, "PRAGMA max_page_count = 1000000")
        stored = await asyncio.to_thread(run.graph.get_state, THREAD)
        state = await (run.graph.ainvoke(None, THREAD) if stored.next else ask(run, "2"))
    assert texts(state)[:3] == ["1", "Done.", "2"] and texts(state)[-1] == "Done."
    assert written == list(range(1, 12))


async def test_a_write_starts_only_once_another_connection_can_see_that(saver):
    def save() -> str:
        """Save."""
        return str(sql("SELECT count(*) FROM writes WHERE channel = 'plangate_write'"))

    with running([call("save"), "Done."], team(save), saver) as run:
        assert texts(await ask(run, "1"))[2] == "[(1,)]"


async def test_no_class_of_ours_is_stored(saver):
    with running({"lead": "A claim.", "critic": verdict()}, saver=saver, validation=True) as run:
        assert (await ask(run, "1"))["validation"].approved
    stored = sql("SELECT value FROM writes UNION ALL SELECT checkpoint FROM checkpoints")
    assert stored and not [value for (value,) in stored if b"plangate.spec" in value]


async def test_a_subclass_sees_each_checkpoint():
    class Counting(SqliteSaver):
        puts = 0

        def put(self, *args):
            self.puts += 1
            return super().put(*args)

    with Counting.from_conn_string(FILE) as saver, running(echo, saver=saver) as run:
        await ask(run, "1")
    assert sql("SELECT count(*) FROM checkpoints") == [(saver.puts,)] and saver.puts


async def test_private_names(saver):
    assert is_stock(saver)
    if isinstance(saver, SqliteSaver):
        saver.setup()
    else:
        await saver.setup()
        connection, thread = await on_database_thread(saver.conn, lambda own: (own, threading.current_thread()))
        assert isinstance(connection, sqlite3.Connection) and thread is not threading.current_thread()
    assert saver._has_task_path is True
    with running(echo, saver=saver) as run:  # an edit goes through _state_checkpointer
        await asyncio.to_thread(run.graph.update_state, THREAD, user("1"), "__start__")
        saved = await asyncio.to_thread(saver.get_tuple, THREAD)
    assert {type(each) for each in saved.checkpoint["channel_versions"].values()} == {int}
    saver.put = lambda *args: None
    assert not is_stock(saver)
