"""Steps, items, gates and the way from one step to the next."""

import time
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from workflows import THREAD, Flow, asked, gate, hand, plan, results, routed, script, talk, write

from plangate import InputError, StepError, build_workflow, load_plan
from plangate.testing import ScriptedServer, call, verdict
from plangate.workspace import Snapshots, list_snapshots


def choose(id, type="routing", **fields):
    routes = [{"route_id": name, "next_step_id": to} for name, to in fields.pop("routes").items()]
    return {"type": type, "id": id, f"{type}_question": "Which way?", "routes": routes, **fields}


def question(id, **fields):
    return {"type": "human_input", "id": id, "question": "Well?", **fields}


def test_items_are_turns_of_one_conversation_and_leave_the_formats_logs():
    flow = Flow(talk("a", "Then {{WHO}}.", gate("x.md"), context_output="x.md"), variables={"WHO": "Ada {{WHO}}"})
    during = []

    def first(_):
        during.append(flow.read("logs/a/execution/todo-task-prompts.json"))
        return "One."

    with ScriptedServer([first, write("x.md"), "Two."]) as server:
        state = flow.start(server)
    assert server.requests[1].last == "Then Ada {{WHO}}."
    assert server.requests[1].messages[:2] == server.requests[0].messages
    assert during[0]["user_message"] == server.requests[0].last
    assert (state["steps"]["a"]["result"], state["usage"]["model_calls"]) == ("Two.", 3)
    stem = "logs/a/execution/execution-attempt-1-iteration-2"
    turn = flow.read(f"{stem}.json")
    assert (turn["execution_result"], turn["llm_call_count"], turn["tool_call_count"]) == ("Two.", 2, 1)
    roles = [each["role"] for each in flow.read(f"{stem}-conversation.json")["conversation_history"]]
    assert roles == ["user", "tool_call", "tool_result", "assistant"]
    assert [each["tool_name"] for each in flow.read(f"{stem}-timing.json")["tools"]] == ["write_file"]
    assert flow.read("logs/a/execution/execution-final-summary.json")["status"] == "completed"
    assert flow.read("execution/a/session.json")["execution_turn_count"] == 2
    assert flow.read("logs/a/pre_validation.json")["overall_pass"]
    assert len(flow.seen("pre_validation_completed")) == 1  # the last item was the final gate
    assert [each["status"] for each in flow.seen("step_progress_updated")] == ["start", "end"]


def test_a_gate_lists_every_problem_and_fails_the_run_after_three_repairs():
    flow = Flow(talk("a", context_output="x.md, y.md"), talk("b"))
    with ScriptedServer({"a": ["Done."] * 4}) as server, pytest.raises(StepError, match=r"'a' failed.*3 repairs"):
        flow.start(server)
    assert "x.md: does not exist" in server.requests[1].last and "y.md: does not exist" in server.requests[1].last
    assert flow.ended == [] and flow.read("execution/a/session.json")["status"] == "failed"
    flow.write(flow.run / "execution/a/x.md", "by a person")
    with ScriptedServer({"a": [write("y.md"), "Fixed."], "b": ["Done."]}) as server:
        flow.resume(server)
    assert "x.md:" not in server.requests[0].last and flow.ended == ["a", "b"]


@pytest.mark.parametrize("name", ["x.md", "db/x.md", "session.json", "output/x.md"])
def test_only_a_file_of_this_run_satisfies_a_gate(name):
    flow = Flow(talk("a", context_output=name), talk("b", context_dependencies=[name]))
    for _ in range(2):
        with ScriptedServer({"a": ["Done.", write(name, "fresh"), "Now."], "b": ["Done."]}) as server:
            flow.start(server)
        assert "\nfresh\n" in server.requests[-1].last
    assert sorted(each.name for each in flow.root.glob("runs/*")) == ["iteration-1", "iteration-2"]


def test_dependencies_are_inlined_or_named_and_a_missing_one_costs_no_call():
    make = "(out / 'small.txt').write_text('tiny'); (out / 'big.txt').write_text('y' * 32_001)"
    flow = Flow(
        script("make", context_output="small.txt"),
        talk("use", context_dependencies=["small.txt", "big.txt"]),
        talk("late", context_dependencies=["execution/make/none.txt"]),
        scripts={"make": make},
    )
    with ScriptedServer({"use": ["Done."]}) as server, pytest.raises(StepError, match=r"'late'.*none.txt' is missing"):
        flow.start(server)
    assert "\ntiny\n" in server.requests[0].last and "execution/make/big.txt is too large" in server.requests[0].last
    assert "yyy" not in server.requests[0].last


def test_a_script_gets_its_inputs_and_no_keys(monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", "sk-secret")
    show = "(out / 'seen.json').write_text(json.dumps([sys.argv[1:], os.getcwd(), dict(os.environ)]))"
    flow = Flow(
        script("one", context_output="1.txt"),
        script("two", context_dependencies=["1.txt"]),
        scripts={"one": "(out / '1.txt').write_text('1')", "two": show},
        variables={"WHO": "Ada"},
    )
    with ScriptedServer([]) as server:
        flow.start(server, {"variables": {"WHO": "Grace"}})
        with pytest.raises(InputError, match="Did you mean 'WHO'"):
            flow.start(server, {"variables": {"who": "Grace"}})
    arguments, folder, env = flow.read("execution/two/seen.json")
    assert (arguments, folder) == ([f"{flow.run}/execution/one/1.txt"], f"{flow.run}/execution/two/code")
    assert (env["VAR_WHO"], env["STEP_EXECUTION_DIR"]) == ("Grace", f"{flow.run}/execution")
    assert "sk-secret" not in str(env) and "DB_PATH" not in env


def test_routing_reads_a_file_and_a_skipped_steps_output_is_said_to_be_absent():
    flow = Flow(
        talk("judge", context_output="route_selection.json"),
        choose("pick", routes={"long": "deep", "short": "last"}, context_dependencies=["route_selection.json"]),
        talk("deep", context_output="deep.md"),
        talk("last", context_dependencies=["deep.md"]),
    )
    replies = {"judge": [write("route_selection.json", {"select_route": "short"}), "Done."], "last": ["Done."]}
    with ScriptedServer(replies) as server:
        flow.start(server)
    assert flow.ended == ["judge", "pick", "last"] and "deep.md is absent" in server.requests[-1].last


def test_a_branch_maps_a_value_asks_a_person_or_takes_its_default():
    ways = {"up": "ask", "down": "end"}
    flow = Flow(
        choose("value", "branch", routes=ways, route_source_file="db/n.json", value_path="n", value_cases={"1": "up"}),
        choose("ask", "branch", routes={"on": "plain", "off": "end"}, route_source="human"),
        choose("plain", routes={"stop": "end", "again": "ask"}, default_route_id="stop"),
    )
    with ScriptedServer([]) as server:
        with pytest.raises(StepError, match=r"n\.json' is missing"):
            flow.start(server)
        flow.write("db/n.json", '\ufeff{"n": 1}')
        assert flow.resume(server)["asks"][0]["options"] == ["on", "off"]
        assert "names no single route" in flow.answer(server, "sideways")["asks"][0]["problem"]
        state = flow.answer(server, "ON")
    assert [each["result"] for each in state["steps"].values()] == ["up", "on", "stop"]


def test_a_question_waits_and_a_no_archives_the_loop_and_feeds_it_the_answer():
    flow = Flow(
        talk("draft", description="Draft. {{NOTE}}", context_output="d.md"),
        question("ok", response_type="yesno", if_yes_next_step_id="end", if_no_next_step_id="why"),
        question("why", variable_name="NOTE", next_step_id="draft"),
        variables={"NOTE": "No notes."},
    )
    with ScriptedServer([write("d.md", "1"), "Done.", "Lazy.", write("d.md", "2"), "Done."]) as server:
        assert flow.start(server)["asks"][0]["step_id"] == "ok"
        assert flow.resume(server)["asks"][0]["step_id"] == "ok"  # it never approves itself
        flow.answer(server, False)
        flow.answer(server, "Shorter.")
        assert flow.answer(server, "Yes")["asks"] == []
    assert server.requests[2].last.startswith("Draft. Shorter.") and len(server.requests[2].messages) == 2
    assert (flow.read("archive/1/execution/draft/d.md"), flow.read("execution/draft/d.md")) == ("1", "2")
    assert flow.read("archive/1/execution/ok/step-2.json")["response"] == "no"
    assert flow.read("execution/ok/step-2.json")["next_step_id"] == "end"


@pytest.mark.parametrize(
    ("closing", "rounds"),
    [
        (talk("back", next_step_id="a"), 6),
        (choose("back", routes={"again": "a", "stop": "end"}, default_route_id="again"), 3),
    ],
)
def test_a_loop_is_bounded(closing, rounds):
    flow = Flow(talk("a"), closing)
    with ScriptedServer("Done.") as server, pytest.raises(StepError, match="limit for a loop"):
        flow.start(server)
    assert len(asked(server, "a")) == rounds and len([*flow.run.glob("archive/*")]) == rounds - 1


def test_a_loop_through_a_person_is_bounded():
    flow = Flow(question("q", response_type="multiple_choice", options=["more", "stop"], option_routes={"0": "q"}))
    with ScriptedServer([]) as server:
        graph = build_workflow(load_plan(flow.root), server.settings(), InMemorySaver())
        graph.invoke({}, THREAD)
        for _ in range(25):
            assert graph.invoke(Command(resume="more"), THREAD)["__interrupt__"]
        with pytest.raises(StepError, match="25 times"):
            graph.invoke(Command(resume="more"), THREAD)


def test_foreach_queries_once_keeps_rows_as_text_and_reports_dropped_ones():
    rows = {"type": "foreach", "id": "../x", "source_sql": "SELECT v FROM t", "message": "Row {{.v}}"}
    none = {"type": "foreach", "source_sql": "SELECT v FROM t WHERE 0", "message": "Never"}
    flow = Flow(talk("a", rows | {"max_iterations": 2, "kind": "db"}, none), variables={"V": "no"})
    flow.sql("CREATE TABLE t (v)", "INSERT INTO t VALUES ('{{V}}'), ('{{.v}}'), ('c')")
    with ScriptedServer(["Ready.", call("update_store", sql="DELETE FROM t"), "One.", "Two."]) as server:
        flow.start(server)
    assert [server.requests[n].last for n in (1, 3)] == ["Row {{V}}", "Row {{.v}}"]
    assert flow.sql("SELECT * FROM t") == [] and flow.seen("rows_dropped")[0]["dropped"] == 1
    assert len([*flow.run.glob("logs/a/rows-*.json")]) == 2


def test_reflection_follows_the_gate_and_a_later_run_reads_what_it_kept():
    aims = {"learning_objective": "Tips.", "knowledgebase_contribution": "Facts."}
    flow = Flow(talk("a", context_output="x.md"), config={"a": aims})
    keep = [write("learnings/_global/SKILL.md", "Ask twice."), write("knowledgebase/notes/k.md", "Otters hold hands.")]
    with ScriptedServer(["Done.", write("x.md"), "The result.", keep, "Kept."]) as server:
        assert flow.start(server)["steps"]["a"]["result"] == "The result."
    assert "Tips." in server.requests[3].last and "Facts." in server.requests[3].last
    with ScriptedServer([[call("search_knowledge", query="otters"), write("x.md")], "Done.", "Nothing."]) as server:
        flow.start(server)
    assert "Ask twice." in server.requests[0].last and "Otters hold hands." in results(server.requests[1])[0]


def test_the_critic_judges_a_steps_files():
    flow = Flow(talk("a", context_output="x.md"), config={"a": {"critic": True}})
    replies = {
        "a": [write("x.md", "2 + 2 = 5"), "Done.", write("x.md", "2 + 2 = 4"), "Fixed."],
        "critic": [verdict(False, "It is 4.", "error"), verdict()],
    }
    with ScriptedServer(replies) as server:
        flow.start(server)
    assert "2 + 2 = 5" in str(asked(server, "critic")[0].messages) and "It is 4." in asked(server, "a")[2].last


def test_models_and_tiers():
    steps = routed("a", [talk("r1")]), routed("b", [talk("r2")]), talk("c")
    own = {"execution_llm": {"provider": "acme", "model_id": "own"}}
    flow = Flow(*steps, config={"b": own, "c": {"execution_tier": "medium"}})
    replies = {"a": [[plan("r1"), hand("r1", tier=3)], "W.", "D."], "b": [[plan("r2"), hand("r2", tier=3)], "W.", "D."]}
    with ScriptedServer(replies | {"*": "Done."}) as server:
        with pytest.raises(InputError, match="PLANGATE_PROVIDERS"):
            flow.start(server)
        flow.start(server, tiers={1: "big", 2: "mid", 3: "small"}, providers={"acme": "default"})
    models = {request.agent: request.model for request in server.requests}
    assert models == {"a": "big", "r1": "small", "b": "own", "r2": "own", "c": "mid"}
    plain, routing = asked(server, "c")[0], asked(server, "a")[0]
    assert routing.system.startswith(plain.system) and set(routing.tools) - set(plain.tools) == {
        *("write_plan", "call_sub_agent", "call_generic_agent"),
        *("query_sub_agent", "stop_sub_agent", "get_sub_agent_conversation"),
    }


def test_max_turns_stops_a_step():
    flow = Flow(talk("a"), config={"a": {"execution_max_turns": 2}})
    with ScriptedServer([write("1"), write("2")]) as server, pytest.raises(StepError, match="2 model calls"):
        flow.start(server)


def test_a_run_folders_own_config_comes_first():
    flow = Flow(talk("a"), config={"a": {"execution_llm": {"model_id": "usual"}}})
    flow.configure({"a": {"execution_llm": {"model_id": "special"}}}, flow.run / "planning/step_config.json")
    with ScriptedServer("Done.") as server:
        folders = [flow.start(server)["run_folder"] for _ in range(2)]
    assert [request.model for request in server.requests] == ["special", "usual"]
    assert folders == [str(flow.run), f"{flow.root}/runs/iteration-2/default"]


def test_groups_run_apart():
    flow = Flow(talk("a", description="For {{WHO}}."))
    groups = [{"name": name, "values": {"WHO": name.title()}, "enabled": True} for name in ("ada", "bo")]
    flow.write("variables/variables.json", {"variables": [], "groups": groups})
    with ScriptedServer("Done.") as server:
        with pytest.raises(InputError, match="ada, bo"):
            flow.start(server)
        folders = [flow.start(server, {"group": name, "iteration": 1})["run_folder"] for name in ("ada", "bo")]
    assert folders == [f"{flow.root}/runs/iteration-1/{name}" for name in ("ada", "bo")]
    assert server.requests[1].last.startswith("For Bo.")


def test_ids_that_the_graph_also_uses_and_no_checkpointer():
    ids = ["steps", "variables", "usage", "course", "messages", "tools", "group"]
    flow = Flow(*map(talk, ids), routed("orchestrator", [talk("validator"), talk("join"), talk("plan")]))
    lead = [[plan("validator"), hand("validator", "First.")], "W.", hand("validator", "Second."), "W.", "Done."]
    with ScriptedServer({"orchestrator": lead, "*": "Done."}) as server:
        graph = build_workflow(load_plan(flow.root), server.settings())
        assert list(graph.invoke({})["steps"]) == [*ids, "orchestrator"]
    assert "First." in str(asked(server, "validator")[1].messages) and graph.get_graph(xray=True).draw_mermaid()


def test_an_old_file_at_the_root_does_not_hide_the_steps_own():
    ask = question("h", context_output="output/answer.json", next_step_id="a")
    flow = Flow(ask, talk("a", context_dependencies=["output/answer.json"], context_output="output/report.md"))
    flow.write("output/report.md", "last year's")
    time.sleep(0.02)  # the file system's clock ticks
    with ScriptedServer([write("output/report.md"), "Done."]) as server:
        flow.start(server)
        flow.answer(server, "Mauve")
    assert "Mauve" in server.requests[0].last and flow.ended == ["h", "a"]


def test_a_slip_in_a_dependency_gets_a_suggestion():
    flow = Flow(talk("a", context_output="notes.md"), talk("b", context_dependencies=["note.md"]))
    with ScriptedServer([write("notes.md"), "Done."]) as server, pytest.raises(StepError, match="mean 'notes"):
        flow.start(server)


def test_a_restore_leaves_the_steps_session_alone():
    with ScriptedServer([write("x.md"), "Done."]) as server:
        Flow(talk("a")).start(server, home="home")
    (taken,) = list_snapshots(Path("home"))
    assert [each.path.name for each in Snapshots(Path("home"), taken.folders).changes(taken.id)] == ["x.md"]


def test_an_empty_execution_llm_asks_for_nothing():
    empty = {"provider": "", "model_id": "", "options": {}, "fallbacks": []}
    assert load_plan(Flow(talk("a"), config={"a": {"execution_llm": empty}}).root).steps[0].config.model is None
    with pytest.raises(InputError, match="'model_id' is required"):
        load_plan(Flow(config={"a": {"execution_llm": empty | {"published_llm_id": "x"}}}).root)


def test_a_routing_step_keeps_its_promise_of_an_output():
    way = choose("r", routes={"on": "b", "off": "end"}, default_route_id="on", context_output="way.json")
    with ScriptedServer(["Done."]) as server:
        Flow(way, talk("b", context_dependencies=["way.json"])).start(server)
    assert '"route_id": "on"' in server.requests[0].last


def test_a_file_of_the_workflow_is_a_dependency_once_it_is_open():
    flow = Flow(talk("a", context_dependencies=["docs/brief.md"]))
    flow.write("docs/brief.md", "Be brief.")
    with ScriptedServer(["Done."]) as server:
        with pytest.raises(StepError, match="additional_read_paths"):
            flow.start(server)
        flow.configure({"a": {"additional_read_paths": ["docs"], "execution_tier_reason": "A note."}})
        flow.resume(server)
    assert "Be brief." in server.requests[0].last


@pytest.mark.parametrize(("path", "hint"), [("knowledgebase/a.md", "knowledgebase_access"), ("a.md", "read_paths")])
def test_a_script_that_is_refused_a_file_is_told_how_to_open_it(path, hint):
    flow = Flow(script("s"), scripts={"s": f"(out.parents[4] / {path!r}).read_text()"})
    flow.write(path, "x")
    with ScriptedServer([]) as server, pytest.raises(StepError, match=hint):
        flow.start(server)


def test_a_status_line_counts_when_dressed_up_but_not_in_json():
    replies = ['{\n  "status": "failed"\n}', "❌ **Status**: `FAILED`, no data"]
    with ScriptedServer(replies) as server, pytest.raises(StepError, match="no data"):
        Flow(talk("a", "Go on.")).start(server)


def test_a_command_that_uses_a_short_path_is_told_the_full_one():
    def again(request):
        return call("run_command", command=f"cat {request.last.rpartition(' is ')[2][:-2]}a/x.md")

    replies = [write("x.md", "Mauve"), "Done.", call("run_command", command="cat execution/a/x.md"), again, "Done."]
    with ScriptedServer(replies) as server:
        Flow(talk("a"), talk("b"), root="my flow").start(server)
    assert server.requests[-1].last == "Exit code 0.\nMauve"
