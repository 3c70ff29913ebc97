"""Routes, and the folders and stores that steps, routes and scripts may use."""

import os
from pathlib import Path

import pytest
from langgraph.types import interrupt
from workflows import Flow, asked, batch, hand, plan, results, routed, script, talk, write

from plangate import StepError
from plangate.testing import Reply, ScriptedServer, call


def shell(command):
    return call("run_command", command=command)


def test_a_route_continues_until_it_is_restarted():
    flow = Flow(routed("lead", [talk("r", "Item.")]))
    again = hand("r", "Three.", message_sequence_restart=True)
    lead = [[plan("r"), hand("r", "One."), hand("r", "Two.")], "Waiting.", again, "Waiting.", "Done."]
    with ScriptedServer({"lead": lead, "r": lambda request: f"Reply {request.turn}."}) as server:
        flow.start(server)
    seen = [(request.turn, request.last.partition("\n\n[Step")[0]) for request in asked(server, "r")]
    assert seen == [(0, "Do r.\n\nOne."), (1, "Item."), (2, "Two."), (0, "Do r.\n\nThree."), (1, "Item.")]
    assert flow.read("execution/lead/agents/r/session.json")["execution_turn_count"] == 2
    assert flow.read("logs/lead/agents/r/archive/*.json")["execution_turn_count"] == 3
    assert len([*flow.run.glob("execution/lead/agents/r/calls/*")]) == 3
    calls = flow.read("logs/lead/execution/execution-attempt-1-iteration-0.json")["sub_agent_calls"]
    assert [(each["route_id"], each["result"]) for each in calls] == [("r", f"Reply {n}.") for n in (1, 2, 1)]
    order = [each["type"] for each in flow.events if each["type"].startswith("todo") or each["type"] == "agent"]
    assert order.count("todo_task_route_selected") == 3 and order[-1] == "todo_task_step_completed"


def test_routes_run_side_by_side_nest_and_share_files():
    count = "(out / 'route_result.json').write_text(json.dumps([Path(sys.argv[1]).read_text(), "
    count += "os.environ['STEP_PARAMS_JSON'], os.environ['STEP_DELEGATION_INSTRUCTIONS']]))"
    counter = script("count", context_dependencies=["post.md"], script_parameters={"n": {"type": "integer"}})
    orphan = {"route_id": "writer", "orphan_step_ref": "template"}
    flow = Flow(
        routed("lead", [orphan, routed("mid", [talk("leaf")]), counter]),
        orphan_steps=[talk("template", context_output="post.md")],
        scripts={"count": count},
    )
    second = [hand("count", parameters={"n": "x"}), hand("count", "Count.", parameters={"n": 2})]
    replies = {
        "lead": [[plan("writer", "mid", "count"), hand("writer"), hand("mid")], "W.", second, "W.", "Done."],
        "writer": [Reply(calls=[write("post.md", "hello")], when=lambda: asked(server, "leaf")), "Written."],
        "mid": [hand("leaf"), "W.", "Mid done."],
        "leaf": [Reply(calls=[write("shared/note"), write("own")], when=lambda: asked(server, "writer")), "Leaf done."],
    }
    with ScriptedServer(replies) as server:
        flow.start(server)
    last = asked(server, "lead")[-1]
    assert "Wrong parameters" in results(last)[-2] and batch(last)[0]["result"].startswith(
        r'["hello", "{\"n\":2}", "Count."]'
    )
    assert "/post.md" in str(batch(asked(server, "lead")[2]))
    assert flow.read("execution/lead/shared/note") == flow.read(
        "execution/lead/agents/mid/calls/*/agents/leaf/calls/*/own"
    )
    assert flow.read("execution/lead/scripts/routes/count/calls/*/route_result.json")[0] == "hello"


def test_children_settle_before_the_next_row_and_before_a_failure():
    rows = {"type": "foreach", "source_sql": "SELECT 1 AS n UNION SELECT 2", "message": "Row {{.n}}"}
    flow = Flow(routed("lead", [talk("r", context_output="never.md")], rows))
    flow.sql("CREATE TABLE t (n)")
    lead = [plan("r", "generic"), "Ready.", hand("r"), "W.", "Next.", hand("generic"), "STATUS: FAILED here", "Fine."]
    with ScriptedServer({"lead": lead, "*": "Done."}) as server, pytest.raises(StepError, match="FAILED here"):
        flow.start(server)
    requests = asked(server, "lead")
    assert "3 repairs" in batch(requests[4])[0]["error"] and requests[5].last == "Row 2"
    assert batch(requests[7])[0]["status"] == "completed" and not flow.seen("todo_task_step_completed")


def test_a_parent_and_its_child_both_reflect():
    flow = Flow(routed("lead", [talk("r")]), config={id: {"learning_objective": "Tips."} for id in ("lead", "r")})
    replies = {
        "lead": ["Done.", [plan("r"), hand("r")], "W.", write("learnings/_global/lead.md"), "Kept."],
        "r": ["Done.", write("learnings/_global/SKILL.md"), "Kept."],
    }
    with ScriptedServer(replies) as server:
        flow.start(server)
    assert len([*flow.root.glob("learnings/_global/*")]) == 2


def test_an_approval_in_a_nested_route_reaches_the_caller():
    async def careful(call, proceed):
        return await proceed(call) if call.name != "list_files" else f"A person said {interrupt('May I?')}."

    flow = Flow(routed("lead", [routed("mid", [talk("leaf")]), talk("other")]))
    replies = {
        "lead": [[plan("mid", "other"), hand("mid"), hand("other")], "W.", "Done."],
        "mid": [hand("leaf"), "W.", "Done."],
        "leaf": [call("list_files"), "Done."],
        "other": ["Done."],
    }
    with ScriptedServer(replies) as server:
        assert flow.start(server, around_tool=[careful])["asks"] == ["May I?"]
        assert flow.answer(server, "yes", around_tool=[careful])["steps"]["lead"]["status"] == "completed"
    assert asked(server, "leaf")[1].last == "A person said yes."


def test_a_destructive_tool_in_a_route_waits_for_a_person():
    def recover(_):
        return call("recover", snapshot_id=flow.seen("snapshot")[0]["id"])

    flow = Flow(routed("lead", [talk("r")]))
    replies = {"lead": [[plan("r"), hand("r")], "W.", "Done."], "r": [write("x"), write("y"), recover, "Undone."]}
    with ScriptedServer(replies) as server:
        assert flow.start(server)["asks"][0]["action_requests"][0]["name"] == "recover"
        assert flow.read("execution/lead/agents/r/calls/*/x") == "x"
        flow.answer(server, {"decisions": [{"type": "approve"}]})
    assert not [*flow.run.glob("execution/lead/agents/r/calls/*/*")]


CLOSED = ["{run}/logs/a/forged", "{run}/run.json", "{run}/execution/before/x", "{root}/planning/plan.json"]
CLOSED += ["{root}/new", "{root}/db/new", "{root}/knowledgebase/new", "{root}/learnings/s/main.py"]


def test_no_agent_or_script_writes_outside_its_step():
    flow = Flow(talk("before"), routed("a", [talk("r"), script("s")]))
    paths = [each.format(run=flow.run, root=flow.root) for each in CLOSED]
    flow.write("knowledgebase/secret.md", "SECRET")
    flow.sql("CREATE TABLE t (n)")
    attempt = f"; cat {flow.root}/knowledgebase/secret.md; echo ran > ran"
    attempt = "; ".join(f"echo forged > {path}" for path in paths) + attempt
    flow.script("s", f"os.system({attempt!r})")
    tries = [*(write(path, "forged") for path in [*paths, "../" * 6 + "up"]), shell(attempt)]
    tries += [call("read_file", path="knowledgebase/secret.md"), call("query_store", sql="SELECT * FROM t")]
    replies = {"before": ["Done."], "a": [tries, [plan("r", "s"), hand("r"), hand("s")], "W.", "Done."]}
    with ScriptedServer(replies | {"r": [tries, "Done."]}) as server:
        flow.start(server)
    assert len([*flow.run.glob("execution/a/**/ran")]) == 3 and not [*flow.root.parent.glob("**/up")]
    for path in map(flow.root.joinpath, paths):
        assert not path.exists() or path.read_text().strip() != "forged", path
    assert "SECRET" not in str([request.messages for request in server.requests])
    assert '"db_access"' in results(asked(server, "r")[1])[-1]


def test_an_item_narrows_its_turn_and_its_helper_and_never_widens():
    narrow = {"message": "Narrow.", "write_access": {"knowledgebase": True, "learnings": True}}
    access = {"db_access": "read-write", "learnings_access": "read"}
    flow = Flow(routed("a", [talk("r")], narrow, "Wide."), config={"a": access})

    def tries(name):
        return [write(f"{store}/{name}") for store in ("db", "knowledgebase", "learnings")]

    lead = ["Ready.", [*tries("narrow"), plan("generic"), hand("generic")], "W.", "Done.", tries("wide"), "Done."]
    with ScriptedServer({"a": lead, "generic": [tries("helper"), "Done."]}) as server:
        flow.start(server)
    written = {
        f"{each.parent.name}/{each.name}" for each in flow.root.glob("*/*") if each.is_file() and not each.suffix
    }
    assert written == {"knowledgebase/narrow", "knowledgebase/helper", "knowledgebase/wide", "db/wide"}


def test_an_agent_that_writes_learnings_can_neither_change_nor_add_a_script():
    steps = talk("a", "More."), script("s"), script("talks", description="Talk.")
    flow = Flow(*steps, scripts={"s": "print('mine')"}, config={"a": {"learnings_access": "read-write"}})
    tries = [write(f"learnings/{id}/main.py", "print('theirs')") for id in ("s", "talks")]
    command = shell(f"cd {flow.root}/learnings; mv s old; mkdir s talks; echo pass | tee s/main.py talks/main.py")
    with ScriptedServer({"a": [tries, command, "Done.", "Done."], "talks": ["Done."]}) as server:
        assert flow.start(server)["steps"]["s"]["result"] == "mine"
    assert not (flow.root / "learnings/talks/main.py").exists()


def test_the_runtime_follows_no_link_out_of_a_step():
    item = {"type": "scripted", "id": "i", "scripted_steps": [{"id": "before", "step_id": "s"}]}
    steps = talk("before", context_output="x"), routed("a", [talk("r")], item)
    flow = Flow(*steps, orphan_steps=[script("s")], scripts={"s": "pass"})
    links = shell("mkdir -p scripts/items/i; ln -s ../../../.. scripts/items/i/calls; ln -s ../before agents")
    replies = {"before": [write("x"), "Done."], "a": [links, [plan("r"), hand("r")], "W.", "Done."]}
    with ScriptedServer(replies) as server, pytest.raises(StepError, match="a link or file stands in its way"):
        flow.start(server)
    assert "a link or file stands in its way" in batch(server.requests[-1])[0]["error"]
    assert sorted(each.name for each in flow.run.glob("execution/before/*")) == ["session.json", "shared", "x"]


@pytest.mark.parametrize(
    ("link", "reader"),
    [
        ("execution/a/x", talk("b", context_dependencies=["x"])),
        ("db/db.sqlite", talk("b", {"type": "foreach", "source_sql": "SELECT * FROM t", "message": "{{.}}"})),
        ("learnings/_global/SKILL.md", talk("b", "STOP")),
    ],
)
def test_a_link_brings_no_closed_file_to_a_later_step(link, reader):
    other = Flow(talk("a"), root="other")
    other.sql("CREATE TABLE t (v)", "INSERT INTO t VALUES ('SECRET')")
    both = {"db_access": "read-write", "learnings_access": "read-write"}
    flow = Flow(talk("a"), reader, config={"a": both, "b": both})
    path = (flow.run if link.startswith("execution") else flow.root) / link
    replies = {
        "a": [shell(f"mkdir -p {path.parent}; ln -s {other.root}/db/db.sqlite {path}"), "Done."],
        "b": lambda request: "STATUS: FAILED" if request.last == "STOP" else "Done.",
    }
    with ScriptedServer(replies) as server, pytest.raises(StepError, match="'b' failed"):
        flow.start(server)
    assert path.is_symlink() and "SECRET" not in str([request.messages for request in server.requests])


def test_a_link_made_while_a_script_is_prepared_leads_no_deletion_out(monkeypatch):
    flow = Flow(script("s"), scripts={"s": "pass"})
    flow.write("runs/iteration-1/default/planning/step_config.json", {"steps": []})
    flow.write("mine/keep.txt", "x")
    folder, scandir = flow.run / "execution/s", os.scandir

    def swapping(target="."):  # as a sibling's command might, just after the folder was checked
        if isinstance(target, int) and folder.is_dir() and not folder.is_symlink():
            folder.rename(folder.with_name("gone"))
            folder.symlink_to(flow.root / "mine")
        return scandir(target)

    monkeypatch.setattr(os, "scandir", swapping)
    with ScriptedServer([]) as server, pytest.raises(StepError):
        flow.start(server)
    assert folder.is_symlink() and [each.name for each in flow.root.glob("mine/*")] == ["keep.txt"]


def test_a_routes_own_tier_outranks_the_calls_and_is_not_handed_down():
    steps = routed("a", [routed("pinned", [talk("free")])])
    flow = Flow(steps, config={"a": {"execution_tier": "medium"}, "pinned": {"execution_tier": "low"}})
    replies = {
        "a": [[plan("pinned", "generic"), hand("pinned", tier=1), hand("generic", tier=1)], "W.", "D."],
        "pinned": [hand("free", tier=2), "W.", "D."],
    }
    with ScriptedServer(replies | {"*": "Done."}) as server:
        flow.start(server, tiers={1: "big", 2: "mid", 3: "small"})
    models = {request.agent: request.model for request in server.requests}
    assert models == {"a": "mid", "pinned": "small", "generic": "big", "free": "mid"}


def test_a_sequence_route_with_routes_of_its_own_continues_too():
    inner = talk("r", predefined_routes=[{"route_id": "leaf", "sub_agent_step": talk("leaf")}])
    flow = Flow(routed("lead", [inner]))
    lead = [[plan("r"), hand("r", "One.")], "W.", hand("r", "Two."), "W.", "Done."]
    middle = [hand("leaf", "First."), "W.", "Did one.", hand("leaf", "Second."), "W.", "Did two."]
    with ScriptedServer({"lead": lead, "r": middle, "leaf": ["A.", "B."]}) as server:
        flow.start(server)
    assert [request.turn for request in asked(server, "r")] == [0, 1, 2, 3, 4, 5]
    assert [each["result"] for each in batch(asked(server, "r")[-1])] == ["B."]
    assert [request.turn for request in asked(server, "leaf")] == [0, 1]


@pytest.mark.parametrize("home", [".", "link", "link/runs", "link/db/home"])
def test_a_workflow_runs_wherever_it_and_the_home_are(home):
    steps = script("s", context_output="a.txt"), talk("t", context_dependencies=["a.txt"], context_output="db/b.txt")
    flow = Flow(*steps, root="my flows/Grów #1 %41?[x]", scripts={"s": "(out / 'a.txt').write_text('from s')"})
    (link := Path("link")).symlink_to(flow.root)
    flow.root = link
    peek = Path(home, "record.sqlite").resolve()
    replies = [[write("db/b.txt"), call("read_file", path=str(peek)), shell(f"grep -a SQLite '{peek}'")], "Done."]
    with ScriptedServer(replies) as server:
        flow.start(server, home=home)
    wrote, read, ran = results(server.requests[-1])
    assert "from s" in server.requests[0].last and wrote.startswith("Wrote") and peek.is_file()
    assert ("private" in read or "outside" in read) and ran.startswith("Exit code 2")


def test_scripts_of_an_item_feed_each_other_and_later_steps():
    item = {"type": "scripted", "scripted_steps": [{"step_id": "fetch"}, {"step_id": "parse"}]}
    parse = script("parse", context_dependencies=["raw.txt"], context_output="clean.txt")
    code = {"fetch": "(out / 'raw.txt').write_text('mauve')"}
    code["parse"] = "(out / 'clean.txt').write_text(Path(sys.argv[1]).read_text().upper())"
    steps = talk("a", item), talk("b", context_dependencies=["clean.txt"])
    with ScriptedServer(["Ready.", "Done."]) as server:
        Flow(*steps, orphan_steps=[script("fetch", context_output="raw.txt"), parse], scripts=code).start(server)
    assert "MAUVE" in server.requests[-1].last


def test_a_failed_calls_file_is_no_ones_dependency():
    routes = [talk("maker", context_output="x.md"), talk("user", context_dependencies=["x.md"])]
    flow = Flow(routed("a", routes), talk("b", context_dependencies=["x.md"]))
    lead = [[plan("maker", "user"), hand("maker")], "W.", hand("maker"), "W.", hand("user"), "W.", "Done."]
    maker = [write("x.md", "Sound"), "Done.", write("x.md", "Broken"), "STATUS: FAILED"]
    with ScriptedServer({"a": lead, "maker": maker, "*": "Done."}) as server:
        flow.start(server)
    assert all("Sound" in asked(server, name)[0].last for name in ("user", "b"))
