"""Opens a workflow's run, or takes the thread's last run back to an earlier step."""

import asyncio

from langgraph.runtime import get_runtime
from langgraph.types import Overwrite

from plangate.runtime.locks import hold
from plangate.runtime.scope import Scope, short_id
from plangate.runtime.state import NO_USAGE, ORIGIN, Update, check_whole
from plangate.spec.errors import InputError, StorageError
from plangate.spec.plan import Plan, load_plan
from plangate.spec.plan.text import VARIABLE
from plangate.workflow.run import (
    Course,
    RunState,
    digest,
    folder_of,
    going_to,
    new_folder,
    own_config,
    targets,
    values_of,
)


async def open_run(plan: Plan, root: Scope, state: RunState) -> Update:
    if target := state.get("from_step"):
        if "course" not in state:
            raise InputError(f"This thread has no run to do again from {target!r}.")
        course = state["course"] | {"jumps": {}, "values": values_of(plan, state)}
        update = going_to(plan, state | {"course": course}, target, course["next"], afresh=True)
        kept = {id: each for id, each in state["steps"].items() if id not in update["steps"]}
        await enter(plan, root, state | {"steps": kept})
        return update | {"variables": course["values"]}
    info, group = get_runtime().execution_info, state["group"]
    id, about = short_id(str(info and info.task_id)), {"thread_id": root.session.thread_id, "home": root.settings.home}
    try:
        folder, started = await asyncio.to_thread(new_folder, plan, id, group, state["iteration"], about)
    except OSError as error:
        raise StorageError(f"Can't make a run folder in {plan.root / 'runs'}: {error.strerror}.") from None
    values, first = plan.groups[group] | state["variables"], plan.steps[0].id
    course = Course(
        id=id, values=values, folder=str(folder), started=started, next=first, jumps={}, replaced=[], archives=0
    )
    update = {"course": course, "run_folder": str(folder), "variables": values, "usage": NO_USAGE}
    await enter(plan, root, {"course": course, "variables": values, "steps": {}, "origin": ORIGIN}, resumed=False)
    return update | {"origin": ORIGIN} | ({"steps": Overwrite({})} if state["steps"] else {})


async def enter(plan: Plan, root: Scope, state: RunState, resumed: bool = True) -> None:
    """What the first node of a call does, whichever node that is."""
    check_whole(state)
    course, session = state["course"], root.session
    if not await asyncio.to_thread((folder := folder_of(plan, course)).is_dir):
        raise StorageError(f"The run's folder {folder} is gone. Bring it back, or start a new run.")
    await session.exits.enter_async_context(hold("run", folder / ".locks", f"the run folder {folder}", lambda: False))
    if config := await asyncio.to_thread(own_config, folder):
        plan = await asyncio.to_thread(
            load_plan, plan.root, values_of(plan, state), config=config.relative_to(plan.root)
        )
    root.id, root.memo["plan"] = course["id"], plan
    session.attach(root.id, resumed)
    drawing = [
        {"id": step.id, "title": step.title, "kind": step.type, "next": [id for id in targets(step) if id != "end"]}
        | {"routes": [route.id for route in step.routes] if step.type == "conversation" else []}
        for step in plan.steps
    ]
    root.job.details = {"folder": str(plan.root), "run_folder": str(folder), "steps": drawing}
    values = course["values"]  # a variable that a later question sets stays as it is written
    root.begin(VARIABLE.sub(lambda named: values.get(named[1], named[0]), plan.objective) or plan.root.name)
    root.ready = True
    digests = await asyncio.to_thread(
        lambda: {step.id: digest(step) for step in plan.steps if step.id in state["steps"]}
    )
    for id, finished in state["steps"].items():
        if finished["status"] == "completed" and finished["digest"] != digests.get(id):
            root.emit("step_changed", step_id=id)
