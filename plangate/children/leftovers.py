"""Closes what a turn that died left open, so that the next request is valid and the model knows what happened."""

from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage, RemoveMessage, ToolCall, ToolMessage
from langgraph.config import get_config

from plangate.children.nursery import LIVE
from plangate.children.recall import recall
from plangate.children.reports import batch, ending, outcome, progress
from plangate.prompts import prompt
from plangate.runtime.messages import is_request
from plangate.runtime.pregel import namespace
from plangate.runtime.scope import Scope
from plangate.runtime.state import Child, State, Update
from plangate.runtime.writes import JOURNAL, here

LOOK_BACK = 6  # checkpoints: new input puts two between this node and the step that was cut off


async def close_last_turn(scope: Scope, state: State) -> tuple[Update, list[BaseMessage]]:
    """The update, and the history that it gives."""
    messages, turn = list[BaseMessage](state["messages"]), state.get("turn", {})
    start = turn.get("start", 0)
    tail, update = await _with_every_result(scope, messages[start:]), Update()
    if children := [await _ended(scope, state["children"][id]) for id in turn.get("open", ())]:
        tail.insert(len(tail) - (scope.kind == "turn" and is_request(tail[-1])), batch(scope, children))
        update["children"] = {child["id"]: outcome(child) for child in children}
    same = next((n for n, (a, b) in enumerate(zip(messages[start:], tail, strict=False)) if a is not b), None)
    same = min(len(tail), len(messages) - start) if same is None else same
    moved = [RemoveMessage(str(each.id)) for each in messages[start + same :]]
    return update | {"messages": [*moved, *tail[same:]]}, messages[:start] + tail


async def _with_every_result(scope: Scope, messages: Sequence[BaseMessage]) -> list[BaseMessage]:
    """Each call is followed by one result, and no result stands alone."""
    whole: list[BaseMessage] = []
    waiting: dict[str | None, ToolCall] = {}
    for number, message in enumerate([*messages, None]):
        if isinstance(message, ToolMessage):
            whole += [message] if waiting.pop(message.tool_call_id, None) else []
            continue
        if waiting and message is None and scope.kind == "turn":
            break  # an edit of the state put these calls here, to be run
        if waiting:
            stored = await _stored_writes(scope)
            whole += [_result(scope, call, stored) for call in waiting.values()]
        whole += messages[number : number + 1]
        waiting = {call["id"]: call for call in message.tool_calls} if isinstance(message, AIMessage) else {}
    return whole


async def _stored_writes(scope: Scope) -> list[tuple[str, Any]]:
    """What the tasks of the step that was cut off had stored. LangGraph drops it when new input comes."""
    writes, where = list[tuple[str, Any]](), here()
    for _ in range(LOOK_BACK):
        if not (scope.session.saver and where and (saved := await scope.session.saver.aget_tuple(where))):
            break
        writes += [(channel, value) for _, channel, value in saved.pending_writes or ()]
        where = saved.parent_config
    return writes


def _result(scope: Scope, call: ToolCall, stored: list[tuple[str, Any]]) -> ToolMessage:
    for message in (each for channel, value in stored if channel == "messages" for each in value):
        if isinstance(message, ToolMessage) and message.tool_call_id == call["id"]:
            return message
    tool, started = scope.tools.get(call["name"]), (JOURNAL, call["id"]) in stored
    unapproved = bool(stored) and tool and tool.effect == "destructive" and not started
    return ToolMessage(
        prompt("never_approved" if unapproved else "unknown_outcome"),
        tool_call_id=call["id"],
        name=call["name"],
        status="error",
        additional_kwargs={"plangate": "write"} if started else {},
    )


async def _ended(scope: Scope, child: Child) -> Child:
    if child["status"] not in LIVE:
        return child
    state, finished = await recall(scope, child, namespace(get_config()))
    stopped: Child = {"status": "stopped", "error": prompt("stopped"), "result": progress(state)}
    return child | (ending(state) if finished else stopped)
