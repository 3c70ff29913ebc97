"""The decorators that make a write safe: it is approved, follows a snapshot, and never runs twice unasked."""

import uuid
from collections import Counter
from typing import Any

from langgraph.config import get_config
from langgraph.errors import GraphInterrupt
from langgraph.runtime import get_runtime
from langgraph.types import interrupt

from plangate.prompts import prompt
from plangate.runtime import threads
from plangate.runtime.calls import Proceed, ToolCall
from plangate.runtime.messages import exchanges, mark_of
from plangate.runtime.pregel import location, namespace
from plangate.runtime.scope import Scope
from plangate.spec.errors import ToolError

# Notes are pending writes on the current checkpoint, under task ids that LangGraph doesn't know and so ignores.
JOURNAL = "plangate_write"
DECISIONS = ["approve", "edit", "reject"]
TAKE_THEIR_OWN = ("snapshot", "recover")


async def never_twice(call: ToolCall, proceed: Proceed) -> Any:
    """Notes alternate between a start and a pause for a person, so an odd number means that it was cut off."""
    if (saver := call.scope.session.saver) and call.scope.session.resumed:
        saved = await saver.aget_tuple(here())
        notes = call.scope.notes[call.id] = notes_on(saved)[call.id]
        if notes % 2:
            call.mark = "write"
            raise ToolError(prompt("unknown_outcome"))
    return await proceed(call)


def notes_on(saved: Any) -> Counter[str]:
    return Counter(value for _, channel, value in saved.pending_writes or () if channel == JOURNAL)


async def journalled(call: ToolCall, proceed: Proceed) -> Any:
    await _note(call)
    call.mark = "write"
    try:
        return await proceed(call)
    except GraphInterrupt:
        await _note(call)
        raise


async def _note(call: ToolCall) -> None:
    call.scope.notes[call.id] += 1
    if saver := call.scope.session.saver:
        number = call.scope.notes[call.id]
        task_id = uuid.uuid5(uuid.NAMESPACE_OID, f"{call.id}/{number}")
        await saver.aput_writes(here(), [(JOURNAL, call.id)], str(task_id))
        await saver.flush()


def here() -> Any:
    config, info = get_config(), get_runtime().execution_info
    return location(config, namespace(config), info.checkpoint_id if info else None)


async def approved(call: ToolCall, proceed: Proceed) -> Any:
    """Ask in the shape of LangChain's human-in-the-loop middleware."""
    if call.effect != "destructive":
        return await proceed(call)
    scope, this = call.scope, (call.name, call.args)
    rejected = await scope.session.once((scope.top.id, "rejected"), lambda: _rejected_in_tree(scope))
    messages = scope.state["messages"][scope.state["turn"]["start"] :]
    own = [(each["name"], each["args"]) for each, result in exchanges(messages) if mark_of(result) == "declined"]
    is_settled = this in rejected + own and not await _was_asked(scope)
    decision: dict[str, Any] = {"type": "reject"} if is_settled else _ask(call)
    if decision["type"] == "reject":
        rejected.append(this)
        call.mark = "declined"
        raise ToolError(prompt("rejected_call", message=decision.get("message") or ""))
    if decision["type"] == "approve":
        return await proceed(call)
    call.args = decision["edited_action"]["args"]
    return prompt("edited_call", args=call.args, result=await proceed(call))


async def _rejected_in_tree(scope: Scope) -> list[tuple[str, Any]]:
    from plangate.children.recall import tree_exchanges  # which reads this module's notes

    found = tree_exchanges(scope.top, scope.top.state, up=scope.depth)
    return [(call["name"], call["args"]) async for _, call, result in found if mark_of(result) == "declined"]


async def _was_asked(scope: Scope) -> bool:
    """A request that already waits keeps its own answer, whatever was said to another like it."""
    saved, info = scope.session.saver and await scope.session.saver.aget_tuple(here()), get_runtime().execution_info
    return bool(
        saved and info and any(each[:2] == (info.task_id, "__interrupt__") for each in saved.pending_writes or ())
    )


def _ask(call: ToolCall) -> dict[str, Any]:
    description, problem = f"{call.agent} wants to call {call.name}.", ""
    while True:
        answer = interrupt(
            {
                "action_requests": [{"name": call.name, "args": call.args, "description": description + problem}],
                "review_configs": [{"action_name": call.name, "allowed_decisions": DECISIONS}],
            }
        )
        try:
            return _decision(call, answer)
        except ToolError as error:
            problem = f" The last answer was not used. {error}"


def _decision(call: ToolCall, answer: Any) -> dict[str, Any]:
    match answer:
        case {"decisions": [{"type": "approve" | "reject"} as decision]}:
            return dict(decision)
        case {"decisions": [{"type": "edit", "edited_action": {"args": dict(args)} as action} as decision]}:
            if action.get("name", call.name) != call.name:
                raise ToolError("An edit changes the arguments, not the tool.")
            call.scope.tools[call.name].check(args)
            return dict(decision)
    raise ToolError('Answer with {"decisions": [{"type": "approve"}]}, or with "edit" or "reject".')


async def snapshotted(call: ToolCall, proceed: Proceed) -> Any:
    scope = call.scope
    if call.name not in TAKE_THEIR_OWN:
        try:
            await scope.session.once((scope.id, "snapshot"), lambda: _first_snapshot(scope))
        except Exception as error:
            raise ToolError(prompt("snapshot_failed", error=error)) from error
    return await proceed(call)


async def _first_snapshot(scope: Scope) -> None:
    messages = scope.state["messages"][scope.state["turn"]["start"] :]
    if not any(mark_of(each) == "write" and each.name not in TAKE_THEIR_OWN for each in messages):
        await take_snapshot(scope, f"before the first write of {scope.role.name} ({scope.id})")


async def take_snapshot(scope: Scope, label: str) -> str:
    """One id for the workspace's snapshot and the app's own."""
    id = "+".join([str(await threads.call(each.take, label)) for each in await scope.job.snapshotters(scope)])
    if id:
        scope.emit("snapshot", id=id, label=label)
    return id
