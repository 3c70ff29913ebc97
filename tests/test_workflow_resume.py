"""Going on after a failure, an edit or a crash."""

import shutil
import time
from contextlib import suppress
from pathlib import Path

import pytest
from command import plangate
from workflows import Flow, asked, batch, hand, plan, routed, script, talk, write

from plangate import BusyError, InputError, ProviderError, StepError, StorageError
from plangate.testing import Fault, Reply, ScriptedServer

FAILED = "I tried.\n**status: failed** no source"


def rows(sql="SELECT id, v FROM t", **fields):
    return {"type": "foreach", "id": "rows", "source_sql": sql, "message": "Row {{.v}}", **fields}


def with_rows(*steps):
    flow = Flow(*steps)
    flow.sql("CREATE TABLE t (id, v)", "INSERT INTO t VALUES (1, 'a'), (2, 'b'), (3, 'c')")
    return flow


def fail(flow, replies, match="no source"):
    with ScriptedServer(replies) as server, pytest.raises(StepError, match=match):
        flow.start(server)


def resumed(flow, input=None):
    """The first line of each request that it takes to finish."""
    with ScriptedServer("Done.") as server:
        flow.invoke(server, input)
    return [request.last.partition("\n")[0] for request in server.requests]


def until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize(("fault", "error"), [(FAILED, StepError), (Fault(401), ProviderError)])
def test_a_foreach_goes_on_at_its_failed_row(fault, error):
    flow = with_rows(talk("first"), talk("a", rows(), "Last."))
    with ScriptedServer(["Done.", "Ready.", "A.", fault]) as server, pytest.raises(error):
        flow.start(server)
    flow.sql("DELETE FROM t WHERE id = 1")
    assert resumed(flow) == ["Row b", "Row c", "Last."]
    assert flow.read("logs/a/execution/execution-final-summary.json")["status"] == "completed"


def test_a_mended_row_is_read_again():
    fail(flow := with_rows(talk("a", rows())), ["Ready.", "A.", FAILED])
    flow.sql("UPDATE t SET v = upper(v)", "INSERT INTO t VALUES (4, 'new')")
    assert resumed(flow) == ["Row B", "Row C"]


def test_rows_outlive_their_table():
    fail(flow := with_rows(talk("a", rows())), ["Ready.", "A.", "B.", FAILED])
    flow.sql("DROP TABLE t")
    assert resumed(flow) == ["Row c"]


def test_a_changed_query_neither_repeats_nor_skips_a_row():
    fail(flow := with_rows(talk("a", rows())), ["Ready.", "A.", FAILED])
    flow.plan(talk("a", rows("SELECT id, v FROM t WHERE id != 2 ORDER BY id DESC")))
    assert resumed(flow) == ["Row c"]


def test_an_edited_plan_is_used_from_the_failed_item_and_a_changed_finished_step_is_named():
    one, two = {"id": "one", "message": "One."}, {"id": "two", "message": "Two."}
    flow = Flow(talk("same"), script("code"), talk("a", one, two), talk("b"), scripts={"code": "pass"})
    fail(flow, ["Done.", "Ready.", "1.", FAILED])
    edited = talk("a", {"id": "zero", "message": "Zero."}, one, two | {"message": "Two, {{HOW}}."})
    Flow(talk("same"), script("code"), edited, talk("b", description="New b."), variables={"HOW": "better"})
    flow.script("code", "print(1)")
    assert resumed(flow) == ["Two, better.", "New b."]
    assert [each["step_id"] for each in flow.seen("step_changed")] == ["code"]


def test_a_step_that_failed_in_its_first_turn_gets_its_new_description():
    fail(flow := Flow(talk("a", "Next.")), [FAILED])
    flow.plan(talk("a", "Next.", description="Try this."))
    assert resumed(flow) == ["Try this.", "Next."]


def test_a_run_whose_step_is_gone_is_not_taken_for_finished():
    fail(flow := Flow(talk("a"), talk("b")), ["Done.", FAILED])
    flow.plan(talk("a"), talk("renamed"))
    with pytest.raises(InputError, match="'b', which the plan no longer has"):
        resumed(flow)
    assert resumed(flow, {"from_step": "renamed"}) == ["Do renamed."]


def test_a_fixed_script_runs_in_an_emptied_folder_even_after_the_workflow_was_moved():
    broken = "(out / 'junk').write_text(''); sys.exit('no source')"
    fail(flow := Flow(talk("a"), script("s"), scripts={"s": broken}), ["Done."], r"(?s)code 1.*no source")
    flow.root.rename("moved")
    flow = Flow(root="moved", scripts={"s": "(out / 'good').write_text('')"})
    assert resumed(flow) == []
    assert sorted(each.name for each in flow.run.glob("execution/s/*")) == ["code", "good"]
    assert not flow.root.with_name("flow").exists()


def test_a_run_whose_folder_is_gone_says_so():
    fail(flow := Flow(talk("a")), [FAILED])
    shutil.rmtree(flow.run)
    with pytest.raises(StorageError, match="is gone"):
        resumed(flow)


def test_from_step_archives_what_it_replaces():
    flow = Flow(talk("a"), talk("b", description="B {{V}}."), talk("c"), variables={"V": "1"})
    with pytest.raises(InputError, match="no run"):
        resumed(flow, {"from_step": "b"})
    assert resumed(flow, {}) == ["Do a.", "B 1.", "Do c."]
    assert resumed(flow, {"from_step": "b", "variables": {"V": 2}}) == ["B 2.", "Do c."]
    assert sorted(each.name for each in flow.run.glob("archive/1/execution/*")) == ["b", "c"]
    with pytest.raises(InputError, match="no step 'bb'"):
        resumed(flow, {"from_step": "bb"})


def test_a_step_that_runs_again_must_write_its_output_in_a_store_again():
    flow = Flow(talk("a", context_output="db/x.md"))
    with ScriptedServer([write("db/x.md"), "Done.", "Lazy.", write("db/x.md"), "Done."]) as server:
        flow.start(server)
        flow.start(server, {"from_step": "a"})
    assert "does not count" in server.requests[3].last


def test_from_a_new_step_archives_the_failed_one_after_it():
    fail(flow := Flow(talk("b", context_output="x.md")), [write("x.md", "old"), FAILED])
    flow.plan(talk("a"), talk("b", context_output="x.md"))
    with ScriptedServer({"a": ["Done."], "b": ["Lazy.", write("x.md", "new"), "Done."]}) as server:
        flow.invoke(server, {"from_step": "a"})
    assert flow.read("archive/1/execution/b/x.md") == "old"


def test_scripted_items_take_parameters_and_only_the_failed_one_runs_again():
    code = """
        n = json.loads(os.environ['STEP_PARAMS_JSON'])
        with sqlite3.connect(os.environ['DB_PATH']) as db:
            db.execute('INSERT INTO t VALUES (?, ?)', (n['n'], n['word']))
            assert n['n'] != BAD, 'no source'
        print('added', n['n'])
    """
    calls = [{"id": f"c{n}", "step_id": "add", "parameters": {"n": n}} for n in (1, 2, 3)]
    parameters = {"n": {"type": "integer", "required": True}, "word": {"type": "string", "default": "{{W}}"}}
    flow = Flow(
        talk("a", {"type": "scripted", "id": "fill", "scripted_steps": calls}, "Report."),
        orphan_steps=[script("add", script_parameters=parameters)],
        scripts={"add": code.replace("BAD", "2")},
        config={"add": {"db_access": "read-write"}},
        variables={"W": "w"},
    )
    flow.sql("CREATE TABLE t (n, word)")
    fail(flow, ["Ready."])
    assert flow.read("execution/a/session.json")["status"] == "failed"
    flow.script("add", code.replace("BAD", "0"))
    with ScriptedServer(["Done."]) as server:
        flow.resume(server)
    assert flow.sql("SELECT * FROM t") == [(1, "w"), (2, "w"), (3, "w")]
    assert all(f"added {n}" in server.requests[0].messages[-2]["content"] for n in (1, 2, 3))
    assert (flow.run / "execution/a/scripts/items/fill/calls/c3").is_dir()


@pytest.mark.parametrize("commits", [False, True])
def test_a_script_cut_off_by_a_kill_runs_again_unless_it_had_changed_a_store(commits):
    insert = "db = sqlite3.connect(os.environ['DB_PATH']); db.execute('INSERT INTO t VALUES (1)')\n"
    hang = f"{'db.commit()' * commits}\n(out / 'up').write_text(''); time.sleep(100)"
    flow = Flow(script("s"), scripts={"s": insert + hang}, config={"s": {"db_access": "read-write"}})
    flow.sql("CREATE TABLE t (n)")
    with ScriptedServer([]) as server, flow.spawn(server) as process:
        try:
            until((flow.run / "execution/s/up").exists)
            with pytest.raises(BusyError):
                flow.resume(server)
        finally:
            process.kill()
    flow.script("s", insert + "db.commit()")
    if commits:
        with pytest.raises(StepError, match=r"cut off, and db/db.sqlite has changed"):
            resumed(flow)
        assert flow.sql("SELECT count(*) FROM t") == [(1,)]
    resumed(flow)
    assert flow.sql("SELECT count(*) FROM t") == [(1 + commits,)]


def test_routes_survive_a_kill():
    flow = Flow(routed("lead", [talk("quick"), talk("slow", "Second.", context_output="s.md")]))
    replies = {
        "lead": [[plan("quick", "slow"), hand("quick"), hand("slow", "Call 1."), hand("slow", "Call 2.")], "Waiting."],
        "quick": ["Quick."],
        "slow": [Reply(calls=[write("s.md")], when=lambda: any(flow.run.glob("logs/*/agents/quick/**/*summary.json")))],
    }
    replies["slow"] += ["First done.", Fault("stall")]
    with ScriptedServer(replies) as server, flow.spawn(server) as process:
        try:
            until(lambda: len(server.requests) == 6)
        finally:
            process.kill()
    replies = {"lead": lambda request: "Done.", "slow": ["Second done.", write("s.md"), "Again."]}
    with ScriptedServer(replies) as server:
        flow.resume(server)
    assert [each.last[:7] for each in asked(server, "slow")[:2]] == ["Second.", "Call 2."]
    reports = sorted(each["result"].partition("\n")[0] for each in batch(server.requests[-1]))
    assert reports == ["Again.", "Quick.", "Second done."]


def test_from_step_skips_no_step_that_failed_or_waits():
    ask = {"type": "human_input", "id": "ok", "question": "Pay?", "response_type": "yesno", "if_no_next_step_id": "end"}
    fail(flow := Flow(talk("a"), ask, talk("pay")), [FAILED])
    with ScriptedServer({"a": ["Done."], "pay": ["Paid."]}) as server:
        with pytest.raises(InputError, match="stopped at 'a'"):
            flow.invoke(server, {"from_step": "pay"})
        flow.resume(server)
        with pytest.raises(InputError, match="stopped at 'ok'"):
            flow.invoke(server, {"from_step": "pay"})
        flow.answer(server, "yes")
    assert flow.ended == ["a", "ok", "pay"]


@pytest.mark.parametrize("ending", ["Done.", FAILED])
def test_from_step_archives_what_ran_after_it_wherever_that_stands_in_the_plan(ending):
    last = talk("last", context_dependencies=["m.md"], context_output="x.md", next_step_id="end")
    flow = Flow(talk("first", next_step_id="mid"), last, talk("mid", context_output="m.md", next_step_id="last"))
    with ScriptedServer(["Done.", write("m.md"), "Done.", write("x.md", "old"), ending]) as server, suppress(StepError):
        flow.start(server)
    with ScriptedServer([write("m.md", "second draft"), "Done.", "Lazy.", write("x.md", "new"), "Done."]) as server:
        flow.invoke(server, {"from_step": "mid"})
    assert "second draft" in asked(server, "last")[0].last
    assert (flow.read("archive/1/execution/last/x.md"), flow.read("execution/last/x.md")) == ("old", "new")
    assert not (flow.run / "archive/1/execution/first").exists()


def test_the_command_resumes_the_copy_that_it_is_given_and_skips_no_question():
    ask = {"type": "human_input", "id": "ok", "question": "Pay?", "response_type": "yesno", "if_no_next_step_id": "end"}
    flow = Flow(ask, script("pay"), scripts={"pay": "(out / 'paid').touch()"})
    with ScriptedServer([]) as server:
        Path(".env").write_text(f"PLANGATE_BASE_URL={server.url}\nPLANGATE_MODEL=scripted")
        plangate("run", "flow", status=3)
        shutil.copytree("flow", "copy")
        assert "would skip" in plangate("run", "copy", "--from", "pay", status=2).err
        plangate("resume", "copy", "--approve")
    assert Path("copy/runs/iteration-1/default/execution/pay/paid").exists()
    assert not (flow.run / "execution/pay").exists()
