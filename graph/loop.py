"""The one loop that every agent runs. The edges read only the state, so an edit or a fork of it is routed too."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

from plangate.graph.visit import node
from plangate.nodes.join import join
from plangate.nodes.next_item import next_item
from plangate.nodes.orchestrator import orchestrator
from plangate.nodes.plan_gate import plan_gate
from plangate.nodes.reviser import reviser
from plangate.nodes.spawn import spawn
from plangate.nodes.tools import tools
from plangate.nodes.validator import validator
from plangate.runtime.messages import is_reply, is_request, open_calls
from plangate.runtime.pregel import edge
from plangate.runtime.state import Answer, Request, State, Turn
from plangate.tools.delegation import HANDOVERS, PLAN

Next = str | list[Send]


def wire(specialists: Mapping[str, Any] | None) -> StateGraph[Any, Any, Any, Any]:
    """With None, an agent that hands nothing over."""
    graph = StateGraph(State, input_schema=Request, output_schema=Answer)
    delegating = specialists is not None
    nodes: list[Any] = [next_item, orchestrator, tools, validator, reviser]
    for run in nodes + ([plan_gate, spawn, join] if delegating else []):
        graph.add_node(run.__name__, node(run))

    def branch(source: str, route: Any, *targets: str) -> None:
        graph.add_conditional_edges(source, edge(route), [each for each in targets if each in (*graph.nodes, END)])

    # Children run in the background, so no edge ever leads here. As nodes, they are drawn and can be addressed.
    specialists = {f"{name} route" if name in graph.nodes else name: each for name, each in (specialists or {}).items()}
    for name, subgraph in specialists.items():
        graph.add_node(name, subgraph)
        graph.add_edge(name, "join")
    graph.add_edge(START, "next_item")
    branch("next_item", after_item, "orchestrator", "validator", "next_item", END)
    after_reply = ("join", "validator", "next_item", END)
    route = after_delegator if delegating else after_model
    branch("orchestrator", route, "plan_gate", "spawn", "tools", "orchestrator", *after_reply)
    branch("validator", after_verdict, "reviser", "next_item", END)
    graph.add_edge("reviser", "orchestrator")
    if delegating:
        branch("plan_gate", after_gate, "spawn", "tools", "orchestrator")
        branch("spawn", after_spawn, "tools", "join", "orchestrator", *(specialists or ()))
        branch("tools", after_results, "join", "orchestrator")
        branch("join", after_join, "join", "orchestrator")
    else:
        graph.add_edge("tools", "orchestrator")
    return graph


@cache
def loop(delegating: bool) -> Any:
    """Who an agent is comes with its scope, so two compiled graphs run all specialists and steps."""
    compiled = wire({} if delegating else None).compile()
    return compiled.copy({"output_channels": compiled.stream_channels})


def after_item(state: State) -> Next:
    return "orchestrator" if state["turn"]["ask"] else _unless_checked(state["turn"])


def after_delegator(state: State) -> Next:
    names, turn = {call["name"] for call in open_calls(state["messages"])}, state.get("turn", {})
    if turn.get("specialist"):
        return "spawn" if names.intersection(HANDOVERS) else after_model(state)
    return "plan_gate" if names.intersection((PLAN, *HANDOVERS)) else after_model(state)


def after_model(state: State) -> Next:
    turn, last = state.get("turn", {}), state["messages"][-1]
    if is_request(last):
        return "next_item"
    if not is_reply(last):
        return _calls(state) or "orchestrator"
    if "error" in turn:
        return END
    return "join" if turn.get("open") else _unless_checked(turn)


def after_gate(state: State) -> Next:
    allowed = any(call["name"] in HANDOVERS for call in open_calls(state["messages"]))
    return "spawn" if allowed or state["turn"].get("run") else _calls(state) or "orchestrator"


def after_spawn(state: State) -> Next:
    return _calls(state) or after_results(state)


def after_results(state: State) -> Next:
    return "join" if state.get("turn", {}).get("wait") else "orchestrator"


def after_join(state: State) -> Next:
    return "join" if state["turn"]["open"] else "orchestrator"


def after_verdict(state: State) -> Next:
    turn, result = state["turn"], state.get("validation")
    if is_request(state["messages"][-1]):
        return "next_item"
    if "error" in turn:
        return END
    return "reviser" if result and not result.approved else _onward(turn)


def _calls(state: State) -> list[Send]:
    return [Send("tools", call["id"]) for call in open_calls(state["messages"])]


def _unless_checked(turn: Turn) -> str:
    return "validator" if turn.get("checked", True) else _onward(turn)


def _onward(turn: Turn) -> str:
    return END if turn.get("last", True) else "next_item"
