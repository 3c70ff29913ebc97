"""A workflow run: its state, its folder, and the order of its steps."""

import hashlib
import json
import shutil
from collections.abc import Sequence
from itertools import count
from math import inf
from pathlib import Path
from typing import Annotated, Any

from typing_extensions import TypedDict

from plangate.runtime.state import Ledger, Update, Usage
from plangate.spec.errors import StepError
from plangate.spec.plan import END, HumanInput, Plan, Routing, Step
from plangate.spec.plan.workspace import CONFIG
from plangate.workflow.logs import save

FORMAT = 1  # of run.json
MAX_JUMPS, MAX_HUMAN_JUMPS, MAX_PICKS = 5, 25, 2
AGAIN = "To go on, run again from a step (--from STEP, or the input from_step)."


class Start(TypedDict, total=False):
    """A run's input. With `from_step`, the thread's last run is done again from there."""

    variables: dict[str, str]
    group: str
    iteration: int
    from_step: str


class Finished(TypedDict, total=False):
    status: str  # completed, or archived
    result: str
    digest: str
    ended: float


class Outcome(TypedDict, total=False):
    run_folder: str
    variables: dict[str, str]
    steps: Annotated[dict[str, Finished], Ledger]
    usage: Usage


class Course(TypedDict):
    id: str
    values: dict[str, str]  # the variables so far
    folder: str
    started: int  # by the file system's clock, in nanoseconds
    next: str
    jumps: dict[str, int]
    replaced: list[str]  # steps whose files the next step archives first
    archives: int


class RunState(Start, Outcome, total=False):
    course: Course
    origin: Annotated[dict[str, Any], Ledger]


def digest(step: Step) -> str:
    """Of its text and its scripts, wherever the workflow's folder is. Blocks."""

    def plain(value: Any) -> Any:
        return value.read_bytes().hex() if value.is_file() else None

    return hashlib.sha256(json.dumps(step.model_dump(), default=plain).encode()).hexdigest()[:16]


def folder_of(plan: Plan, course: Course) -> Path:
    """The workflow may have been moved since the run began."""
    return plan.root.joinpath(*Path(course["folder"]).parts[-3:])


def values_of(plan: Plan, state: RunState) -> dict[str, str]:
    """A run keeps the values that it began with, and takes from the plan only those that were added since."""
    course = state["course"]
    return plan.groups.get(Path(course["folder"]).name, plan.variables) | course["values"] | state["variables"]


def own_config(folder: Path) -> Path | None:
    return next((path for name in (CONFIG, "step_config.json") if (path := folder / name).is_file()), None)


def new_folder(plan: Plan, id: str, group: str, iteration: int | None, about: dict[str, Any]) -> tuple[Path, int]:
    """Claim a folder that no run has had, or find the one that this run claimed before a crash."""
    runs = plan.root / "runs"
    for number in count(iteration or plan.last_iteration() or 1):
        folder = runs / f"iteration-{number}" / group
        note = folder / "run.json"
        if note.is_file() and id in note.read_text("utf-8", "replace"):
            break
        try:
            if not own_config(folder):  # else a person has made it ready
                folder.parent.mkdir(parents=True, exist_ok=iteration is not None)
                folder.mkdir()
            (folder / "execution").mkdir()
        except FileExistsError:
            continue
        save(note, {"format": FORMAT, "id": id, "group": group, **about})
        break
    return folder, note.stat().st_ctime_ns


def archive(folder: Path, steps: Sequence[str], number: int) -> None:
    """Move steps' files to `archive/<number>`. That name appears last, so a second call moves nothing new."""
    done, partial = folder / "archive" / str(number), folder / "archive" / f"{number}.partial"
    if done.exists():
        return
    for part in "execution", "logs":
        (partial / part).mkdir(parents=True, exist_ok=True)
        for source in (each for id in steps if (each := folder / part / id).exists()):
            shutil.move(source, partial / part)
    partial.rename(done)


def going_to(plan: Plan, state: RunState, target: str, also_ran: str, afresh: bool = False) -> Update:
    """A step that has run is run again only after its files, and those of the steps after it, are archived."""
    course, ids = state["course"], [step.id for step in plan.steps]
    ran = {also_ran, *(id for id, each in state["steps"].items() if each["status"] == "completed")}
    after = set(ids[ids.index(target) :]) if (afresh or target in ran) and target != END else set()
    if afresh:  # a jump may have led from the target to steps that stand before it
        ended = {id: each.get("ended", 0) for id, each in state["steps"].items() if id in ran}
        after |= {also_ran, *(id for id in ended if ended[id] > ended.get(target, inf))}
    replaced = [id for id in ids if id in after and id in ran]
    course = course | {"next": target, "replaced": replaced, "archives": course["archives"] + bool(replaced)}
    return {"course": course, "steps": {id: {"status": "archived"} for id in replaced}}


def counted(plan: Plan, step: Step, target: str, route: str | None, jumps: dict[str, int]) -> dict[str, int]:
    """The jumps so far with this one, if it is within the bounds on loops."""
    ids = [each.id for each in plan.steps]
    if target == END or (route is None and ids.index(target) == ids.index(step.id) + 1):
        return jumps
    key = f"{step.id} -> {route or target}"
    limit = MAX_PICKS if isinstance(step, Routing) else MAX_HUMAN_JUMPS if isinstance(step, HumanInput) else MAX_JUMPS
    if jumps.get(key, 0) == limit:
        raise StepError(f"it has led to {route or target!r} {limit} times, which is the limit for a loop. {AGAIN}")
    return jumps | {key: jumps.get(key, 0) + 1}


def targets(step: Step) -> list[str]:
    if isinstance(step, Routing):
        return list(dict.fromkeys(route.next_step_id for route in step.routes))
    return list(dict.fromkeys(getattr(step, "targets", None) or [step.next_step_id]))
