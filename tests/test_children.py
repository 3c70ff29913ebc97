import asyncio
import gc
import json
from contextlib import aclosing

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import interrupt
from teams import (
    BATCH,
    NEVER,
    PLANNED,
    THREAD,
    batches,
    execution_id,
    hand,
    mark,
    plan,
    reports,
    results,
    running,
    statuses,
    step,
    task,
    team,
    until,
    user,
)

from plangate import Agent, InputError, ProviderError, Team, tool
from plangate.testing import Fault, Reply, call, verdict

ONE_STEP = {"lead": [plan(step("1")), "Done."] * 2, "a": "A."}


def test_the_parent_goes_on_while_a_child_runs_and_the_batch_comes_before_its_answer(saver):
    lead = [[PLANNED, hand(), hand("b"), call("lookup", key="k")], call("lookup", key="l"), "Early.", "Done."]
    late = Reply("A.", when=lambda: len(run.of("lead")) == 3 and run.of("b")[0].ended)
    with running({"lead": lead, "a": [late], "b": ["B."]}, saver=saver) as run:
        state = run.ask()
    (batch,) = batches(state)
    assert [each["result"] for each in batch] == ["A.", "B."]  # by start, although b ended first
    assert [each["execution_id"] for each in batch] == [
        json.loads(each)["execution_id"] for each in results(state)[1:3]
    ]
    assert len({each["execution_id"] for each in batch}) == 2  # under one task_id
    assert [mark(each) for each in state["messages"][-3:]] == ["interim", "batch", None]
    assert [each["role"] for each in run.of("a")[0].messages] == ["system", "user"]
    assert state["usage"]["total_tokens"] == sum(
        each.prompt_tokens + each.completion_tokens for each in run.server.requests
    )


def test_children_that_start_in_one_message_and_end_together_share_only_their_reports(saver):
    def a(request):
        if not request.turn:
            return call("lookup", key=f"PRIVATE {task(request)}")
        return Reply(f"did {task(request)}", when=lambda: len(run.of("a")) == 4)

    lead = [[PLANNED, hand("a", "x"), call("lookup", key="PARENT"), hand("a", "y")], "Waiting.", "Done."]
    with running({"lead": lead, "a": a}, saver=saver) as run:
        state = run.ask()
    assert len(results(state)) == 4 and "value of PARENT" in results(state)
    assert [each["result"] for each in batches(state)[0]] == ["did do x", "did do y"]
    assert "PRIVATE" not in str(state)
    for request in run.of("a"):
        assert b"PARENT" not in request.raw and (b"do x" in request.raw) != (b"do y" in request.raw)


def test_five_hundred_children_queue_behind_the_fan_out():
    wide = plan(step("1", task="{item}", for_each=[str(n) for n in range(500)]))
    running_now, most = set(), 0
    with running({"lead": [wide, "Done."], "a": task}, max_fan_out=5) as run:
        for event in run.graph.stream(user(), stream_mode="custom"):
            if event["type"] == "agent":
                (running_now.add if event["status"] == "running" else running_now.discard)(event["execution_id"])
                most = max(most, len(running_now))
    assert most == 5
    assert [each["result"] for each in reports(run.of("lead")[1].last)] == [str(n) for n in range(500)]


def test_two_specialists_call_each_other_down_to_the_depth_limit(saver):
    def passing_to(other):
        return lambda request: (
            [hand(other), "Waiting.", "Up."][request.turn] if "call_sub_agent" in request.tools else "End."
        )

    script = {"lead": [plan(step("1")), "Done."], "a": passing_to("b"), "b": passing_to("a")}
    with running(script, team(a={"delegates": ["b"]}, b={"delegates": ["a"]}), saver, max_fan_out=1) as run:
        state = run.ask()
    assert (len(run.of("a")), len(run.of("b")), state["usage"]["model_calls"]) == (4, 3, 9)


def test_an_agent_reaches_only_its_own_delegates():
    script = {"lead": [plan(step("1")), "Done."], "a": [hand("a"), "A."]}
    with running(script, team(a={"delegates": ["b"]})) as run:
        run.ask()
    assert "Yours are: b." in run.of("a")[1].last


def test_the_generic_helper_has_its_callers_tools():
    helper = call("call_generic_agent", task_id="1", instructions="go", preferred_tier=3)
    script = {"lead": [[plan(step("1", "generic"), start=False), helper], "Waiting.", "Done."], "generic": ["G."]}
    with running(script, team(lead={"delegates": ["generic"]})) as run:
        assert statuses(run.ask()) == {"1": "completed"}
    assert "call_sub_agent" not in run.of("lead")[0].tools
    assert "lookup" in run.of("generic")[0].tools


def test_one_failure_cancels_no_sibling():
    def a(request):
        return Fault(400, "No good.") if task(request) == "do 2" else Reply("A.", delay=0.05)

    with running({"lead": [plan(step("1"), step("2"), step("3")), "Done."], "a": a}) as run:
        state = run.ask()
    assert statuses(state) == {"1": "completed", "2": "failed", "3": "completed"}
    assert "No good." in batches(state)[0][1]["error"]


def test_a_child_is_queried_read_and_stopped_with_what_it_had(saver):
    def on_child(name):
        return lambda request: Reply(calls=[call(name, execution_id=execution_id(request))], when=lambda: run.of("b"))

    watching = [on_child(name) for name in ("query_sub_agent", "get_sub_agent_conversation", "stop_sub_agent")]
    lead = [[PLANNED, hand()], *watching, call("query_sub_agent", execution_id="nope"), "Waiting.", "Done."]
    script = {"lead": lead, "a": [call("lookup", key="k"), hand("b"), "Waiting."], "b": [NEVER]}
    with running(script, team(a={"delegates": ["b"]}), saver) as run:
        state = run.ask()
    _, started, queried, read, _, unknown = results(state)
    assert json.loads(queried)["status"] == "running" and "Don't poll" in queried
    assert "value of k" in read
    assert json.loads(started)["execution_id"] in unknown
    ((report,),) = batches(state)
    assert report["status"] == "stopped" and "value of k" in report["result"]


def test_a_long_report_is_paged_in_a_later_turn(saver):
    def page(offset):
        def ask(request):
            (report,) = reports(next(each["content"] for each in request.messages if BATCH in each["content"]))
            return call(
                "get_sub_agent_conversation", execution_id=report["execution_id"], from_last_x=1, offset_last_x=offset
            )

        return ask

    with running(
        {"lead": [plan(step("1")), "Done.", page(0), page(2), "Read."], "a": ["x" * 7000 + "END"]}, saver=saver
    ) as run:
        run.ask()
        run.restart()
        last, first = map(json.loads, results(run.ask())[-2:])
    assert (last["total_entries"], last["conversation"][0]["content"][-4:]) == (3, "xEND")
    assert first["conversation"][0]["content"].startswith("do 1")


def test_rounds_of_children_are_bounded():
    def lead(request):
        return plan(step(str(request.turn)))

    with running({"lead": lead, "a": "A."}) as run:
        state = run.ask()
    assert len(batches(state)) == 64
    assert "64 rounds" in state["messages"][-1].text


def test_a_child_that_meets_a_bad_key_ends_the_run():
    script = {
        "lead": [plan(step("1"), step("2", "b"))],
        "a": [Reply(calls=[call("lookup", key="k")], when=lambda: run.of("b")), Fault(401)],
        "b": [NEVER],
    }
    with running(script) as run, pytest.raises(ProviderError, match="PLANGATE_API_KEY"):
        run.ask()


@pytest.mark.parametrize("how", ["cancelled", "closed", "dropped", "raised"])
async def test_no_task_outlives_a_run(how):
    entered, left = [], []

    async def hang():
        """Never return."""
        entered.append(1)
        try:
            await asyncio.Event().wait()
        finally:
            left.append(1)

    last = Reply(calls=[call("lookup", key="k")], when=lambda: entered)
    lead = [[PLANNED, hand()], last, Fault(400) if how == "raised" else NEVER]
    script = {"lead": lambda request: lead[request.turn], "b": [call("hang")]}
    script["a"] = lambda request: [hand("b"), NEVER][request.turn]
    with running(script, team(hang, a={"delegates": ["b"]}), InMemorySaver()) as run:
        before = asyncio.all_tasks()
        if how == "cancelled":
            await run.cancelled(lambda: entered)
        elif how == "raised":
            with pytest.raises(ProviderError):
                await run.graph.ainvoke(user(), THREAD)
        else:
            stream = run.graph.astream(user(), THREAD)
            while not entered:
                await anext(stream)
            if how == "closed":
                await stream.aclose()
            else:
                del stream
                gc.collect()
                await until(lambda: asyncio.all_tasks() <= before)
        assert left == [1]
        await asyncio.sleep(0.05)  # for the finalizers of generators
        assert asyncio.all_tasks() <= before


def test_leaving_a_sync_stream_stops_the_children():
    with running({"lead": [plan(step("1")), "Again."], "a": lambda _: NEVER}, saver=InMemorySaver()) as run:
        for event in run.graph.stream(user(), THREAD, stream_mode="custom"):
            if event.get("status") == "running":
                break
        assert statuses(run.ask()) == {"1": "stopped"}


async def test_a_turn_that_died_among_its_children_is_resumed_or_followed(saver):
    b = [call("lookup", key="k"), NEVER, NEVER]
    with running({"lead": [plan(step("1"), step("2", "b")), "Moved on."], "a": ["A."], "b": b}, saver=saver) as run:
        ended = []
        async with aclosing(run.graph.astream(user(), THREAD, stream_mode="custom")) as events:
            async for event in events:
                if event.get("status") == "completed":
                    ended.append(event["task_id"])
                    await until(lambda: len(run.of("b")) == 2)
                    break
        run.restart()
        resumed = asyncio.create_task(run.graph.ainvoke(None, THREAD))
        await until(lambda: len(run.of("b")) == 3)
        resumed.cancel()
        await asyncio.wait([resumed])
        state = await run.graph.ainvoke(user("Never mind."), THREAD)
    assert run.of("b")[2].raw == run.of("b")[1].raw
    assert (ended, statuses(state)) == (["1"], {"1": "completed", "2": "stopped"})
    assert run.of("lead")[1].last == "Never mind."


async def test_an_async_checkpointer_serves_sync_calls_inside_its_loop_and_beside_it():
    async with AsyncSqliteSaver.from_conn_string("checkpoints.db") as saver:
        with running(ONE_STEP, saver=saver) as run:
            run.ask()
            state = await asyncio.to_thread(run.ask)
            assert (await run.graph.aget_state(THREAD)).values["messages"] == state["messages"]
    assert len(batches(state)) == 2


def test_a_blocking_call_from_an_async_tool_is_refused_rather_than_left_to_hang():
    async def nested():
        """Ask the team."""
        return run.graph.invoke(user())

    with running([call("nested"), "No."], team(nested)) as run:
        assert "ainvoke" in results(run.ask())[0]


def test_the_team_is_a_node_of_another_graph(saver):
    with running(ONE_STEP) as run:
        outer = StateGraph(MessagesState).add_node("team", run.graph).add_edge(START, "team").compile(saver)
        outer.invoke(user("One."), THREAD)
        state = outer.invoke(user("Two."), THREAD)
    assert [each.text for each in state["messages"] if each.type != "tool" and each.text and not mark(each)] == [
        "One.",
        "Done.",
        "Two.",
        "Done.",
    ]


def own_team(*nodes):
    graph = StateGraph(MessagesState).add_sequence(nodes).add_edge(START, nodes[0].__name__).compile()
    return Team(orchestrator=Agent(name="lead", delegates=["a"]), specialists=[Agent(name="a", graph=graph)])


def test_a_users_graph_is_a_specialist_that_can_ask(saver):
    seen = []

    def first(state):
        seen.append(state["messages"][0].text.splitlines()[0])

    def second(state):
        return {"messages": [("ai", f"It is {interrupt('Colour?')}.")]}

    def lead(request):
        return [plan(step("1")), call("lookup"), "Done."][request.turn]

    @tool(effect="destructive")
    def lookup():
        """Make the turn pause once more, so that the critic finds the child in the checkpoints alone."""

    members = own_team(first, second)
    members.orchestrator.tools = [lookup]
    with running({"lead": lead, "critic": [verdict()]}, members, saver, validation=True) as run:
        assert run.ask()["__interrupt__"][0].value == "Colour?"
        run.answer("red")
        state = run.answer({"decisions": [{"type": "approve"}]})
    assert (seen, batches(state)[0][0]["result"], state["validation"].approved) == (["do 1"], "It is red.", True)


def test_a_users_graph_that_raises_is_a_failed_child():
    def broken(state):
        raise InputError("No good.") if "1" in state["messages"][0].text else KeyError("k")

    with running([plan(step("2")), "Done."], own_team(broken)) as run:
        assert batches(run.ask())[0][0]["error"] == "KeyError: 'k'"


def test_the_drawing_names_the_nodes_and_the_specialists():
    with running([]) as run, running([], team(lead={"delegates": []})) as alone:
        nodes, few = set(run.graph.get_graph().nodes), set(alone.graph.get_graph().nodes)
    assert nodes - few == {"plan_gate", "spawn", "join", "a", "b"}
    assert {"orchestrator", "validator", "reviser"} < few
