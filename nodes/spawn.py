"""Enters children in the ledger. They start once it is stored, so a crash never leaves a child that nobody knows."""

from functools import partial

import orjson
from langgraph.runtime import get_runtime

from plangate.children.nursery import LIVE
from plangate.children.plan import executions, in_order, latest_runs, status_of, step_named, waits_for
from plangate.prompts import prompt
from plangate.runtime.calls import ToolCall
from plangate.runtime.messages import open_calls
from plangate.runtime.scope import Scope, short_id
from plangate.runtime.state import Child, State, Step, Update
from plangate.runtime.tool_call import call_tool
from plangate.spec.errors import ToolError
from plangate.tools.delegation import HANDOVERS, HELPER, CallGeneric, CallSpecialist, check_route, route_of
from plangate.tools.functions import parse


class Entries:
    """The children that one visit adds."""

    def __init__(self, scope: Scope, state: State) -> None:
        self.scope, self.turn, self.ledger = scope, state["turn"]["id"], state["children"] | scope.nursery.children
        self.plan = state.get("plan") or []
        self.latest = latest_runs(self.ledger, self.turn)
        self.added: dict[str, Child] = {}
        self.planned: dict[str, Child] = {}

    def add(self, child: Child, restart: bool = False) -> Child:
        info, number = get_runtime().execution_info, len(self.ledger)
        id = short_id(f"{info and info.task_id}/{number}")  # the same after a crash, and new after a fork
        if self.scope.delegates[child["route"]].continues:
            earlier = (each for each in reversed(self.ledger.values()) if each["route"] == child["route"])
            child["conversation"] = id if restart else next((each["conversation"] for each in earlier), id)
        child |= {"id": id, "number": number, "turn": self.turn, "status": "queued"}
        self.ledger[id] = self.added[id] = child
        if "step" in child:
            self.latest.setdefault(child["step"], {})[child.get("item")] = child
        self.scope.job.handed_over(self.scope, child)
        return child

    def run(self, step: Step) -> None:
        for child in executions(step):
            child["after"] = waits_for(step, child.get("item"), self.latest)
            if status_of(child, self.latest) not in (*LIVE, "completed"):
                self.planned[step["id"]] = self.planned[child["task_id"]] = self.add(child)


async def spawn(scope: Scope, state: State) -> Update:
    turn, entries = state["turn"], Entries(scope, state)
    steps = in_order(entries.plan)
    for step in steps:
        if step["id"] in turn.get("run", ()):
            entries.run(step)
    order = {step["id"]: number for number, step in enumerate(steps)}
    calls = [call for call in open_calls(state["messages"]) if call["name"] in HANDOVERS]
    named = {call["id"]: step_named(entries.plan, str(call["args"].get("task_id")))[0] for call in calls}
    results = {}
    for call in sorted(
        calls, key=lambda call: order[step["id"]] if (step := named[call["id"]]) and step["depends_on"] else -1
    ):
        results[call["id"]] = await call_tool(scope, call, partial(_hand_over, entries))
    opened = [*turn.get("open", ()), *entries.added]
    turn = turn | {"open": opened, "run": [], "wait": bool(turn.get("run") and opened)}
    return {"messages": [results[call["id"]] for call in calls], "children": entries.added, "turn": turn}


async def _hand_over(entries: Entries, call: ToolCall) -> str:
    asked, route = (
        parse(CallGeneric if call.name == HELPER else CallSpecialist, call.args),
        route_of(call.name, call.args),
    )
    check_route(call.scope, route)
    child: Child = {"route": route, "task_id": asked.task_id, "instructions": asked.instructions}
    child["tier"] = asked.preferred_tier
    if accept := call.scope.delegates[route].parameters:
        child["parameters"] = accept(getattr(asked, "parameters", None) or {})
    step, item = step_named(entries.plan, asked.task_id)
    if step:
        if missing := [id for id in step["depends_on"] if id not in entries.latest]:  # its handover had wrong arguments
            raise ToolError(prompt("not_ready", step=step["id"], missing=", ".join(missing)))
        child |= {"step": step["id"], "planned": step["task"], "after": waits_for(step, item, entries.latest)}
        child["check"] = step["check"].replace("{item}", item or "each item")
        child |= {"item": item} if item else {}
    # A plan that was started in the same message already runs this step.
    child = entries.planned.get(asked.task_id) or entries.add(child, getattr(asked, "message_sequence_restart", False))
    return orjson.dumps({"execution_id": child["id"], "task_id": child["task_id"], "status": "running"}).decode()
