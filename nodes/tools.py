"""Runs one of the agent's own tool calls. Each call is a task of its own, so a finished one is stored at once."""

import asyncio
from contextlib import nullcontext

from langgraph.errors import GraphInterrupt

from plangate.children.reports import outcome
from plangate.runtime.calls import Proceed, ToolCall
from plangate.runtime.messages import open_calls
from plangate.runtime.scope import Scope
from plangate.runtime.state import State, Update
from plangate.runtime.tool_call import call_tool, unknown_tool
from plangate.runtime.writes import approved, journalled, never_twice, snapshotted
from plangate.spec.errors import BudgetError


async def tools(scope: Scope, state: State, call_id: str) -> Update:
    requested = next(call for call in open_calls(state["messages"]) if call["id"] == call_id)
    if (tool := scope.tools.get(requested["name"])) is None:
        known = [schema["function"]["name"] for schema in scope.offered]
        return {"messages": [await call_tool(scope, requested, unknown_tool(known))]}
    guards = () if tool.effect == "read" else (_well_formed, never_twice, approved, snapshotted, journalled)
    try:
        async with scope.memo.setdefault("one at a time", asyncio.Lock()) if scope.job.serial else nullcontext():
            update: Update = {"messages": [await call_tool(scope, requested, tool.run, tool.effect, guards)]}
    except GraphInterrupt as asked:
        for each in asked.args[0]:
            scope.emit("approval", id=each.id, value=each.value)
        await scope.nursery.settle(scope.deadline, BudgetError)  # the interrupt would cut off their work
        raise
    if tool.name == "stop_sub_agent":  # a resumed run must not start it again
        children = scope.nursery.children.values()
        update["children"] = {each["id"]: outcome(each) for each in children if each["status"] == "stopped"}
    return update


async def _well_formed(call: ToolCall, proceed: Proceed) -> object:
    call.scope.tools[call.name].check(call.args)
    return await proceed(call)
