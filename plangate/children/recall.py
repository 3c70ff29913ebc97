"""What children said and did, from memory or, after a restart, from their checkpoints."""

from collections.abc import AsyncIterator, Mapping
from typing import Any

from langchain_core.messages import BaseMessage, ToolCall, ToolMessage
from langgraph.config import get_config

from plangate.prompts import prompt
from plangate.runtime.messages import exchanges, marked, open_calls
from plangate.runtime.pregel import location, namespace
from plangate.runtime.scope import Scope
from plangate.runtime.state import Child, State
from plangate.runtime.writes import notes_on


def namespace_of(parent: str, child: Child) -> str:
    return f"{parent}|{child['route']}:{child.get('conversation', child['id'])}".removeprefix("|")


async def recall(scope: Scope, child: Child, parent_ns: str) -> tuple[State, bool]:
    """A child's last stored state, and whether it had finished."""
    if saver := scope.session.saver:
        config, ns = get_config(), namespace_of(parent_ns, child)
        async for saved in saver.alist(location(config, ns), filter={"execution_id": child["id"]}, limit=1):
            snapshot = await scope.session.build.loop(True).aget_state(location(config, ns, saved.checkpoint["id"]))
            if snapshot.values.get("turn", {}).get("id") == child["id"]:
                return _with_cut_writes(snapshot.values, notes_on(saved)), not snapshot.next
    return {}, False


def _with_cut_writes(state: Any, notes: Mapping[str, int]) -> Any:
    """The state of an agent that has ended, with a result for each write that had started and has none."""
    cut = [
        marked(ToolMessage(prompt("unknown_outcome"), tool_call_id=call["id"], name=call["name"]), "write")
        for call in open_calls(state.get("messages", ()))
        if notes[str(call["id"])] % 2
    ]
    return state | {"messages": [*state["messages"], *cut]} if cut else state


async def state_of(scope: Scope, child: Child, parent_ns: str, live: Any) -> State:
    return live.state if live else (await recall(scope, child, parent_ns))[0]


def turn_messages(state: State) -> list[BaseMessage]:
    return list(state["messages"][state["turn"]["start"] :]) if "turn" in state else []


async def tree_exchanges(scope: Scope, state: State, up: int = 0) -> AsyncIterator[tuple[str, ToolCall, ToolMessage]]:
    """This turn's tool calls and results, of the agent and of all below it, each with the agent's name."""

    async def walk(name: str, state: State, ns: str, live: Any) -> AsyncIterator[tuple[str, ToolCall, ToolMessage]]:
        for call, result in exchanges(turn_messages(state)):
            yield name, call, result
        for child in state.get("children", {}).values():
            if child["turn"] == state["turn"]["id"] and child["status"] != "skipped":
                below = live and live.nursery.scopes.get(child["id"])
                if scope.session.saver and child["status"] != "completed":
                    below = None  # it may have been stopped before it read what it did ahead of a restart
                found = _with_cut_writes(below.state, below.notes) if below else (await recall(scope, child, ns))[0]
                async for each in walk(child["route"], found, namespace_of(ns, child), below):
                    yield each

    ns = "|".join(namespace(get_config()).split("|")[: -up or None])  # the caller is `up` levels below the agent
    async for each in walk(scope.role.name, state, ns, scope):
        yield each
