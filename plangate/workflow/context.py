"""What a step is given before it starts: its dependencies, and a brief of what it must leave. All of it blocks."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from plangate.prompts import clip, data, prompt, sections
from plangate.spec.errors import InputError, StepError, ToolError, did_you_mean
from plangate.spec.plan import Conversation, Step, fill, store_of
from plangate.workflow.logs import load
from plangate.workflow.site import Site
from plangate.workspace.disk import text_of

MAX_INLINE, MAX_INLINE_TOTAL = 32_000, 96_000  # bytes
LEARNINGS = "learnings/_global/SKILL.md"


def dependencies(site: Site) -> dict[str, Path | None]:
    """Each one's file, or None if the step that makes it was passed over."""
    return {name: find(site, name) for name in site.step.dependencies}


def find(site: Site, name: str) -> Path | None:
    declaring = [step.id for step in site.plan.steps if any(_is(site, each, name) for each in step.outputs)]
    subject = f"the dependency {name!r} of {site.step.id!r}" if site.parent else f"its dependency {name!r}"
    for path in _candidates(site, name, declaring):
        if path.exists():
            try:
                return site.workspace().resolve(str(path))
            except ToolError as error:
                raise StepError(f"{subject} can't be read: {error}") from None
    if any(id in declaring or name.startswith(f"execution/{id}/") for id in site.passed_over):
        return None
    near = did_you_mean(name, {each for step in site.plan.steps for each in step.outputs} - {name})
    why = "the store has no such file" if store_of(name) else "no finished step left a file of that name"
    if (site.plan.root / name).exists():
        near = " To give it the workflow's own, list that in its additional_read_paths, in planning/step_config.json."
    raise StepError(f"{subject} is missing: {why}.{near}")


def _is(site: Site, output: str, name: str) -> bool:
    try:
        return fill(output, site.variables) == name
    except InputError:  # its name waits for a person's answer
        return False


def _candidates(site: Site, name: str, declaring: list[str]) -> Iterator[Path]:
    execution = site.run / "execution"
    if "/" in name:
        yield (site.plan.root if store_of(name) else site.run) / name
    yield from (execution / id / name for id in declaring if id in site.finished)
    if parent := site.parent:
        yield from _from_calls(site, parent.step, parent.folder, name)
        yield from (parent.folder / name, site.top.folder / name, site.top.folder / "shared" / name)
    yield site.folder / name
    finished = [step for step in site.plan.steps if step.id in site.finished]
    yield from (execution / step.id / name for step in finished)
    yield from (path for step in finished for path in _from_calls(site, step, execution / step.id, name))
    if any(map(Path(name).is_relative_to, site.step.config.read_paths)):
        yield site.plan.root / name


def _from_calls(site: Site, caller: Step, folder: Path, name: str) -> list[Path]:
    """What a step's routes and scripted items made under that name, newest first. Only a call that passed counts."""
    if not isinstance(caller, Conversation):
        return []
    makers = {f"{at}/{each.id}/calls/*": each.step for each in caller.routes for at in ("agents", "scripts/routes")}
    for item in caller.items:
        makers |= {f"scripts/items/{item.id}/calls/{call.id}": call.script for call in getattr(item, "calls", ())}
    logs, made = site.run / "logs" / folder.relative_to(site.run / "execution"), []
    for pattern, maker in makers.items():
        for call in logs.glob(pattern) if any(_is(site, each, name) for each in maker.outputs) else ():
            ended = load(call / "script.json") or load(call / "execution/execution-final-summary.json") or {}
            if ended.get("status") == "completed":
                made.append((ended["completed_at"], folder / call.relative_to(logs) / name))
    return [path for _, path in sorted(made, reverse=True)]


def brief(site: Site, is_first: bool) -> str:
    """What follows the instructions in a conversation's opening message. A route's later calls get only the place."""
    step, stores = site.step, site.stores("read", "write")
    place = prompt("step_place", id=step.id, folder=site.name_of(site.folder))
    gate = step.final_gate.model_dump_json(exclude_defaults=True) if step.final_gate else None
    if not is_first:
        return sections(place, gate and prompt("step_gate", gate=gate))
    opened = ", ".join(
        f"{store}/ ({'read and write' if step.access[store] == 'write' else 'read'})" for store in stores
    )
    aims = (
        []
        if site.parent
        else [fill(each, site.variables) for each in (site.plan.objective, site.plan.success_criteria)]
    )
    learnt = None
    with suppress(ToolError, OSError):  # closed to this step, or not yet written
        learnt = text_of(site.workspace().resolve(LEARNINGS))
    return sections(
        place,
        prompt("step_aim", aim=sections(*aims)) if any(aims) else None,
        opened and prompt("step_stores", stores=opened),
        data(clip(learnt, MAX_INLINE), LEARNINGS) if learnt else None,
        *_inlined(site),
        gate and prompt("step_gate", gate=gate),
    )


def _inlined(site: Site) -> Iterator[str]:
    room = min(MAX_INLINE_TOTAL, site.settings.context_tokens)
    for name, path in dependencies(site).items():
        if path is None:
            yield prompt("dependency_absent", name=name)
        elif (size := path.stat().st_size) <= min(MAX_INLINE, room) and (text := text_of(path)) is not None:
            room -= size
            yield data(text, site.name_of(path))
        else:
            yield prompt("dependency_by_path", path=site.name_of(path))
