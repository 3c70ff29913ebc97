"""A team as one node of a larger graph, and under a server."""

import asyncio
import sqlite3
import subprocess
import sys
import time
import uuid
from itertools import pairwise
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from plangate import Agent, BusyError, ProviderError, Team, build_graph, stream_events, tool
from plangate.testing import Fault, Reply, ScriptedServer, call, verdict

ASK = {"messages": [("user", "Tidy the ledger.")]}
THREAD = {"configurable": {"thread_id": "t"}}
APPROVE, REJECT = ({"decisions": [{"type": kind}]} for kind in ("approve", "reject"))
BOTH_WAYS = pytest.mark.parametrize("invoke", ["sync", "async"], indirect=True)


class App(MessagesState):
    filed: int


@tool(effect="destructive")
def drop(key: str) -> str:
    """Drop a key."""
    with Path("dropped").open("a") as file:
        file.write(key)
    return "dropped"


def app(settings, saver):
    lead, analyst = Agent(name="lead", delegates=["analyst"]), Agent(name="analyst", tools=[drop])
    outer = StateGraph(App).add_node("team", build_graph(Team(orchestrator=lead, specialists=[analyst]), settings))
    outer.add_node("file", lambda state: {"filed": state.get("filed", 0) + 1})
    return outer.add_edge(START, "team").add_edge("team", "file").compile(saver)


def sqlite_saver():
    return SqliteSaver(sqlite3.connect("app.sqlite", check_same_thread=False))


def plan(*items):
    step = {"id": "s", "specialist": "analyst", "task": "Do <{item}>.", "check": "Done.", "for_each": list(items)}
    return call("write_plan", steps=[step], start=True)


def item(request):
    return request.messages[1]["content"].partition("<")[2].partition(">")[0]


def dropper(request):
    return "Reported." if request.turn else call("drop", key=item(request))


@pytest.fixture
def invoke(request):
    if request.param == "sync":
        return lambda graph, input: graph.invoke(input, THREAD)
    return lambda graph, input: asyncio.run(graph.ainvoke(input, THREAD))


async def test_childrens_tokens_stream_through():
    with ScriptedServer(
        {"lead": [plan("a"), "Tidy."], "analyst": ["All in order. " * 9], "critic": verdict()}
    ) as server:
        parts = app(server.settings(), None).astream(ASK, stream_mode="messages", subgraphs=True)
        said = [(place, each.text) async for place, (each, about) in parts if about.get("plangate_agent") == "analyst"]
    assert len(said) > 1
    assert "".join(text for _, text in said) == "All in order. " * 9
    assert {tuple(part.split(":")[0] for part in place) for place, _ in said} == {("team", "analyst")}


async def test_langchains_own_event_stream_has_the_children():
    with ScriptedServer({"lead": [plan("a"), "Tidy."], "analyst": ["Fine."], "critic": verdict()}) as server:
        events = [each async for each in app(server.settings(), None).astream_events(ASK)]
    said = [(each["name"], each["data"]["chunk"].text) for each in events if each["event"] == "on_chat_model_stream"]
    assert said == [("analyst", "Fine."), ("lead", "Tidy.")]


def test_events_of_the_larger_graph():
    script = {"lead": [plan("a"), *["Wrong."] * 4], "analyst": ["Fine."], "critic": verdict(False, "No.", "error")}
    with ScriptedServer(script) as server:
        *events, answer = stream_events(app(server.settings(), None), ASK)
    assert {each.agent for each in events if each.type == "token"} == {"lead", "analyst"}
    assert (answer.status, answer.validation.feedback, answer.state["filed"]) == ("unapproved", "No.", 1)


@BOTH_WAYS
def test_several_turns_keep_one_growing_history(invoke):
    script = {"lead": [plan("a"), "One.", plan("b"), "Two.", "Three."], "analyst": "Fine.", "critic": verdict()}
    with ScriptedServer(script) as server:
        graph = app(server.settings(), InMemorySaver())
        states = [invoke(graph, ASK) for _ in range(3)]
    assert [(each["messages"][-1].text, each["filed"]) for each in states] == [("One.", 1), ("Two.", 2), ("Three.", 3)]
    sent = [each.messages for each in server.requests if each.agent == "lead"]
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(sent))
    assert {each.headers["X-Model-Affinity"] for each in server.requests} == {"t"}


@pytest.mark.parametrize("by_id", [False, True])
@pytest.mark.parametrize(
    ("invoke", "on_disk"), [("sync", False), ("async", False), ("sync", True)], indirect=["invoke"]
)
def test_a_bare_answer_serves_one_request_only(invoke, by_id, on_disk):
    saver = sqlite_saver() if on_disk else InMemorySaver()
    analyst = [call("drop", key="a"), call("drop", key="b"), "Reported."]
    with ScriptedServer({"lead": [plan("a"), "Tidy."], "analyst": analyst, "critic": verdict()}) as server:
        graph = app(server.settings(), saver)
        invoke(graph, ASK)
        [second] = invoke(graph, Command(resume=APPROVE))["__interrupt__"]
        assert second.value["action_requests"][0]["args"] == {"key": "b"}
        assert invoke(graph, None)["__interrupt__"] == [second]
        assert invoke(graph, Command(resume={second.id: REJECT} if by_id else REJECT))["messages"][-1].text == "Tidy."
    assert Path("dropped").read_text() == "a"


@BOTH_WAYS
def test_two_requests_are_answered_by_id(invoke):
    with ScriptedServer({"lead": [plan("a", "b"), "Tidy."], "analyst": dropper, "critic": verdict()}) as server:
        graph = app(server.settings(), InMemorySaver())
        asked = invoke(graph, ASK)["__interrupt__"]
        ids = {each.value["action_requests"][0]["args"]["key"]: each.id for each in asked}
        [team] = graph.get_state(THREAD, subgraphs=True).tasks
        children = [task.state for task in team.state.tasks if task.name == "analyst"]
        assert [each.interrupts[0].id for each in children] == [ids["a"], ids["b"]]
        with pytest.raises(RuntimeError, match="specify the interrupt id"):
            invoke(graph, Command(resume=APPROVE))
        assert [each.id for each in invoke(graph, Command(resume={ids["b"]: APPROVE}))["__interrupt__"]] == [ids["a"]]
        assert invoke(graph, Command(resume={ids["a"]: REJECT}))["filed"] == 1
    assert Path("dropped").read_text() == "b"


def test_a_killed_app_is_resumed_and_never_twice_at_once():
    killed = []

    def analyst(request):
        return Reply(f"Did {item(request)}.", when=lambda: item(request) == "a" or killed)

    with ScriptedServer({"lead": [plan("a", "b"), "Tidy."], "analyst": analyst, "critic": verdict()}) as server:
        code = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
from plangate import Settings
from test_embedding import *
settings = Settings(base_url={server.url!r}, model="scripted", max_fan_out=1)
app(settings, sqlite_saver()).invoke(ASK, THREAD, durability="sync")
"""
        with subprocess.Popen([sys.executable, "-c", code]) as process:
            try:
                while len(server.requests) < 3:
                    assert process.poll() is None
                    time.sleep(0.05)
                with pytest.raises(BusyError):
                    app(server.settings(), sqlite_saver()).invoke(None, THREAD)
            finally:
                process.kill()
        killed.append(True)
        state = app(server.settings(), sqlite_saver()).invoke(None, THREAD)
    assert (state["messages"][-1].text, state["filed"]) == ("Tidy.", 1)
    assert [item(each) for each in server.requests if each.agent == "analyst"] == ["a", "b", "b"]


async def test_a_run_that_a_server_repeats_goes_on_and_uses_its_input_once():
    def as_a_server(id):
        return {"run_id": id, "configurable": {"thread_id": "t", "run_id": id}}

    script = [Fault(400), call("drop", key="a"), Fault(400), call("drop", key="b")]
    with ScriptedServer(script) as server:
        team = Team(orchestrator=Agent(name="lead", tools=[drop]))
        graph = build_graph(team, server.settings(validation=False), InMemorySaver())
        for input in ASK, Command(resume=APPROVE):
            config = as_a_server(str(uuid.uuid4()))
            with pytest.raises(ProviderError):
                await graph.ainvoke(input, config)
            state = await graph.ainvoke(input, config)
        assert [each.type for each in state["messages"]] == ["human", "ai", "tool", "ai"]
        assert Path("dropped").read_text() == "a"


def test_open_children_are_listed_at_every_depth():
    lead = Agent(name="lead", delegates=["analyst"])
    team = Team(
        orchestrator=lead, specialists=[Agent(name="analyst", delegates=["clerk"]), Agent(name="clerk", tools=[drop])]
    )
    hand_over = call("call_sub_agent", route_id="clerk", task_id="x", instructions="<a>", preferred_tier=1)
    with ScriptedServer({"lead": [plan("a")], "analyst": [hand_over, "Waiting."], "clerk": dropper}) as server:
        graph = build_graph(team, server.settings(), sqlite_saver())
        [asked] = graph.invoke(ASK, THREAD)["__interrupt__"]
    _, analyst = graph.get_state(THREAD, subgraphs=True).tasks
    _, clerk = analyst.state.tasks
    assert (analyst.name, clerk.name, clerk.state.interrupts) == ("analyst", "clerk", (asked,))
    address = {"thread_id": "t", "checkpoint_ns": clerk.state.config["configurable"]["checkpoint_ns"]}
    assert graph.get_state({"configurable": address}).values["messages"] == clerk.state.values["messages"]
