"""Small samples of the soaks in benchmarks/reliability, proof that their checks can fail, and what they found."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
from teams import APPROVE, PLANNED, THREAD, execution_id, hand, running, team, user

from plangate import tool
from plangate.testing import Reply, call, verdict

linux = pytest.mark.skipif(sys.platform != "linux", reason="the soaks fork, and read /proc")


def soak(name, *arguments):
    script = Path(__file__).parents[1] / "benchmarks/reliability" / name
    ended = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert ended.stdout, ended.stderr
    report = json.loads(ended.stdout)
    assert ended.returncode == bool(report["problems"])
    return report


@linux
def test_killed_runs_resume_to_the_same_result():
    report = soak("kills.py", "--kills=6")
    assert (report["problems"], report["kills"]) == ([], 6)
    assert report["kills of the team"] and report["kills of the workflow"]


@linux
def test_lost_checkpoints_are_caught():
    problems = str(soak("kills.py", "--kills=8", "--sabotage")["problems"])
    assert "though it was not in flight" in problems and "writes were repeated" in problems


@linux
def test_turns_survive_random_faults():
    report = soak("faults.py", "--turns=48")
    assert (report["problems"], report["turns"]) == ([], 48)
    assert report["end: approved"] and sum(name.startswith("fault") for name in report) > 10


@linux
def test_each_check_of_the_faults_can_fail():
    kinds = "hang", "task", "thread", "process", "history", "verdict", "write"
    problems = soak("faults.py", "--turns=32", "--hang=8", "--sabotage", *kinds)["problems"]
    signs = "hang", "leaked task", "leaked thread", "leaked process", "history refused", "called approved", "write rep"
    assert [sign for sign in signs if not any(each.startswith(sign) for each in problems)] == []


def test_a_partial_report_is_no_history_that_a_thinking_endpoint_refuses():
    with running(
        [call("lookup", key="k"), "Done."],
        saver=None,
        server={"needs_reasoning": True},
        thinking=True,
        max_turn_calls=1,
    ) as run:
        earlier = run.ask()["messages"]
        assert run.graph.invoke({"messages": [*earlier, ("user", "Go on.")]})["messages"][-1].text == "Done."


@pytest.mark.parametrize("how", ["stored", "not stored", "restarted"])
async def test_the_reviser_is_told_of_a_write_that_was_under_way_in_a_stopped_child(saver, how):
    started = []

    async def save(key: str) -> str:
        """Save."""
        started.append(key)
        await asyncio.sleep(0 if key == "early" else 600)
        return "Saved."

    @tool(effect="destructive")
    def erase() -> str:
        """Erase."""
        return "Erased."

    def stop(request):
        return Reply(calls=[call("stop_sub_agent", execution_id=execution_id(request))], when=lambda: "slow" in started)

    pause = [call("erase")] if how == "restarted" else []
    script = {
        "lead": [[PLANNED, hand()], stop, "Waiting.", *pause, "Draft.", "Better."],
        "a": [call("save", key="early"), call("save", key="slow")],
        "critic": [verdict(False, "No.", "error"), verdict()],
    }
    with running(script, team(save, erase), None if how == "not stored" else saver, validation=True) as run:
        await run.graph.ainvoke(user(), THREAD)
        if pause:
            run.restart()
            run.answer(APPROVE)
        told = run.of("lead")[-1].last
    assert "a: save({'key': 'early'}) -> Saved." in told
    assert "a: save({'key': 'slow'}) -> Outcome unknown" in told
