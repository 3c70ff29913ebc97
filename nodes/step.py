"""Runs one step of a workflow, and settles which comes next."""

import asyncio
from collections.abc import Callable
from time import time

from langchain_core.runnables import RunnableConfig
from langgraph.runtime import get_runtime

from plangate.children.execution import converse, subgraph_config
from plangate.children.reports import ending
from plangate.runtime.role import Job, Role
from plangate.runtime.scope import Scope, short_id
from plangate.runtime.state import Update, add_usage
from plangate.spec.errors import InputError, StepError, ToolError
from plangate.spec.plan import Conversation, HumanInput, Plan, Routing, Step
from plangate.workflow import choices
from plangate.workflow.run import RunState, archive, counted, digest, folder_of, going_to, values_of
from plangate.workflow.scripts import run_script
from plangate.workflow.site import Site

Cast = Callable[[Site], tuple[Role, Job]]


async def run_step(id: str, cast: Cast, root: Scope, state: RunState, config: RunnableConfig) -> Update:
    plan: Plan = root.memo["plan"]
    step, info = next(each for each in plan.steps if each.id == id), get_runtime().execution_info
    course = state["course"] | {"values": values_of(plan, state)}
    state, folder = state | {"course": course}, folder_of(plan, course)
    if course["replaced"]:
        await asyncio.to_thread(archive, folder, course["replaced"], course["archives"])
    try:
        site = await asyncio.to_thread(_site, plan, step, root, state)  # filling in checks the SQL
        role, job = cast(site)
        execution_id = short_id(str(info and info.task_id))
        async with Scope(root.session, role, job, "step", root, execution_id, tier=1) as scope:
            scope.begin(job.task)
            _progress(scope, site, "start")
            result, target, route = await _perform(scope, site, config)
            jumps = counted(plan, step, target, route, course["jumps"])
            scope.result = "completed", result
            _progress(scope, site, "end")
    except (StepError, InputError, ToolError) as error:
        root.emit("step_failed", step_id=step.id, error=str(error))
        raise StepError(f"The step {step.id!r} failed: {error}") from None
    values = course["values"] | (
        {step.variable_name: result} if isinstance(step, HumanInput) and step.variable_name else {}
    )
    update = going_to(plan, state | {"course": course | {"jumps": jumps, "values": values}}, target, step.id)
    done = {"status": "completed", "result": result, "digest": await asyncio.to_thread(digest, step), "ended": time()}
    done |= update["steps"].get(step.id, {})
    root.result = ("completed", result) if target == "end" else root.result
    usage = add_usage(state["usage"], scope.state.get("usage"))
    update |= {"usage": usage, "variables": values, "run_folder": str(folder)}
    return update | {"steps": update["steps"] | {step.id: done}}


def _site(plan: Plan, step: Step, root: Scope, state: RunState) -> Site:
    course, ids = state["course"], [each.id for each in plan.steps]
    finished = {id for id, each in state["steps"].items() if each["status"] == "completed"}
    passed_over = {*ids[: ids.index(step.id)], *state["steps"]} - finished
    run, values = folder_of(plan, course), course["values"]
    folder = run / "execution" / step.id
    return Site(plan, root.settings, run, course["started"], values, finished, passed_over, step.filled(values), folder)


def _progress(scope: Scope, site: Site, status: str) -> None:
    where = {"workspace_path": str(site.plan.root), "group_name": site.run.name}
    scope.emit("step_progress_updated", **site.labels, **where, current_step_id=site.step.id, status=status)


async def _perform(scope: Scope, site: Site, config: RunnableConfig) -> tuple[str, str, str | None]:
    """The step's result, the next step, and the route that leads there."""
    match step := site.step:
        case Routing():
            choice = await choices.route(scope, site, step)
            return choice.id, choice.next_step_id, choice.id
        case HumanInput():
            return *await choices.ask_person(site, step), None
        case Conversation():
            return await _converse(scope, site, step, config), step.next_step_id, None
    return await run_script(scope, site, step.arguments({})), step.next_step_id, None


async def _converse(scope: Scope, site: Site, step: Conversation, config: RunnableConfig) -> str:
    ns = config["configurable"]["checkpoint_ns"]
    state = await converse(scope, subgraph_config(scope, config, ns, resume=True))
    if "error" in state["turn"] and not scope.ready:  # it had failed before this run began, and a person has resumed it
        state = await converse(scope, subgraph_config(scope, config, ns, resume=False))
    result = await scope.job.finish(scope, state, ending(state)["result"])
    if "error" in state["turn"]:
        raise StepError(state["turn"]["error"])
    if step.orchestrator or step.routes:
        counts = {"total_iterations": 1, "total_todos_count": 0, "completed_count": 0}
        scope.emit(
            "todo_task_step_completed",
            **site.labels,
            **counts,
            completion_reason=result,
            next_step_id=step.next_step_id,
        )
    return result
