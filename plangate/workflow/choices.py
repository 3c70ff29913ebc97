"""The steps that choose the way on, from a file or from a person's answer. They call no model."""

import asyncio
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from langgraph.types import interrupt

from plangate.runtime.scope import Scope
from plangate.spec.errors import InputError, StepError
from plangate.spec.plan import Choice, HumanInput, Routing
from plangate.workflow.context import dependencies, find
from plangate.workflow.logs import save, when
from plangate.workflow.site import Site

T = TypeVar("T")
SELECTION = "route_selection.json"


async def route(scope: Scope, site: Site, step: Routing) -> Choice:
    if file := await asyncio.to_thread(_selection_file, site, step):
        source = site.name_of(file)
        try:
            choice = step.select(json.loads(await asyncio.to_thread(file.read_bytes)))
        except (ValueError, RecursionError, OSError) as error:
            raise StepError(f"{source}: {error}") from None
    elif step.ask_human:
        options = [each.id for each in step.routes]
        choice, source = _ask(step, "multiple_choice", options, lambda answer: step.choice(str(answer))), "human"
    elif step.default_route_id:
        choice, source = step.choice(step.default_route_id), "default"
    else:
        raise StepError(f"nothing picks a route. Give it a {SELECTION}, a route_source_file or a default_route_id.")
    chosen = {"route_id": choice.id, "next_step_id": choice.next_step_id, "source": source}
    record = site.labels | chosen | {"timestamp": when()}
    await asyncio.to_thread(save, site.logs / "routing.json", record)
    await asyncio.to_thread(_leave, site, record)
    scope.emit("route_chosen", step_id=step.id, **chosen)
    return choice


def _selection_file(site: Site, step: Routing) -> Path | None:
    if (own := site.folder / SELECTION).is_file():
        return own
    if step.source_file and (file := find(site, step.source_file)):
        return file
    return next((path for name, path in dependencies(site).items() if path and Path(name).name == SELECTION), None)


async def ask_person(site: Site, step: HumanInput) -> tuple[str, str]:
    """The response, and the next step's id."""
    response, target = _ask(step, step.response_type, list(step.options), step.answer)
    record: dict[str, Any] = {"question": step.question, "response": response, "response_type": step.response_type}
    record |= site.labels | {"timestamp": when(), "next_step_id": target}
    record |= {"options": step.options} if step.options else {}
    await asyncio.to_thread(_leave, site, record)
    return response, target


def _leave(site: Site, record: dict[str, Any]) -> None:
    for name in site.step.outputs:
        save(site.workspace().resolve(name, write=True), record)


def _ask(step: Routing | HumanInput, kind: str, options: list[str], read: Callable[[Any], T]) -> T:
    question = {"step_id": step.id, "question": step.question, "response_type": kind, "options": options}
    while True:
        answer = interrupt(question)
        try:
            return read(answer)
        except InputError as error:
            question = question | {"problem": str(error)}
