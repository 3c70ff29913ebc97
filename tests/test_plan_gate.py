import pytest
from langchain_core.messages import AIMessage, HumanMessage
from teams import (
    PLANNED,
    THREAD,
    batches,
    hand,
    plan,
    reports,
    results,
    running,
    statuses,
    step,
    task,
    team,
    user,
)

from plangate import Agent, InputError, Team, build_graph
from plangate.testing import Fault, Reply, call


def test_a_handover_without_a_plan_is_refused_and_counted_for_this_turn_alone(saver):
    script = {"lead": [[hand(), hand("b")], [hand(), PLANNED], "Waiting.", "Done.", hand(), "No.", "Hi."], "a": ["A."]}
    with running(script, saver=saver) as run:
        first, second, third = run.ask(), run.ask(), run.ask()
    assert all("Refused" in each and "write_plan" in each for each in results(first)[:2])
    assert statuses(first) == {"x": "completed"}
    assert [each["unplanned_handovers"] for each in (first, second, third)] == [2, 1, 0]
    assert [len(each["plan"] or ()) for each in (first, second)] == [2, 0]


def test_the_plan_must_name_the_specialist():
    with running({"lead": [[plan(step("1"), start=False), hand("b"), hand("nobody")], "No."]}) as run:
        state = run.ask()
    assert "no step for 'b'" in results(state)[1]
    assert "Yours are: a, b" in results(state)[2]
    assert state["unplanned_handovers"] == 2


@pytest.mark.parametrize("earlier", [[], [PLANNED, "Planned."]])
@pytest.mark.parametrize("first", [[], [{"name": "lookup", "args": {"key": "k"}, "id": "c0"}]])
def test_a_turn_that_an_edit_began_has_no_plan(saver, earlier, first):
    arguments = {"route_id": "a", "task_id": "x", "instructions": "go", "preferred_tier": 1}
    calls = first or [{"name": "call_sub_agent", "args": arguments, "id": "c1"}]
    with running({"lead": [*earlier, *([hand()] if first else []), "No."]}, saver=saver) as run:
        if earlier:
            run.ask()
        edit = [HumanMessage("New."), AIMessage("", tool_calls=calls)]
        run.graph.update_state(THREAD, {"messages": edit}, as_node="orchestrator")
        state = run.graph.invoke(None, THREAD)
    assert "no plan" in results(state)[-1]
    assert state["unplanned_handovers"] == 1


def test_a_simple_request_costs_one_call():
    with running(["Four."]) as run:
        state = run.ask()
    assert (state["plan"], state["usage"]["model_calls"], state["messages"][-1].text) == (None, 1, "Four.")


def test_specialists_never_plan():
    script = {"lead": [plan(step("1")), "Done."], "a": [PLANNED, hand("b"), "Waiting.", "A."], "b": ["B."]}
    with running(script, team(a={"delegates": ["b"]})) as run:
        assert run.ask()["unplanned_handovers"] == 0
    assert "write_plan" not in run.of("a")[0].tools
    assert "no tool 'write_plan'" in run.of("a")[1].last


def test_all_problems_of_a_plan_come_back_at_once_and_nothing_runs():
    steps = [step("1"), step("1"), step("2", "c"), step("3", depends_on=["9"]), step("4", task=" "), {"id": "7"}]
    steps += [step("5", depends_on=["6"]), step("6", depends_on=["5"])]
    with running({"lead": [plan(*steps), plan(*(step(str(n)) for n in range(101))), plan(), "No."]}) as run:
        state = run.ask()
    many, long, empty = results(state)
    for problem in "used 2 times", "unknown specialist 'c'", "'9'", "'4': its task", "'7': its check", "cycle":
        assert problem in many
    assert ("limit is 100" in long, "no steps" in empty, state["plan"]) == (True, True, None)


def test_a_started_plan_gives_each_step_its_check_and_its_reports():
    script = {"lead": [plan(step("2", "b", depends_on=["1"]), step("1")), "Done."], "a": ["Found 7."], "b": ["B."]}
    with running(script) as run:
        run.ask()
    assert "Found 7." in run.of("b")[0].last
    assert "2 is done" in run.of("b")[0].last
    assert [each["result"] for each in reports(run.of("lead")[1].last)] == ["Found 7.", "B."]


def test_a_failure_skips_its_dependants_and_nothing_else():
    steps = step("1"), step("2", "b", depends_on=["1"]), step("3", "b", depends_on=["2"]), step("4", "b")
    with running({"lead": [plan(*steps), "Done."], "a": [Fault(400)], "b": ["B."]}) as run:
        assert statuses(run.ask()) == {"1": "failed", "2": "skipped", "3": "skipped", "4": "completed"}


def test_an_item_waits_only_for_the_same_item_and_a_plain_step_for_all():
    items = ["slow", "fast"]
    steps = [
        step("get", task="get {item}", for_each=items),
        step("use", "b", task="use {item}", for_each=items, depends_on=["get"]),
        step("sum", "b", depends_on=["use"]),
    ]

    def get(request):  # with a barrier between the steps, this would wait for ever
        return Reply(f"got {task(request)}", when=lambda: "fast" in task(request) or run.of("b"))

    with running({"lead": [plan(*steps), "Done."], "a": get, "b": lambda request: f"did {task(request)}"}) as run:
        run.ask()
    fast, _, total = run.of("b")
    assert [task(each) for each in run.of("b")] == ["use fast", "use slow", "do sum"]
    assert "got get fast" in fast.last and "slow" not in fast.last
    assert "did use fast" in total.last and "did use slow" in total.last


def test_a_handover_that_names_a_step_is_held_to_its_dependencies():
    steps = plan(step("1"), step("2", "b", depends_on=["1"]), start=False)
    script = {"lead": [[steps, hand("b", "2")], [hand("b", "2"), hand("a", "1")], "Waiting.", "Done."]}
    with running(script | {"a": [Reply("Found 7.", delay=0.05)], "b": ["B."]}) as run:
        state = run.ask()
    assert "depends on 1" in results(state)[1]
    assert "Found 7." in run.of("b")[0].last


def test_a_handover_beside_a_started_plan_runs_its_step_once():
    with running({"lead": [[hand("a", "1"), plan(step("1"))], "Done."], "a": ["A."]}) as run:
        assert len(batches(run.ask())[0]) == 1


def test_a_later_plan_replaces_what_has_not_started():
    first = plan(step("1"), step("2", "b", depends_on=["1"]), start=False)
    lead = [[first, hand("a", "1"), hand("b", "2")], plan(step("3", "b", depends_on=["1"]), start=False)]
    slow = Reply("A.", when=lambda: len(run.of("lead")) > 2)
    with running({"lead": [*lead, hand("b", "3"), "Waiting.", "Done."], "a": [slow], "b": ["B."]}) as run:
        state = run.ask()
    assert statuses(state) == {"1": "completed", "2": "skipped", "3": "completed"}
    assert [each["id"] for each in state["plan"]] == ["1", "3"]


def test_a_later_plan_reruns_what_failed_or_changed_and_nothing_twice():
    lead = [plan(step("1"), step("2", "b")), plan(step("1"), step("2", "b")), plan(step("1", task="other")), "Done."]
    with running({"lead": lead, "a": ["A.", "Other."], "b": [Fault(400), "B."]}) as run:
        assert [len(each) for each in batches(run.ask())] == [2, 1, 1]


def test_a_finished_plan_is_not_said_to_start_again():
    steps = step("1", for_each=["x", "y"]), step("2", "b", depends_on=["1"])
    lead = [plan(*steps), plan(*steps), plan(*steps, step("3", "b")), "Done."]
    with running({"lead": lead, "a": ["X.", "Y."], "b": ["Two.", "Three."]}) as run:
        said = [each[:19] for each in results(run.ask())]
    assert said == ["Plan started.", "Nothing was started", "Plan started."]


def test_a_later_plan_may_use_the_id_of_a_step_that_was_handed_over():
    second = step("2", "b", depends_on=["1"])
    lead = [[plan(step("1"), second, start=False), hand("a", "1"), hand("b", "2")], plan(step("1", task="new"), second)]

    def a(request):
        return Reply(f"did {task(request)}", when=lambda: len(run.of("a")) == 2)

    with running({"lead": [*lead, "Done."], "a": a, "b": ["B."]}) as run:
        run.ask()
    assert "did new" in run.of("b")[0].last


def test_a_handover_needs_a_tier():
    wrong = call("call_sub_agent", route_id="a", task_id="x", instructions="go")
    with running({"lead": [[PLANNED, wrong, hand(tier=4)], "No."]}) as run:
        assert all("preferred_tier" in each for each in results(run.ask())[1:])


@pytest.mark.parametrize("given", [{}, {"messages": []}, user(" "), {"messages": [("ai", "Hi.")]}, {"messages": [3]}])
def test_a_request_without_a_user_message_is_refused(given):
    with running([]) as run, pytest.raises(InputError, match="message"):
        run.graph.invoke(given)


def lookup(key: str):
    """Another of that name."""


@pytest.mark.parametrize(
    ("members", "said"),
    [
        (team(a={"delegates": ["bb"]}), r"specialists\[0\].*unknown delegate 'bb'"),
        (Team(orchestrator=Agent(name="x"), specialists=[Agent(name="x")]), r"specialists\[0\].*duplicate"),
        (Team(orchestrator=Agent(name="two words")), "orchestrator.*a name is"),
        (team(lookup), r"orchestrator.*tools\[1\].*two tools are named 'lookup'"),
    ],
)
def test_a_bad_team_fails_when_it_is_built(members, said):
    with pytest.raises(InputError, match=said):
        build_graph(members)
