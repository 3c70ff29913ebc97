"""Workflows, kills, signals, approvals and restores, through the command. The model is scripted."""

import json
import runpy
import signal
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest
from command import environment, plangate, start, status_of, terminal, until, write
from langgraph.checkpoint.sqlite import SqliteSaver
from postgres import postgres_url  # noqa: F401

from plangate import Agent, Team, build_graph
from plangate.testing import Fault, Reply, ScriptedServer, call, verdict

TOOLS = '''
import pathlib, time
from langgraph.types import interrupt
from plangate import tool

@tool(effect="destructive")
def drop(table: str) -> str:
    """Drop a table."""
    print("dropping")
    with open("dropped", "a") as file:
        file.write(table + "\\n")
    return "dropped"

@tool(effect="read")
def colour() -> str:
    """Ask for a colour."""
    return interrupt("Which colour?")

def block() -> str:
    """Take a long time."""
    pathlib.Path("blocked").touch()
    time.sleep(100)

async def hog() -> str:
    """Block the event loop."""
    block()
'''
TEAM = ["--team", "team.yaml"]


def team():
    write("own.py", TOOLS)
    Path("work").mkdir()
    tools = ["own:drop", "own:colour", "own:block", "own:hog"]
    specialists = [{"name": "admin", "tools": tools}]
    lead = {"name": "lead", "tools": tools, "delegates": ["admin"], "workspace": "work"}
    write("team.yaml", {"orchestrator": lead, "specialists": specialists})


def flow(*steps):
    made = [{"type": "message_sequence", "id": each, "description": f"Do {each}."} for each in steps]
    steps = [step if isinstance(step, dict) else each for step, each in zip(steps, made, strict=True)]
    write("flow/planning/plan.json", {"steps": steps})


def names_in(folder):
    return sorted(each.name for each in Path(folder).iterdir())


def dropped():
    return sorted(Path("dropped").read_text().split()) if Path("dropped").exists() else []


def test_init_writes_a_project_that_works_and_never_overwrites():
    plangate("init", "new")
    assert plangate("check", "new", "--json").json["steps"] == ["brief"]
    script = {
        "brief": [call("search_knowledge", query="refund"), call("write_file", path="briefing.md", content="B"), "Ok."],
        "lead": [call("search_knowledge", query="refund"), "Five working days [refunds.md]."],
        "critic": [verdict()],
    }
    with ScriptedServer(script) as server:
        folder = plangate("run", "--var", "TOPIC=a=b", cwd="new", env=environment(server)).out.strip()
        plangate("ask", "How long?", *TEAM, cwd="new", env=environment(server))
    assert Path(folder, "execution/brief/briefing.md").read_text() == "B"
    assert "a=b" in server.requests[0].last
    assert "five working days" in server.requests[1].last and "five working days" in server.requests[4].last
    graphs = runpy.run_path("new/graphs.py")
    for target in json.loads(Path("new/langgraph.json").read_text())["graphs"].values():
        assert graphs[target.removeprefix("./graphs.py:")].get_graph().nodes

    write("old/team.yaml", "mine")
    assert "team.yaml" in plangate("init", "old", status=2).err
    assert names_in("old") == ["team.yaml"] and Path("old/team.yaml").read_text() == "mine"


def test_check_lists_every_problem():
    flow({"type": "message_sequence", "id": "one", "description": "{{WHO}}", "next_step_id": "tow"}, "two")
    problems = plangate("check", "flow", "--json", status=2).json["problems"]
    assert [each["path"] for each in problems] == ["$.steps[0].description", "$.steps[0].next_step_id"]
    assert not Path(".plangate").exists()


def test_a_failed_run_goes_on_from_elsewhere_and_names_changes():
    flow("one", "two")
    Path("elsewhere").mkdir()
    with ScriptedServer({"one": ["1", "again"], "two": [Fault(402), "2", "again"]}) as server:
        write(".env", f"PLANGATE_BASE_URL={server.url}\nPLANGATE_MODEL=scripted")
        assert "plangate resume" in plangate("run", "flow", status=1).err
        flow("one", "other")
        assert "'two', which the plan no longer has" in plangate("resume", status=2).err
        flow({"type": "message_sequence", "id": "one", "description": "New."}, "two")
        done = plangate("resume", "../flow", "--json", cwd="elsewhere")
        assert done.json["runs"][0]["steps"] == {"one": "1", "two": "2"} and "'one' has changed" in done.err
        assert "Did you mean 'one'" in plangate("resume", "flow", "--from", "onne", status=2).err
        assert "No unfinished run" in plangate("resume", status=2).err
        (again,) = plangate("resume", "--from", "one", "--json").json["runs"]
    assert again["steps"] == {"one": "again", "two": "again"}
    assert Path(again["run_folder"], "archive/1/logs/one").is_dir()
    assert names_in("flow/runs") == ["iteration-1"] and not names_in("elsewhere")


def test_a_moved_workflow_runs_again_from_a_step():
    flow("one", "two")
    with ScriptedServer({"one": ["1"], "two": ["2", "again"]}) as server:
        plangate("run", "flow", env=environment(server))
        Path("flow").rename("moved")
        (again,) = plangate("run", "moved", "--from", "two", "--json", env=environment(server)).json["runs"]
    assert again["steps"] == {"one": "1", "two": "again"}
    assert names_in("moved/runs") == ["iteration-1"] and not Path("flow").exists()


def test_groups_share_an_iteration_and_are_answered_one_by_one():
    flow(
        {
            "type": "human_input",
            "id": "ok",
            "question": "Ship {{WHAT}}?",
            "response_type": "yesno",
            "next_step_id": "end",
        }
    )
    groups = [{"name": name, "values": {"WHAT": name}, "enabled": name != "c"} for name in "abc"]
    write("flow/variables/variables.json", {"variables": [{"name": "WHAT"}], "groups": groups})
    a, b = (run["waiting"][0] for run in plangate("run", "flow", "--json", status=3).json["runs"])
    assert (a["value"]["question"], b["value"]["question"]) == ("Ship a?", "Ship b?")
    assert names_in("flow/runs/iteration-1") == ["a", "b"]
    assert b["id"][:8] in plangate("resume", "--approve", status=2).err
    assert "Ship a? (yes / no)" in plangate("resume", "flow", "--reject", "--id", b["id"][:8], status=3).out
    assert "'perhaps' does not answer" in plangate("resume", "--answer", "perhaps", status=3).out
    child = terminal("resume", "flow/runs/iteration-1/a")
    child.expect(r"(?s)Ship a\?.*Your answer: ")
    child.sendline("Yes")
    assert status_of(child) == 0
    files = sorted(Path("flow/runs").glob("*/*/execution/ok/*.json"))
    assert [json.loads(each.read_text())["response"] for each in files] == ["yes", "no"]


def test_dropped_rows_are_named():
    rows = {"type": "foreach", "source_sql": "SELECT n FROM t", "message": "{{.n}}", "max_iterations": 1}
    flow({"type": "message_sequence", "id": "each", "description": "Go.", "items": [rows]})
    Path("flow/db").mkdir()
    with closing(sqlite3.connect("flow/db/db.sqlite")) as db:
        db.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (1), (2), (3)")
    with ScriptedServer("Done.") as server:
        assert "2 of 3 rows" in plangate("run", "flow", env=environment(server)).err


@pytest.mark.parametrize("where", ["lead", "admin"])
def test_several_approvals_are_answered_by_id(where):
    team()
    steps = [{"id": "s", "specialist": "admin", "task": "Drop table {item}", "check": "c", "for_each": list("abc")}]

    def admin(request):
        return request.last if request.turn else call("drop", table=request.last.partition("Drop table ")[2][0])

    first = call("write_plan", steps=steps, start=True) if where == "admin" else [call("drop", table=n) for n in "abc"]
    with ScriptedServer({"lead": [first, "Done."], "admin": admin, "critic": verdict()}) as server:
        env = environment(server)
        waiting = plangate("ask", "Drop them", *TEAM, "--json", env=env, status=3).json["waiting"]
        ids = {each["value"]["action_requests"][0]["args"]["table"]: each["id"] for each in waiting}
        assert sorted(ids) == ["a", "b", "c"] and dropped() == []
        assert "not JSON" in plangate("resume", "--edit", "{", "--id", ids["b"], env=env, status=2).err
        left = plangate("resume", "--approve", "--id", ids["a"], "--json", env=env, status=3).json["waiting"]
        assert {each["id"] for each in left} == {ids["b"], ids["c"]}
        assert '"c"' in plangate("resume", "--edit", '{"table": "z"}', "--id", ids["b"], env=env, status=3).out
        assert plangate("resume", "--reject", "--answer", "We need it", env=env).out == "Done.\n"
    assert dropped() == ["a", "z"]
    assert any(b"We need it" in each.raw for each in server.requests)


def test_a_terminal_asks_and_a_tool_gets_its_own_answer():
    team()
    script = {"lead": [call("drop", table="a"), call("colour"), lambda request: request.last], "critic": verdict()}
    with ScriptedServer(script) as server:
        child = terminal("ask", "Drop it", *TEAM, env=environment(server))
        for said in "", "yes but not a", 'edit {"table": 1}', 'edit {"table": "z"}':
            child.expect_exact("edit JSON? ")
            assert dropped() == []
            child.sendline(said)
        child.expect(r"(?s)Which colour\?.*Your answer: ")
        child.sendeof()
        assert status_of(child) == 3
        assert plangate("resume", "--answer", "Teal", env=environment(server)).out == "Teal\n"
    assert dropped() == ["z"]


@pytest.mark.parametrize(("number", "tool"), [(signal.SIGINT, "block"), (signal.SIGTERM, "hog")])
def test_a_signal_stops_a_blocked_tool_which_is_not_run_again(number, tool):
    team()
    with ScriptedServer({"lead": [call(tool), lambda request: request.last], "critic": verdict()}) as server:
        process = start("ask", "Go", *TEAM, "--thread", "my thread", "--json", env=environment(server))
        until(Path("blocked").exists)
        refused = plangate("ask", "Another", *TEAM, "--thread", "my thread", env=environment(server), status=1)
        assert "Another run" in refused.err
        process.send_signal(number)
        out, err = process.communicate(timeout=30)
        assert (process.returncode, json.loads(out)["status"]) == (128 + number, "cancelled")
        assert err.endswith("To go on: plangate resume 'my thread'\n") and "Traceback" not in err
        assert "unknown" in plangate("resume", "my thread", env=environment(server)).out


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ctrl_c_leaves_no_process():
    flow({"type": "scripted", "id": "slow"})
    code = "import os, time\nprint(os.getpid(), file=open('pid', 'w'), flush=True)\ntime.sleep(100)"
    write("flow/learnings/slow/main.py", code.replace("'pid'", "os.environ['STEP_OUTPUT_DIR'] + '/pid'"))
    child, file = terminal("run", "flow"), Path("flow/runs/iteration-1/default/execution/slow/pid")
    child.expect("running")
    until(lambda: file.exists() and file.read_text())
    child.sendintr()
    child.expect("plangate resume .*flow")
    assert status_of(child) == 130
    assert not Path("/proc", file.read_text().strip()).exists()


def tickets():
    with suppress(sqlite3.Error), closing(sqlite3.connect("file:.plangate/checkpoints.sqlite?mode=ro", uri=True)) as db:
        return db.execute("SELECT COUNT(*) FROM plangate_tickets").fetchone()[0]
    return 0


def test_a_kill_before_any_checkpoint_keeps_the_question():
    with ScriptedServer({"lead": lambda request: f"Re: {request.last}", "critic": verdict()}) as server:
        env = environment(server)
        for number, question in enumerate(["First?", "Second?"]):
            with start("ask", question, "--thread", "t", env=env) as process:
                until(lambda number=number: tickets() > number)
                process.kill()
            assert plangate("resume", env=env).out == f"Re: {question}\n"
    assert [each["content"] for each in server.requests[-2].messages[1:]] == ["First?", "Re: First?", "Second?"]


def test_a_question_is_not_sent_again_after_an_app_went_on_with_the_thread():
    with ScriptedServer({"lead": [Fault(402), "Fine."], "critic": verdict()}) as server:
        plangate("ask", "First?", "--thread", "t", env=environment(server), status=1)
        with SqliteSaver.from_conn_string(".plangate/checkpoints.sqlite") as saver:
            graph = build_graph(Team(orchestrator=Agent(name="lead")), server.settings(), saver)
            graph.invoke({"messages": [("user", "Second?")]}, {"configurable": {"thread_id": "t"}})
        assert "has since gone on" in plangate("resume", env=environment(server), status=2).err


@pytest.mark.parametrize("store", ["sqlite", pytest.param("postgres", marks=pytest.mark.heavy)])
def test_a_killed_run_pays_again_only_for_the_call_in_flight(store, request):
    flow("one", "two")
    database = {"database_url": request.getfixturevalue("postgres_url")} if store == "postgres" else {}
    with ScriptedServer({"one": ["1"], "two": [Fault("stall"), Reply("2")]}) as server:
        with start("run", "flow", env=environment(server, **database)) as process:
            until(lambda: len(server.requests) == 2)
            process.kill()
        if database:
            assert "PLANGATE_DATABASE_URL" in plangate("resume", env=environment(server), status=2).err
        (run,) = plangate("resume", "--json", env=environment(server, **database)).json["runs"]
    assert run["steps"] == {"one": "1", "two": "2"}
    with closing(sqlite3.connect(".plangate/checkpoints.sqlite")) as db:
        assert bool(db.execute("SELECT 1 FROM sqlite_master WHERE name = 'checkpoints'").fetchall()) == (not database)
        db.executescript("UPDATE plangate_tickets SET format = 99")
    assert "Upgrade" in plangate("resume", status=1).err


def test_restore_shows_changes_first_and_can_be_undone():
    team()
    write("work/a.txt", "old")
    writes = [call("write_file", path="a.txt", content="new"), call("write_file", path="b.txt", content="added")]
    with ScriptedServer({"lead": [writes, "Done."], "critic": verdict()}) as server:
        plangate("ask", "Write", *TEAM, env=environment(server))
    (snapshot,) = plangate("restore", "--json").json
    shown = plangate("restore", snapshot["id"][:6], status=3).out.splitlines()
    assert shown == [f"revert {Path('work/a.txt').resolve()}", f"delete {Path('work/b.txt').resolve()}"]
    assert Path("work/a.txt").read_text() == "new"
    undo = plangate("restore", snapshot["id"], "--yes", "--json").json["undo"]
    assert names_in("work") == ["a.txt"] and Path("work/a.txt").read_text() == "old"
    child = terminal("restore", undo)
    child.expect_exact("[y/N] ")
    child.sendline("y")
    assert status_of(child) == 0
    assert Path("work/b.txt").read_text() == "added"
