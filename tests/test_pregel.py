"""One test for each private name of LangGraph, on plain graphs, so that an upgrade says which one has moved."""

import asyncio
import operator
from typing import Annotated

from langchain_core.messages import AIMessage, RemoveMessage
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Command, Send, interrupt
from teams import THREAD
from typing_extensions import TypedDict

from plangate.runtime import pregel


class State(TypedDict):
    seen: Annotated[list, operator.add]


def graph(node, saver=None):
    return StateGraph(State).add_node("node", node).add_edge(START, "node").compile(saver)


def seen(node, config=THREAD):
    return graph(node, InMemorySaver()).invoke({"seen": []}, config)["seen"]


asking = graph(lambda state: {"seen": [interrupt("?")]})


def test_checkpointer():
    given = InMemorySaver()
    seen(lambda state: None, pregel.configured(THREAD, {pregel.CHECKPOINTER: given}))
    assert given.get_tuple(THREAD)


def test_task_id_and_namespace():
    inner = graph(lambda state, config: {"seen": [pregel.namespace(config).partition(":")[0]]})

    def node(state, config):
        return {"seen": [pregel.is_nested(config), pregel.namespace(config), *inner.invoke(state)["seen"]]}

    assert (pregel.is_nested(THREAD), seen(node)) == (False, [True, "", "node"])


def test_read():
    builder = StateGraph(State).add_node("node", lambda sent, config: pregel.read_state(config, ["seen"]))
    builder.add_conditional_edges(START, lambda state: [Send("node", "id")])
    assert builder.compile().invoke({"seen": [1]}) == {"seen": [1, 1]}


def test_resuming():
    inner = graph(lambda state: {"seen": ["ran"]})

    def node(state, config):
        calls = (pregel.detached(config, "child:1", resume=resume) for resume in (True, True, False))
        return {"seen": [len(inner.invoke({"seen": []}, each)["seen"]) for each in calls]}

    assert seen(node) == [1, 1, 2]


def test_scratchpad():
    inner = graph(lambda state, config: {"seen": [pregel.namespace(config)]})

    def node(state, config):
        assert pregel.SCRATCHPAD in config["configurable"]
        return {
            "seen": [inner.invoke(state, pregel.detached(config, ns, resume=True))["seen"][0] for ns in ("c:1", "c:2")]
        }

    assert seen(node) == ["c:1", "c:2"]


def test_replay_state():
    def node(state, config):
        configs = config, pregel.detached(config, "c:1", resume=True)
        return {"seen": [bool(each["configurable"].get(pregel.REPLAY_STATE)) for each in configs]}

    outer = graph(node, InMemorySaver())
    outer.invoke({"seen": []}, THREAD)
    before = next(each for each in outer.get_state_history(THREAD) if each.next == ("node",))
    assert outer.invoke(None, before.config)["seen"] == [True, False]


def test_resume_map_and_interrupt_ids():
    outer = asking.builder.compile(InMemorySaver())
    answers = {outer.invoke({"seen": []}, THREAD)["__interrupt__"][0].id: "yes"}
    assert pregel.names_interrupts(answers) and not pregel.names_interrupts({"decisions": []})
    assert outer.invoke(None, pregel.configured(THREAD, {pregel.RESUME_MAP: answers}))["seen"] == ["yes"]


async def test_a_bare_answer_is_taken_and_erased():
    taken, saver = [], InMemorySaver()

    async def node(state, config):
        taken.append(pregel.take_bare_answer(config))
        if taken[-1]:
            await asyncio.sleep(0.01)  # the answer is stored in the background
            await pregel.erase_bare_answer(saver, config)
        interrupt("?")

    outer = graph(node, saver)
    for given in {"seen": []}, Command(resume="yes"), None:
        await outer.ainvoke(given, THREAD)
    assert taken == [None, "yes", None]


def test_our_key_stays_out_of_metadata_and_debug_streams():
    config = pregel.configured(THREAD, {pregel.SCOPE: "HIDDEN"})
    outer = graph(lambda state, config: {"seen": [len(config["configurable"][pregel.SCOPE])]}, InMemorySaver())
    shown = str([*outer.stream({"seen": []}, config, stream_mode="debug"), *outer.get_state_history(THREAD)])
    assert "[6]" in shown and "HIDDEN" not in shown


def test_append_messages():
    a, b, new = AIMessage("a", id="1"), AIMessage("b", id="2"), AIMessage("new", id="1")
    assert pregel.append_messages([a], [[b], [new]]) == [new, b]
    assert pregel.append_messages([a, b], [[RemoveMessage("1"), a]]) == [b, a]


async def test_plain_nodes_and_edges_add_no_spans():
    async def node(state, config):
        return {"seen": [config["configurable"]["thread_id"]]}

    builder = StateGraph(State).add_node("node", pregel.plain_node(node, "inner")).add_edge(START, "node")
    outer = builder.add_conditional_edges("node", pregel.edge(lambda state: END), [END]).compile(InMemorySaver())
    traces = RunCollectorCallbackHandler()
    assert await outer.ainvoke({"seen": []}, THREAD | {"callbacks": [traces]}) == {"seen": ["t1"]}
    assert [(each.name, each.child_runs) for each in traces.traced_runs[0].child_runs] == [("node", [])]
    assert outer.update_state(THREAD, {"seen": []}, as_node="node")
