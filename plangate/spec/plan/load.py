"""A workflow's folder into a Plan."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from plangate.spec.plan import written
from plangate.spec.plan.models import END, Plan
from plangate.spec.plan.problems import Place, PlanError, Problem
from plangate.spec.plan.reading import read
from plangate.spec.plan.steps import Steps
from plangate.spec.plan.workspace import Workspace, distinct, within


def load_plan(folder: str | Path, variables: Mapping[str, str] | None = None, *, config: Path | None = None) -> Plan:
    """Read and check a workflow, given its folder or its plan.json. `variables` override the workflow's own.

    `config`, a path within the folder, is read in place of planning/step_config.json.
    Raises one PlanError that lists every problem.
    """
    found: dict[Problem, None] = {}
    root, file = _find(Path(folder))
    workspace = Workspace(root, found, config)
    source = read(written.PlanFile, file, Place(found, file.relative_to(root).as_posix()))
    every = _every_step(source)
    workspace.read_variables(variables or {}, (step.variable_name for step in every if step.variable_name))
    if source is None:
        raise PlanError(found)
    builder = Steps(workspace, source, every)
    following = [step.id or END for step in source.steps[1:]] + [END]
    steps = [builder.build(step, step.id, (), after) for step, after in zip(source.steps, following, strict=False)]
    # An orphan that nothing uses is checked too. Those with routes go first, since they may use the others.
    for orphan in sorted(source.orphan_steps, key=lambda step: step.type in ("regular", "scripted", "")):
        if orphan.id not in builder.used:
            builder.build(orphan, orphan.id, ())
    _check_ids(workspace, source, every)
    workspace.check_text(source)
    workspace.check_text(workspace.config_file)
    workspace.check_overrides(variables or {})
    if found:
        raise PlanError(sorted(found, key=_in_file_order))
    return Plan(
        root=root,
        steps=tuple(filter(None, steps)),
        objective=source.objective,
        success_criteria=source.success_criteria,
        variables=workspace.variables,
        groups=workspace.groups,
        mcp_servers=workspace.selected_servers,
    )


def _find(given: Path) -> tuple[Path, Path]:
    """The workflow's root and its plan."""
    for path in (given / "planning" / "plan.json", given / "plan.json", given):
        if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
            folder = path.parent.resolve()
            return folder.parent if folder.name == "planning" else folder, folder / path.name
    raise PlanError([Problem(str(given), "$", "No plan is here. A workflow's folder holds planning/plan.json.")])


def _every_step(source: written.PlanFile | None) -> list[written.Step]:
    """All steps, nested ones too, each having taken over the fields of its legacy `todo_task_step`."""
    steps = [each for each in within(source) if isinstance(each, written.Step)]
    legacy = {id(step.todo_task_step) for step in steps}
    for step in reversed(steps):
        if step.todo_task_step:
            step.adopt(step.todo_task_step)
    return [step for step in steps if id(step) not in legacy]


def _check_ids(workspace: Workspace, source: written.PlanFile, every: list[written.Step]) -> None:
    distinct("step id", ((step.id, step.at / "id") for step in every))
    ids = {step.id for step in every} | {route.route_id for step in every for route in step.predefined_routes}
    for step in every:
        step.need("id")
        if step.id.lower() == END:
            (step.at / "id").report("The id 'end' is kept for next_step_id, where it stops the run.")
        for id in step.shared_with.ids if step.shared_with else ():
            if id not in ids:
                (step.at / "shared_with").unknown("step", id, sorted(ids))
    for entry in workspace.configs.values():
        if entry.id and entry.id not in ids:
            (entry.at / "id").unknown("step", entry.id, sorted(ids))


def _in_file_order(problem: Problem) -> tuple[str, str]:
    return problem.file, re.sub(r"\d+", lambda number: number[0].zfill(6), problem.path)
