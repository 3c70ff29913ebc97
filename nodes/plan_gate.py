"""Checks plans, and refuses handovers that the plan doesn't cover."""

from functools import partial

from langchain_core.messages import ToolCall as Requested

from plangate.children.plan import executions, in_order, latest_runs, problems, status_of, step_named, waits_for
from plangate.children.reports import outcome
from plangate.prompts import prompt
from plangate.runtime.calls import ToolCall
from plangate.runtime.messages import open_calls
from plangate.runtime.scope import Scope
from plangate.runtime.state import State, Step, Update
from plangate.runtime.tool_call import call_tool
from plangate.spec.errors import ToolError
from plangate.tools.delegation import HANDOVERS, PLAN, WritePlan, check_route, route_of
from plangate.tools.functions import parse


async def plan_gate(scope: Scope, state: State) -> Update:
    calls, update = open_calls(state["messages"]), Update(plan=state.get("plan"))
    results = [await call_tool(scope, call, partial(_write, state, update)) for call in calls if call["name"] == PLAN]
    refusals = _refusals(scope, state, update, [call for call in calls if call["name"] in HANDOVERS])
    for call, reason in refusals:
        scope.emit("handover_refused", route_id=route_of(call["name"], call["args"]), reason=reason)
        results.append(await call_tool(scope, call, partial(_refuse, reason)))
    return update | {"messages": results, "unplanned_handovers": state.get("unplanned_handovers", 0) + len(refusals)}


async def _write(state: State, update: Update, call: ToolCall) -> str:
    scope, written = call.scope, parse(WritePlan, call.args)
    steps: list[Step] = written.model_dump()["steps"]
    runs = latest_runs(state["children"] | scope.nursery.children, state["turn"]["id"])
    started = {
        id for id, each in runs.items() if any(run["status"] not in ("queued", "skipped") for run in each.values())
    }
    new = {step["id"] for step in steps}
    kept = [step for step in update["plan"] or () if step["id"] in started - new]
    if found := list(problems(steps, scope.delegates, kept)):
        raise ToolError(prompt("bad_plan", problems="\n".join(f"- {each}" for each in found)))
    gone: list[str] = []
    for step in in_order(update["plan"] or ()):
        if step not in kept and (step not in steps or any(id in gone for id in step["depends_on"])):
            gone.append(step["id"])
    queued = [run for id in gone for run in runs.get(id, {}).values() if run["status"] == "queued"]
    await scope.nursery.stop([run["id"] for run in queued], prompt("replaced"), "skipped")
    if queued:
        update["children"] = update.get("children", {}) | {run["id"]: outcome(run) for run in queued}
    update["plan"] = kept + steps
    update["turn"] = state["turn"] | {"run": [step["id"] for step in steps] if written.start else []}
    scope.emit("plan", steps=update["plan"])
    work = (each | {"after": waits_for(step, each.get("item"), runs)} for step in steps for each in executions(step))
    done = all(status_of(each, runs) == "completed" for each in work)
    return prompt("plan_recorded" if not written.start else "plan_done" if done else "plan_started")


def _refusals(scope: Scope, state: State, update: Update, calls: list[Requested]) -> list[tuple[Requested, str]]:
    plan: list[Step] = update["plan"] or []
    handed = {*latest_runs(state["children"], state["turn"]["id"]), *update.get("turn", {}).get("run", ())}
    order = {step["id"]: number for number, step in enumerate(in_order(plan))}
    named = [(step_named(plan, str(call["args"].get("task_id")))[0], call) for call in calls]
    refusals = []
    for step, call in sorted(named, key=lambda pair: order[pair[0]["id"]] if pair[0] else -1):
        route = route_of(call["name"], call["args"])
        try:
            check_route(scope, route)
            if not any(each["specialist"] == route for each in plan):
                raise ToolError(prompt("not_in_plan" if plan else "no_plan", route=route))
            if step and (missing := [id for id in step["depends_on"] if id not in handed]):
                raise ToolError(prompt("not_ready", step=step["id"], missing=", ".join(missing)))
            handed |= {step["id"]} if step else set()
        except ToolError as refusal:
            refusals.append((call, str(refusal)))
    return refusals


async def _refuse(reason: str, call: ToolCall) -> str:
    raise ToolError(reason)
