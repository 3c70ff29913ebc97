"""An orchestrator's plan: checked in code, then turned into executions."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter

from plangate.runtime.state import Child, Step

MAX_STEPS = 100
MAX_EXECUTIONS = 2000


def problems(steps: Sequence[Step], specialists: Collection[str], kept: Sequence[Step]) -> Iterator[str]:
    """Everything that is wrong. A step may depend on one of an earlier plan that has started, and so is `kept`."""
    started = {step["id"] for step in kept}
    if not steps:
        yield "The plan has no steps."
    if len(steps) > MAX_STEPS:
        yield f"The plan has {len(steps)} steps, and the limit is {MAX_STEPS}. Use for_each for repeated work."
        return
    if (size := sum(len(step["for_each"]) or 1 for step in steps)) > MAX_EXECUTIONS:
        yield f"The plan has {size} executions, and the limit is {MAX_EXECUTIONS}. Do it in parts."
    ids = Counter(step["id"] for step in steps)
    yield from (f"The id {id!r} is used {count} times; ids must be distinct." for id, count in ids.items() if count > 1)
    for step in steps:
        place = f"Step {step['id']!r}"
        for name, text in ("id", step["id"]), ("task", step["task"]), ("check", step["check"]):
            if not text.strip():
                yield f"{place}: its {name} is blank."
        if step["specialist"] not in specialists:
            yield f"{place}: unknown specialist {step['specialist']!r}. Yours are: {', '.join(sorted(specialists))}."
        for id in step["depends_on"]:
            if id not in ids and id not in started:
                yield f"{place}: depends on {id!r}, which is no step."
        if twice := [item for item, count in Counter(step["for_each"]).items() if count > 1]:
            yield f"{place}: for_each repeats {twice[0]!r}."
    try:
        in_order([*kept, *steps])
    except CycleError as error:
        yield f"The dependencies form a cycle: {' -> '.join(error.args[1])}."


def in_order(steps: Sequence[Step]) -> list[Step]:
    """Each step after those that it depends on."""
    by_id, sorter = {step["id"]: step for step in steps}, TopologicalSorter[str]()
    for id in by_id:
        sorter.add(id)
    for step in steps:
        sorter.add(step["id"], *step["depends_on"])
    return [by_id[id] for id in sorter.static_order() if id in by_id]


def step_named(steps: Sequence[Step], task_id: str) -> tuple[Step | None, str | None]:
    """The step that a handover's label names, and the item too if it is written as `step:item`."""
    for step in sorted(steps, key=lambda step: step["id"] != task_id):
        item = task_id.removeprefix(f"{step['id']}:")
        if step["id"] == task_id or (item != task_id and item in step["for_each"]):
            return step, None if step["id"] == task_id else item
    return None, None


def executions(step: Step) -> Iterator[Child]:
    base: Child = {"route": step["specialist"], "step": step["id"], "planned": step["task"]}
    base["tier"] = step["preferred_tier"]
    if not step["for_each"]:
        yield base | {"task_id": step["id"], "instructions": step["task"], "check": step["check"]}
    for item in step["for_each"]:
        task = step["task"].replace("{item}", item) if "{item}" in step["task"] else f"{step['task']}\nItem: {item}"
        check = step["check"].replace("{item}", item)
        yield base | {"task_id": f"{step['id']}:{item}", "item": item, "instructions": task, "check": check}


def waits_for(step: Step, item: str | None, latest: Mapping[str, Mapping[str | None, Child]]) -> list[str]:
    """An item waits for the same item of a dependency that has it, and for all of any other."""
    ids = []
    for name in dict.fromkeys(step["depends_on"]):
        runs = latest.get(name, {})
        ids += [runs[item]["id"]] if item is not None and item in runs else [run["id"] for run in runs.values()]
    return ids


def status_of(child: Child, latest: Mapping[str, Mapping[str | None, Child]]) -> str | None:
    """How far the same work has come, if it was started before."""
    earlier = latest.get(child["step"], {}).get(child.get("item"), {})
    same = all(earlier.get(key) == child.get(key) for key in ("route", "planned", "check", "after"))
    return earlier["status"] if same else None


def latest_runs(ledger: Mapping[str, Child], turn: str) -> dict[str, dict[str | None, Child]]:
    """This turn's latest execution of each step and item."""
    latest: dict[str, dict[str | None, Child]] = {}
    for child in ledger.values():
        if child["turn"] == turn and "step" in child:
            latest.setdefault(child["step"], {})[child.get("item")] = child
    return latest
