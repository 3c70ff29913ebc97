import asyncio
import shutil
from contextlib import aclosing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from plangate import Agent, ProviderError, Team, build_graph, build_workflow, load_plan, stream_events, tool
from plangate.testing import Fault, Reply, ScriptedModel, ScriptedServer, call, verdict

ASK = {"messages": [("user", "What does the ledger say?")]}
THREAD = {"configurable": {"thread_id": "t"}}
APPROVE = {"decisions": [{"type": "approve"}]}


@tool(effect="read")
def lookup(key: str) -> str:
    """Look a key up."""
    get_stream_writer()("looking")
    return ScriptedModel(["a tool's own model"]).invoke(key).text


@tool(effect="destructive")
def drop(key: str) -> str:
    """Drop a key."""
    return "dropped"


def graph_of(server, analyst=None, **options):
    analyst = analyst or Agent(name="analyst", tools=[lookup, drop])
    team = Team(orchestrator=Agent(name="lead", delegates=["analyst"]), specialists=[analyst])
    return build_graph(team, server.settings(retry_delay=0, **options), InMemorySaver())


def plan(*items):
    step = {"id": "s", "specialist": "analyst", "task": "Do {item}.", "check": "Done.", "for_each": list(items)}
    return call("write_plan", steps=[step], start=True)


def of(events, type):
    return [each for each in events if each.type == type]


def on_screen(events):
    """What an app shows that appends tokens and obeys discards."""
    shown = {}
    for event in events:
        if event.type == "token":
            shown[event.agent, event.message_id] = shown.get((event.agent, event.message_id), "") + event.text
        elif event.type == "discard":
            del shown[event.agent, event.message_id]
    return sorted((agent, text) for (agent, _), text in shown.items())


@pytest.fixture(params=["sync", "async"])
def collect(request):
    async def gather(stream):
        return [event async for event in stream]

    def run(*args, **options):
        stream = stream_events(*args, **options)
        events = list(stream) if request.param == "sync" else asyncio.run(gather(stream))
        assert of(events, "answer") + of(events, "waiting") == [events[-1]]
        return events

    return run


def test_a_turn_with_children_and_a_repair(collect):
    script = {
        "lead": [plan("a", "b"), "A wrong draft.", "The right answer."],
        "analyst": lambda r: "Found it all." if r.turn else Reply("Let me look.", [call("lookup", key="k")]),
        "critic": [verdict(False, "It is wrong.", "error"), Reply("The critic muses.", [verdict()])],
    }
    with ScriptedServer(script) as server:
        events = collect(graph_of(server), ASK, THREAD)
    assert on_screen(events) == [
        *[("analyst", "Found it all.")] * 2,
        *[("analyst", "Let me look.")] * 2,
        ("lead", "The right answer."),
    ]
    assert [each.reason for each in of(events, "discard")] == ["rejected"]
    progress = of(events, "progress")
    children = {each.data["execution_id"] for each in progress if each.kind == "agent"}
    assert {each.run_id for each in of(events, "token") if each.agent == "analyst"} == children
    tools = [(each.agent, each.data["name"]) for each in progress if each.kind == "tool"]
    assert tools == [("lead", "write_plan"), ("analyst", "lookup"), ("analyst", "lookup")]
    assert [each.data for each in progress if each.kind == "custom"] == [{"value": "looking"}] * 2
    answer = events[-1]
    assert (answer.text, answer.status, answer.validation.approved) == ("The right answer.", "completed", True)
    assert answer.state["usage"]["model_calls"] == len(server.requests)
    assert not [each for each in events if each.type != "token" and "wrong draft" in each.model_dump_json()]


@pytest.mark.parametrize("fault", ["drop", "unfinished", "error"])
@pytest.mark.parametrize("then", [[], [plan("a")]], ids=["text", "calls"])
def test_the_tokens_of_a_retried_call_are_taken_back(fault, then, collect):
    with ScriptedServer({"lead": [Fault(fault), *then, "Whole."], "analyst": "Done.", "critic": verdict()}) as server:
        events = collect(graph_of(server), ASK, THREAD)
    assert [each.reason for each in of(events, "discard")] == ["retried"]
    assert [text for agent, text in on_screen(events) if agent == "lead"] == ["Whole."]


@settings(derandomize=True, max_examples=12, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.lists(st.sampled_from(["drop", "error", "reset", 503]), max_size=3), min_size=1, max_size=4))
def test_after_any_faults_and_repairs_only_the_answer_is_on_screen(faults_by_draft):
    lead = [step for n, faults in enumerate(faults_by_draft) for step in [*map(Fault, faults), f"Draft {n}."]]
    critic = [verdict(False, "No.", "error")] * (len(faults_by_draft) - 1) + [verdict()]
    with ScriptedServer({"lead": lead, "critic": critic}) as server:
        events = list(stream_events(graph_of(server), ASK, THREAD))
    assert on_screen(events) == [("lead", events[-1].text)] == [("lead", lead[-1])]


@pytest.mark.parametrize(
    ("lead", "critic", "options", "status"),
    [
        ("Wrong.", verdict(False, "No.", "error"), {}, "unapproved"),
        ("Unjudged.", Fault(500), {"max_retries": 0}, "unapproved"),
        (plan("a"), verdict(), {"max_turn_calls": 1}, "failed"),
        ("Unchecked.", verdict(), {"validation": False}, "completed"),
    ],
)
def test_the_answer_says_how_it_ended(lead, critic, options, status):
    with ScriptedServer({"lead": lead, "critic": critic, "analyst": "Done."}) as server:
        *_, answer = stream_events(graph_of(server, **options), ASK, THREAD)
    assert (answer.status, answer.text) == (status, answer.state["messages"][-1].text)
    assert answer.validation is None if status == "completed" else answer.validation.feedback


def test_a_draft_at_a_breakpoint_is_no_answer(collect):
    with ScriptedServer({"lead": ["A draft."]}) as server:
        events = collect(graph_of(server), ASK, THREAD, interrupt_before=["validator"])
    assert (events[-1].type, events[-1].approvals) == ("waiting", [])


def test_a_failure_is_raised(collect):
    with ScriptedServer({"lead": [Fault(400, "no such thing")]}) as server, pytest.raises(ProviderError):
        collect(graph_of(server), ASK, THREAD)


def test_an_approval_is_announced_while_a_sibling_works():
    events = []

    def analyst(request):
        if "Do slow." in request.last:
            return Reply("Slow is done.", when=lambda: of(events, "approval"))
        return "Dropped." if request.turn else call("drop", key="k")

    with ScriptedServer({"lead": [plan("slow", "risky"), "Gone."], "analyst": analyst, "critic": verdict()}) as server:
        graph = graph_of(server)
        for event in stream_events(graph, ASK, THREAD):
            events.append(event)
        [approval] = of(events, "approval")
        assert events[-1].approvals == [approval]
        assert (approval.agent, approval.request["action_requests"][0]["name"]) == ("analyst", "drop")
        *rest, answer = stream_events(graph, Command(resume={approval.id: APPROVE}), THREAD)
    assert (answer.text, of(rest, "approval")) == ("Gone.", [])


def test_a_specialist_that_is_a_graph_streams_under_its_name(collect):
    model = ScriptedModel(["From my own graph."])
    own = StateGraph(MessagesState).add_node("think", lambda state: {"messages": model.invoke(state["messages"])})
    analyst = Agent(name="analyst", graph=own.add_edge(START, "think").compile())
    with ScriptedServer({"lead": [plan("a"), "So it is."], "critic": verdict()}) as server:
        events = collect(graph_of(server, analyst), ASK, THREAD)
    assert on_screen(events) == [("analyst", "From my own graph."), ("lead", "So it is.")]


async def test_closing_the_stream_stops_the_children_and_frees_the_thread():
    script = {"lead": [plan("a"), "Next."], "analyst": Fault("stall", partial="I will never end."), "critic": verdict()}
    with ScriptedServer(script) as server:
        graph = graph_of(server)
        async with aclosing(aiter(stream_events(graph, ASK, THREAD))) as events:
            async for event in events:
                if event.type == "token":
                    break
        assert [event async for event in stream_events(graph, ASK, THREAD)][-1].text == "Next."


def test_a_workflow(collect):
    shutil.copytree(Path(__file__).parents[1] / "examples/studio/planning", "flow/planning")
    step = {"id": "s", "specialist": "outline", "task": "Bees.", "check": "Three."}
    write = [call("write_plan", steps=[step], start=True), call("write_file", path="note.md", content="Bees.")]
    with ScriptedServer({"write": [*write, "Written."], "outline": ["One, two, three."]}) as server:
        graph = build_workflow(load_plan("flow"), server.settings(), InMemorySaver())
        [question] = collect(graph, {}, THREAD)[-1].approvals
        assert (question.agent, question.request["question"]) == ("topic", "What should the note be about?")
        events = collect(graph, Command(resume="bees"), THREAD)
        assert on_screen(events) == [("outline", "One, two, three."), ("write", "Written.")]
        assert [each.agent for each in of(events, "approval")] == ["accept"]
        answer = collect(graph, Command(resume="yes"), THREAD)[-1]
    assert (answer.status, answer.text) == ("completed", "yes")
    assert Path(answer.state["run_folder"], "execution/write/note.md").read_text() == "Bees."


@pytest.mark.parametrize(
    ("void", "verdicts"),
    [
        ([Reply("It says ", finish_reason="length"), Reply("ni", finish_reason="length"), "ne."], [False, True]),
        (['<tool_call>{"name": "lookup"}</tool_call>'], [True]),
    ],
)
def test_no_part_of_a_void_reply_stays_on_screen(void, verdicts):
    script = {"lead": [*void, "It says ten."], "critic": [verdict(each, "Why.", "error") for each in verdicts]}
    with ScriptedServer(script) as server:
        events = list(stream_events(graph_of(server), ASK, THREAD, version="v2"))
    assert on_screen(events) == [("lead", "It says ten.")]


def test_a_tool_may_write_a_dict_that_looks_like_an_event():
    written = {"type": "status", "agent": None, "run_id": 5}

    @tool(effect="read")
    def work() -> str:
        """Work."""
        get_stream_writer()(written)
        return "worked"

    with ScriptedServer({"lead": [call("work"), "Done."], "critic": verdict()}) as server:
        graph = build_graph(Team(orchestrator=Agent(name="lead", tools=[work])), server.settings())
        progress = of(stream_events(graph, ASK), "progress")
    assert [each.data["value"] for each in progress if each.kind == "custom"] == [written]
