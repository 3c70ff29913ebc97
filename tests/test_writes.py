import asyncio
import json
import runpy
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from teams import APPROVE, THREAD, plan, results, running, step, team, user

from plangate import tool
from plangate.testing import ScriptedServer, call, verdict

log = []
SAVE = call("save", name="x")


@pytest.fixture(autouse=True)
def empty_log():
    log.clear()


class Snapshotter:
    def __init__(self, failures=0):
        self.failures = failures

    async def take(self, label):
        self.failures -= 1
        if self.failures >= 0:
            raise OSError("no room")
        log.append("snapshot")
        return len(log)

    def restore(self, id):
        log.append(f"restore {id}")


def save(name: str):
    log.append(name)
    return f"saved {name}"


@tool(effect="destructive")
def drop():
    log.append("drop")


def test_one_snapshot_comes_before_each_agents_first_write_in_a_turn(saver):
    lead = [call("lookup", key="k"), [SAVE, SAVE], call("drop"), plan(step("1")), "Done.", "Nothing.", SAVE, "Done."]
    with running({"lead": lead, "a": [SAVE, SAVE, "A."]}, team(save, drop, snapshotter=Snapshotter()), saver) as run:
        run.ask()
        run.answer(APPROVE)
        run.ask()
        run.ask()
    assert log == ["snapshot", "x", "x", "drop", "snapshot", "x", "x", "snapshot", "x"]


def test_no_write_happens_without_a_snapshot():
    with running([call("snapshot"), SAVE, SAVE, "Done."], team(save, snapshotter=Snapshotter(failures=2))) as run:
        state = run.ask()
    assert "Not run" in results(state)[1] and "no room" in results(state)[1]
    assert log == ["snapshot", "x"]


def test_recover_needs_approval_and_brings_back_files_and_the_apps_own(tmp_path, saver):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/a.txt").write_text("old")

    def recover(request):
        return call("recover", **json.loads(request.messages[3]["content"]))

    script = [call("snapshot"), call("write_file", path="a.txt", content="new"), recover, "Done."]
    with running(script, team(workspace="work", snapshotter=Snapshotter()), saver) as run:
        run.ask()
        assert (tmp_path / "work/a.txt").read_text() == "new"
        run.answer(APPROVE)
    assert ((tmp_path / "work/a.txt").read_text(), log[-1]) == ("old", "restore 1")


def cut_off(effect):
    @tool(effect=effect)
    async def slow():
        await asyncio.sleep(0.1)  # the fast call beside it ends first
        log.append("slow")
        if log.count("slow") == 1:
            await asyncio.Event().wait()
        return "finished"

    return slow


@pytest.mark.parametrize("agent", ["lead", "a"])
@pytest.mark.parametrize(("effect", "runs", "told"), [("write", 1, "Outcome unknown"), ("read", 2, "finished")])
async def test_on_resume_a_cut_off_write_is_reported_and_a_read_repeated(saver, agent, effect, runs, told):
    script = {"lead": [plan(step("1")), "Done."]} | {agent: [[SAVE, call("slow")], "Done."]}
    with running(script, team(save, cut_off(effect)), saver) as run:
        await run.cancelled(lambda: "slow" in log)
        run.restart()
        await run.graph.ainvoke(None, THREAD)
    assert log == ["x", *["slow"] * runs]
    fast, slow = (each["content"] for each in run.of(agent)[1].messages[-2:])
    assert fast == "saved x" and told in slow


async def test_a_new_message_after_a_cancelled_turn_keeps_the_fast_result(saver):
    with running([[call("slow"), SAVE], "Fine.", "Still fine."], team(save, cut_off("write")), saver) as run:
        await run.cancelled(lambda: "slow" in log)
        state = await run.graph.ainvoke(user("Well?"), THREAD)
        later = await run.graph.ainvoke(user("And?"), THREAD)
    assert sorted(each[:15] for each in results(state)) == ["Outcome unknown", "saved x"]
    assert run.of("lead")[1].last == "Well?"
    assert later["messages"][:-2] == state["messages"]


async def test_a_write_starts_only_once_that_is_stored():
    class Slow(InMemorySaver):
        async def aput_writes(self, config, writes, *more):
            await asyncio.sleep(0.02)
            await super().aput_writes(config, writes, *more)
            log.extend(channel for channel, _ in writes if channel == "plangate_write")

        async def aput(self, *args):
            log.append("storing")
            await asyncio.sleep(0.05)
            stored = await super().aput(*args)
            log.append("stored")
            return stored

    with running({"lead": [plan(step("1")), "Done."], "a": [SAVE, "A."]}, team(save), Slow()) as run:
        await run.graph.ainvoke(user(), THREAD, durability="exit")
    assert log[: log.index("x")][-2:] == ["stored", "plangate_write"]


def test_the_example_undoes_a_write_to_its_database(monkeypatch, capsys):
    def example(*arguments):
        monkeypatch.setattr(sys, "argv", ["snapshotter.py", *arguments])
        runpy.run_path(str(Path(__file__).parents[1] / "examples/snapshotter/snapshotter.py"), run_name="__main__")
        with closing(sqlite3.connect("stock.db")) as database:
            return database.execute("SELECT count FROM stock").fetchone()[0]

    clerk = [each for count in (12, 0) for each in (call("set_stock", item="bolts", count=count), "Noted.")]
    with ScriptedServer({"clerk": clerk, "critic": [verdict(), "No verdict.", "None again."]}) as server:
        monkeypatch.setenv("PLANGATE_BASE_URL", server.url)
        assert (example("12 bolts."), example("No bolts.")) == (12, 0)
    *_, undo, reply = capsys.readouterr().out.splitlines()
    assert (reply, example(*undo.split()[-2:])) == ("[unapproved] Noted.", 12)
