import pytest
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from teams import (
    APPROVE,
    PLANNED,
    REJECT,
    THREAD,
    execution_id,
    hand,
    plan,
    results,
    running,
    statuses,
    step,
    task,
    team,
    user,
)

from plangate import InputError, tool
from plangate.testing import Reply, call

done = []
DROP = call("drop", table="x")


@pytest.fixture(autouse=True)
def nothing_done():
    done.clear()


@tool(effect="destructive")
def drop(table: str):
    """Drop a table."""
    done.append(table)
    return f"dropped {table}"


def save(name: str):
    """Save."""
    done.append(name)


def edit(**args):
    return {"decisions": [{"type": "edit", "edited_action": {"name": "drop", "args": args}}]}


def waiting(state):
    return {each.value["action_requests"][0]["args"]["table"]: each.id for each in state["__interrupt__"]}


@pytest.mark.parametrize(
    ("answer", "dropped", "told"),
    [(APPROVE, ["x"], "dropped x"), (edit(table="y"), ["y"], "changed"), (REJECT, [], "rejected")],
)
def test_a_person_approves_edits_or_rejects(saver, answer, dropped, told):
    with running([DROP, "Done."], team(drop), saver) as run:
        (request,) = run.ask()["__interrupt__"]
        assert request.value["review_configs"] == [
            {"action_name": "drop", "allowed_decisions": ["approve", "edit", "reject"]}
        ]
        assert done == []
        run.restart()
        assert told in results(run.answer(answer))[0]
    assert done == dropped


def test_an_unusable_answer_is_no_approval(saver):
    with running([DROP, "Done."], team(drop), saver) as run:
        run.ask()
        for answer in "yes", edit(tabel="y"):
            assert "not used" in str(run.answer(answer)["__interrupt__"])
        run.answer(APPROVE)
    assert done == ["x"]


def test_without_a_checkpointer_nothing_is_destroyed():
    with running({"lead": [plan(step("1"))], "a": [DROP]}, team(drop)) as run:
        assert (list(waiting(run.ask())), done) == (["x"], [])


def test_nobody_is_asked_about_wrong_arguments_or_twice_about_a_rejected_call(saver):
    with running(lambda request: DROP if request.turn else call("drop"), team(drop), saver) as run:
        assert list(waiting(run.ask())) == ["x"]
        state = run.answer(REJECT)
    assert "__interrupt__" not in state
    assert "repeating" in state["messages"][-1].text


@pytest.mark.parametrize("pause", [[], [call("drop", table="y")]], ids=["at once", "after a restart"])
def test_a_rejection_holds_for_the_whole_tree_until_the_turn_ends(saver, pause):
    lead = [plan(step("1")), *pause, plan(step("2")), DROP, "Done.", DROP]
    with running({"lead": lead, "a": lambda request: "No." if request.turn else DROP}, team(drop), saver) as run:
        run.ask()
        state = run.answer(REJECT)
        if pause:
            run.restart()
            state = run.answer(APPROVE)
        assert "__interrupt__" not in state
        assert ["rejected" in each.last for each in run.of("a")] == [False, True, False, True]
        assert list(waiting(run.ask("Again."))) == ["x"]
    assert done == ["y"] * len(pause)


def test_a_rejection_reaches_a_grandchild_after_a_restart(saver):
    @tool(effect="read")
    def pause():
        """Wait for a person."""
        return interrupt("Go on?")

    script = {
        "lead": [plan(step("1")), call("pause"), plan(step("2", "b")), "Done."],
        "a": lambda request: "No." if request.turn else DROP,
        "b": [hand("a"), "Waiting.", "No."],
    }
    with running(script, team(drop, pause, b={"delegates": ["a"]}), saver) as run:
        run.ask()
        run.answer(REJECT)
        run.restart()
        assert "__interrupt__" not in run.answer("yes")
    assert "rejected" in run.of("a")[3].last


def test_two_like_requests_that_wait_each_get_their_own_answer(saver):
    script = {"lead": [plan(step("1"), step("2")), "Done."], "a": lambda request: "A." if request.turn else DROP}
    with running(script, team(drop), saver) as run:
        first, second = run.ask()["__interrupt__"]
        assert [each.id for each in run.answer({first.id: REJECT})["__interrupt__"]] == [second.id]
        run.answer({second.id: APPROVE})
    assert done == ["x"]


def test_an_approval_at_depth_three(saver):
    def a(request):
        if "call_sub_agent" in request.tools:
            return [hand("a"), "Waiting.", "Up."][request.turn]
        return [call("save", name="before"), DROP, "Bottom."][request.turn]

    with running({"lead": [plan(step("1")), "Done."], "a": a}, team(drop, save, a={"delegates": ["a"]}), saver) as run:
        assert list(waiting(run.ask())) == ["x"]
        run.restart()
        state = run.answer(APPROVE)
    assert (done, len(run.of("a")), state["usage"]["model_calls"]) == (["before", "x"], 9, 11)


def test_each_answer_reaches_its_own_child_and_finished_ones_do_not_run_again(saver):
    def a(request):
        return "A." if request.turn else call("drop", table=task(request)[-1])

    steps = plan(step("1"), step("2"), step("3", "b"), step("4", "b", depends_on=["1"]))
    with running({"lead": [steps, "Done."], "a": a, "b": ["Three.", "Four."]}, team(drop), saver) as run:
        ids = waiting(run.ask())
        with pytest.raises(InputError, match="2 requests wait"):
            run.answer(APPROVE)
        run.restart()
        assert waiting(run.answer({ids["2"]: REJECT})) == {"1": ids["1"]}
        state = run.answer({ids["1"]: APPROVE})
    assert (done, set(statuses(state).values()), len(run.of("a"))) == (["1"], {"completed"}, 4)


@pytest.mark.parametrize("agent", ["lead", "a"])
def test_two_approvals_and_a_write_in_one_message(saver, agent):
    calls = [DROP, call("save", name="s"), call("drop", table="y")]
    with running({"lead": [plan(step("1")), "Done."]} | {agent: [calls, "Done."]}, team(drop, save), saver) as run:
        ids = waiting(run.ask())
        assert list(waiting(run.answer({ids["y"]: APPROVE}))) == ["x"]
        assert run.answer(APPROVE)["messages"][-1].text == "Done."
    assert done == ["s", "y", "x"]


def test_a_parent_and_its_child_both_wait(saver):
    script = {"lead": [[PLANNED, hand(), DROP], "Waiting.", "Done."], "a": [call("drop", table="y"), "A."]}
    with running(script, team(drop), saver) as run:
        assert list(waiting(run.ask())) == ["x"]
        assert list(waiting(run.answer(APPROVE))) == ["y"]
        assert done == ["x"]
        assert statuses(run.answer(REJECT)) == {"x": "completed"}
    assert done == ["x"]


def test_a_request_is_announced_while_siblings_still_work(saver):
    announced = []
    script = {"lead": [plan(step("1"), step("2", "b"))], "a": [DROP], "b": [Reply("B.", when=lambda: announced)]}
    with running(script, team(drop), saver) as run:
        for event in run.graph.stream(user(), THREAD, stream_mode="custom"):
            announced += [event["id"]] if event["type"] == "approval" else []
        assert announced == [each.id for each in run.graph.get_state(THREAD).interrupts]


def test_stopping_a_child_that_waits_skips_its_dependants(saver):
    seen = []
    steps = plan(step("1"), step("2", "b", depends_on=["1"]), start=False)

    def stop(request):
        return Reply(calls=[call("stop_sub_agent", execution_id=execution_id(request))], when=lambda: "waiting" in seen)

    script = {"lead": [[steps, hand("a", "1"), hand("b", "2")], stop, "Waiting.", "Done."], "a": [DROP]}
    with running(script, team(drop), saver) as run:
        for event in run.graph.stream(user(), THREAD, stream_mode="custom"):
            seen.append(event.get("status"))
        assert statuses(run.graph.get_state(THREAD).values) == {"1": "stopped", "2": "skipped"}


@pytest.mark.parametrize("effect", ["read", "write"])
def test_a_tool_asks_its_own_questions(saver, effect):
    @tool(effect=effect)
    def ask():
        """Ask twice."""
        return interrupt("First?") + interrupt("Second?")

    with running({"lead": [plan(step("1")), "Done."], "a": [call("ask"), "A."]}, team(ask), saver) as run:
        assert run.ask()["__interrupt__"][0].value == "First?"
        assert run.answer("one")["__interrupt__"][0].value == "Second?"
        run.answer("two")
    assert run.of("a")[1].last == "onetwo"


@pytest.mark.parametrize(("agent", "told"), [("lead", "Not run"), ("a", "stopped")])
def test_a_new_message_instead_of_an_answer(saver, agent, told):
    script = {"lead": [DROP, "Fine."]} if agent == "lead" else {"lead": [plan(step("1")), "Fine."], "a": [DROP]}
    with running(script, team(drop), saver) as run:
        run.ask()
        assert run.ask("Never mind.")["messages"][-1].text == "Fine."
        with pytest.raises(InputError, match="No request waits"):
            run.answer(APPROVE)
    assert told in run.of("lead")[1].messages[-2]["content"]
    assert done == []


def test_an_approval_passes_through_an_outer_graph(saver):
    with running({"lead": [plan(step("1")), "Done."], "a": [DROP, "A."]}, team(drop)) as run:
        outer = StateGraph(MessagesState).add_node("team", run.graph).add_edge(START, "team").compile(saver)
        assert list(waiting(outer.invoke(user(), THREAD))) == ["x"]
        assert outer.invoke(Command(resume=APPROVE), THREAD)["messages"][-1].text == "Done."
    assert done == ["x"]
