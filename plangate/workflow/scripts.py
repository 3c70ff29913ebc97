"""Runs a script as a step, as an item or as a route."""

import asyncio
import os
import re
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from plangate.prompts import clip, prompt, sections
from plangate.runtime.scope import Scope
from plangate.spec.errors import InputError, StepError, ToolError
from plangate.spec.plan import Script
from plangate.workflow.context import dependencies
from plangate.workflow.gate import failures
from plangate.workflow.logs import load, save, when
from plangate.workflow.site import Site
from plangate.workspace.disk import text_of
from plangate.workspace.snapshots import Change

SHOWN = 4000  # characters of its output
DB_REFUSED = r"DB_PATH|readonly database|unable to open database|Permission denied.*\bdb/"
CONFINED = "A script may write in STEP_OUTPUT_DIR and its stores, and read its additional_read_paths too."


async def run_script(
    scope: Scope, site: Site, parameters: Mapping[str, Any], delegation: Mapping[str, str] = {}
) -> str:
    """Its result. One that passed is never run again; a route that was cut off is left to the model that called it."""
    script, log = site.step, site.logs / "script.json"
    assert isinstance(script, Script)
    earlier = await asyncio.to_thread(load, log) or {}
    if earlier.get("status") == "completed":
        return str(earlier["result"])
    if earlier and delegation:
        raise StepError(earlier.get("error") or prompt("unknown_outcome"))
    if earlier.get("status") == "running" and "snapshot" in earlier:
        await asyncio.to_thread(_refuse_to_repeat, site, log, earlier)
    arguments = await asyncio.to_thread(_prepare, site, script)
    entry: dict[str, Any] = site.labels | {"status": "running", "started_at": when(), "parameters": parameters}
    if site.stores("write"):
        label = f"before the script {script.id} ({scope.id})"
        entry["snapshot"] = await asyncio.to_thread(site.snapshots().take, label)
        scope.emit("snapshot", id=entry["snapshot"], label=label)
    await asyncio.to_thread(save, log, entry)
    try:
        entry["output"] = await _run(scope, site, script, arguments, parameters, delegation)
        if script.final_gate and (problems := await failures(scope, site, script.final_gate)):
            raise StepError(f"the script {script.id!r} ended well, but its files don't pass the gate:\n{problems}")
    except StepError as error:
        await asyncio.to_thread(save, log, entry | {"status": "failed", "error": str(error), "completed_at": when()})
        raise
    result = await asyncio.to_thread(_result, site, entry["output"])
    await asyncio.to_thread(save, log, entry | {"status": "completed", "result": result, "completed_at": when()})
    return result


def _refuse_to_repeat(site: Site, log: Path, entry: dict[str, Any]) -> None:
    """A script that was cut off is simply run again, unless its stores have changed. Then a person decides, once."""
    stores = [(site.plan.root / store).resolve() for store in site.stores("write")]
    try:
        changes = site.snapshots().changes(entry["snapshot"])
    except InputError:  # the snapshot is gone, or the step's stores are no longer the same
        changes = [Change("revert", store / "*") for store in stores]
    if changed := [each.path for each in changes if any(store in each.path.parents for store in stores)]:
        error = (
            f"the script {site.step.id!r} was cut off, and {site.name_of(changed[0])} has changed since it started. "
            f"Resume to run it again on top of that, or first undo the change: plangate restore {entry['snapshot']}"
        )
        save(log, entry | {"status": "failed", "error": error})
        raise StepError(error)


def _prepare(site: Site, script: Script) -> list[str]:
    """Empty the output folder, and return the script's arguments."""
    found = dependencies(site)
    with site.opened(site.folder) as folder:
        for each in list(os.scandir(folder)):
            path = site.folder.resolve() / each.name
            if each.name != "code" and not any(needed and needed.is_relative_to(path) for needed in found.values()):
                (shutil.rmtree if each.is_dir(follow_symlinks=False) else os.unlink)(each.name, dir_fd=folder)
        if not script.runs_in_own_folder:
            with suppress(FileExistsError):
                os.mkdir("code", dir_fd=folder)
    return [str(path or site.folder / name) for name, path in found.items()]


async def _run(
    scope: Scope, site: Site, script: Script, arguments: list[str], given: Mapping[str, Any], env: Mapping[str, str]
) -> str:
    limit, workspace = scope.settings.command_timeout, await asyncio.to_thread(site.workspace, [script.path.parent])
    try:
        ended = await workspace.run(
            [sys.executable, "-B", str(script.path), *arguments],
            timeout=limit,
            cwd=script.path.parent if script.runs_in_own_folder else site.folder / "code",
            env={**env, "STEP_PARAMS_JSON": orjson.dumps(given).decode()},
        )
    except ToolError as error:
        raise StepError(f"the script {script.id!r} could not start: {error}") from None
    output = scope.session.build.models.redact(ended.output)
    if ended.exit_code == 0:
        return output
    why = f"ran past {limit:g} s (PLANGATE_COMMAND_TIMEOUT)" if ended.timed_out else "printed too much"
    why = why if ended.exit_code is None else f"exited with code {ended.exit_code}"
    closed = {store.name: hint for store, hint in workspace.hints.items() if store.name not in site.stores("write")}
    signs = {store: rf"Permission denied.*\b{store}/" for store in closed} | {"db": DB_REFUSED}
    hint = next((hint for store, hint in closed.items() if re.search(signs[store], output)), "")
    hint = hint or (CONFINED if workspace.confined and "Permission denied" in output else "")
    raise StepError(sections(f"the script {site.name_of(script.path)} {why}.", output[-SHOWN:].strip(), hint))


def _result(site: Site, output: str) -> str:
    returned = text_of(site.locate("route_result.json"))
    said = clip(returned, 8 * SHOWN) if returned else clip(output.strip(), SHOWN)
    return sections(said or f"The script {site.step.id} ran.", outputs_of(site))


def outputs_of(site: Site) -> str:
    """Where a call's files are, for the agent that made the call."""
    if not site.parent:
        return ""
    named = [*site.step.outputs, *(rule.name for rule in site.step.validation_schema.files)]
    own = sorted(each for each in site.folder.glob("*") if each.is_file())[:20]
    paths = dict.fromkeys([*(path for name in named if (path := site.locate(name)).exists()), *own])
    return prompt("call_outputs", paths=", ".join(map(site.name_of, paths))) if paths else ""
