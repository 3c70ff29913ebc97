"""What a step is given before it starts: its dependencies, and a brief of what it must leave. All of it blocks."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from plangate.prompts import clip, data, prompt, sections
from plangate.spec.errors import InputError, StepError, ToolError, did_you_mean
from plangate.spec.plan import Conversation, fill, store_of
from plangate.workflow.site import Site
from plangate.workspace.disk import text_of

MAX_INLINE, MAX_INLINE_TOTAL = 32_000, 96_000  # bytes
LEARNINGS = "learnings/_global/SKILL.md"


def dependencies(site: Site) -> dict[str, Path | None]:
    """Each one's file, or None if the step that makes it was passed over."""
    return {name: find(site, name) for name in site.step.dependencies}


def find(site: Site, name: str) -> Path | None:
    declaring = [step.id for step in site.plan.steps if any(_is(site, each, name) for each in step.outputs)]
    for path in _candidates(site, name, declaring):
        if path.exists():
            try:
                return site.workspace().resolve(str(path))
            except ToolError as error:
                raise StepError(f"its dependency {name!r} can't be read: {error}") from None
    if any(id in declaring or name.startswith(f"execution/{id}/") for id in site.passed_over):
        return None
    near = did_you_mean(name, {each for step in site.plan.steps for each in step.outputs} - {name})
    why = "the store has no such file" if store_of(name) else "no finished step left a file of that name"
    raise StepError(f"its dependency {name!r} is missing: {why}.{near}")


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
        assert isinstance(parent.step, Conversation)
        for route in (route for route in parent.step.routes if name in route.step.outputs):
            calls = [
                *parent.folder.glob(f"agents/{route.id}/calls/*"),
                *parent.folder.glob(f"scripts/routes/{route.id}/calls/*"),
            ]
            made = [each / name for each in calls if (each / name).exists()]
            yield from sorted(made, key=lambda each: -each.stat().st_mtime_ns)
        yield from (parent.folder / name, site.top.folder / name, site.top.folder / "shared" / name)
    yield site.folder / name
    yield from (execution / step.id / name for step in site.plan.steps if step.id in site.finished)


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
