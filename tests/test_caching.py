import asyncio
import sqlite3
from contextlib import closing

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from teams import (
    APPROVE,
    PLANNED,
    THREAD,
    assert_only_appended,
    hand,
    lookup,
    plan,
    running,
    step,
    team,
    user,
)

from plangate import StorageError, tool
from plangate.testing import Reply, call, verdict

LOOKUPS = [call("lookup", key=str(n)) for n in range(6)]


@tool(effect="destructive")
def drop():
    """Drop."""


@pytest.mark.parametrize("thread", ["t1", "naïve\nthread", 7])
def test_every_request_of_a_conversation_has_one_affinity(thread, tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/a.md").write_text("The sky is green.")
    script = {"lead": [plan(step("1")), "It is green."] * 2, "a": "A.", "suggester": "More?"}
    script["critic"] = Reply(calls=[verdict()], when=lambda: run.of("suggester"))
    settings = {"validation": True, "suggestions": True, "embedding_model": "embedder"}
    with running(script, team(knowledge="docs"), InMemorySaver(), **settings) as run:
        for _ in range(2):
            run.graph.invoke(user(), {"configurable": {"thread_id": thread}})
            run.restart()
    assert run.server.embedding_requests
    (value,) = {each.headers["X-Model-Affinity"] for each in run.server.requests + run.server.embedding_requests}
    assert value == str(thread) if str(thread).isascii() else value.isalnum()


def test_each_request_begins_with_the_bytes_of_the_one_before(saver):
    turn = [[*LOOKUPS, PLANNED, hand(), call("nothing")], "Waiting.", [call("drop"), *LOOKUPS], "", "Draft.", "Done."]
    script = {"lead": turn * 3, "a": "A.", "critic": [verdict(False, "Wrong."), verdict()] * 3}
    with running(
        script, team(drop), saver, {"needs_reasoning": True}, validation=True, model="deepseek-flash", thinking=True
    ) as run:
        for number in range(3):
            run.ask(page=f"/cases/{number}")
            run.restart()
            state = run.answer(APPROVE)
            assert run.graph.get_state(THREAD).values["messages"] == state["messages"]
    assert_only_appended(run.of("lead"))


def test_the_page_follows_the_users_words_and_only_in_its_own_turn(saver):
    with running("Yes.", saver=saver) as run:
        run.ask("Here?", page="/cases/12")
        run.ask("And now?")
    assert [each.last for each in run.of("lead")] == ["Here?\n\n[The user is on page: /cases/12]", "And now?"]
    assert_only_appended(run.of("lead"))


def test_the_order_in_which_a_team_is_written_changes_no_byte():
    with running("Yes.", team(lead={"tools": [lookup, drop], "delegates": ["a", "b"]})) as one:
        one.ask()
    with running("Yes.", team(lead={"tools": [drop, lookup], "delegates": ["b", "a"]})) as other:
        other.ask()
    assert one.server.requests[0].raw == other.server.requests[0].raw


def test_eight_workers_cost_no_more_than_one():
    def uncached(workers):
        script = {"lead": [plan(step("1")), "Done."] * 3, "a": [LOOKUPS[0], "A."] * 3, "critic": verdict()}
        with running(script, saver=InMemorySaver(), server={"workers": workers}, validation=True) as run:
            for _ in range(3):
                run.ask()
        assert len({each.worker for each in run.server.requests}) == 1
        return sum(each.prompt_tokens - each.cached_tokens for each in run.server.requests)

    assert uncached(8) == pytest.approx(uncached(1), abs=6)  # execution ids are random, and may begin alike


async def test_conversations_side_by_side_keep_their_own_affinity():
    script = {"lead": lambda request: "Done." if request.turn else plan(step("1", task=request.last)), "a": "A."}
    with running(script, saver=InMemorySaver()) as run:
        await asyncio.gather(*(run.graph.ainvoke(user(id), {"configurable": {"thread_id": id}}) for id in "pqr"))
    assert all(each.messages[1]["content"][0] == each.headers["X-Model-Affinity"] for each in run.server.requests)


@pytest.fixture
def database():
    with closing(sqlite3.connect(":memory:", check_same_thread=False)) as connection:
        yield connection


def test_checkpoints_grow_linearly(database):
    sizes = []
    with running(
        {"lead": [plan(step("1")), "Done. " * 100] * 30, "a": "A. " * 100}, saver=SqliteSaver(database)
    ) as run:
        for _ in range(30):
            run.ask()
            stored = (
                "SELECT (SELECT sum(length(checkpoint)) FROM checkpoints) + (SELECT sum(length(value)) FROM writes)"
            )
            sizes.append(database.execute(stored).fetchone()[0])
    assert sizes[29] - sizes[28] < 1.1 * (sizes[2] - sizes[1])


@pytest.mark.parametrize("lost", ["LIMIT 3", "LIMIT 1 OFFSET 6"])
def test_a_history_with_a_hole_is_refused(database, lost):
    with running(["One.", "Two."], saver=SqliteSaver(database)) as run:
        run.ask()
        run.ask()
        database.execute(
            f"DELETE FROM checkpoints WHERE rowid IN (SELECT rowid FROM checkpoints ORDER BY checkpoint_id {lost})"
        )
        for _ in range(2):
            with pytest.raises(StorageError, match="hole"):
                run.ask()


def test_a_fork_runs_its_own_children(saver):
    with running({"lead": [plan(step("1")), "Done."] * 2, "a": ["First.", "Second."]}, saver=saver) as run:
        run.ask()
        start = [each for each in run.graph.get_state_history(THREAD) if each.next == ("orchestrator",)][-1]
        run.graph.invoke(None, start.config)
    assert "Second." in run.of("lead")[-1].last and b"First." not in run.of("lead")[-1].raw
