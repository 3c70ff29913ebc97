"""`resume`: find the run, and set things up as they were when it started."""

import os
from contextlib import suppress
from dataclasses import replace
from json import loads
from pathlib import Path

from plangate.cli import tickets
from plangate.cli.asking import Answer
from plangate.cli.common import load_settings, load_team
from plangate.cli.driving import drive
from plangate.cli.tickets import Ticket, new_id
from plangate.spec.errors import InputError
from plangate.spec.plan import load_plan
from plangate.spec.settings import Settings

Found = list[tuple[Ticket, bool]]


def resume(target: str | None, from_step: str | None, answer: Answer, model: str | None, json: bool) -> int:
    if from_step and answer:
        raise InputError("--from drops what waits for an answer, so give one or the other.")
    home, found = _find(load_settings(), target)
    found = [(each, finished) for each, finished in found if each.folder or not from_step]
    unfinished = [each for each, finished in found if not finished]
    # A named run that has finished gives its result again.
    pool = [each for each, _ in found] if from_step or (target and not unfinished) else unfinished
    if not pool:
        raise InputError(f"No {'workflow' if from_step else 'unfinished'} run is stored in {home}.")
    first, batch = pool[0], [each for each in reversed(pool) if each.batch == pool[0].batch]
    with suppress(OSError):
        os.chdir(first.cwd)  # for its .env, and for tools that use relative paths
    settings = _settings(first, home, model)
    if first.folder:
        subject: object = load_plan(first.folder, first.variables)
        if from_step:
            batch = [replace(each, id=new_id(), input={"from_step": from_step}) for each in batch]
    else:
        subject = load_team(*(Path(each) if each else None for each in (first.team, first.docs)))
    if model:
        batch = [replace(each, model=model, options=each.options | {"model": model}) for each in batch]
    if model or from_step:
        tickets.store(home, batch)
    return drive(settings, subject, batch, json, answer, new=bool(from_step))


def _settings(ticket: Ticket, home: Path, model: str | None) -> Settings:
    settings = load_settings(**ticket.options | {"home": home} | ({"model": model} if model else {}))
    for name in ticket.needs:
        # Without them, the conversation would go to another provider, or the run would start all over.
        if not getattr(settings, name) and not (model and name == "base_url"):
            raise InputError(f"This run was started with PLANGATE_{name.upper()} set. Set it again.")
    if "model" not in settings.model_fields_set:
        settings.model = ticket.model
    if "database_url" not in ticket.needs:
        settings.database_url = None
    return settings


def _find(settings: Settings, target: str | None) -> tuple[Path, Found]:
    """The tickets that the target may mean, newest first, and their home."""
    home, found = settings.home, tickets.stored(settings.home)
    if target is None:
        return home, found
    if on_thread := [each for each in found if each[0].thread == target]:
        return home, on_thread
    if os.path.exists(target):  # noqa: PTH110 (Path.exists raises on a name that is too long)
        return _in_folder(Path(target).resolve(), home)
    from plangate.viewer.run import Run

    run = Run.open(target, home, settings.postgres).root
    if run.kind == "turn" and not Run.list(home, settings.postgres, thread=run.thread_id)[0]["id"] == run.id:
        raise InputError(f"The thread {run.thread_id!r} has had a later turn, so this one can't go on.")
    if on_thread := [each for each in found if each[0].thread == run.thread_id]:
        return home, on_thread
    raise InputError(f"The run {run.id} was not started by `plangate ask`, `chat` or `run` with the home {home}.")


def _in_folder(folder: Path, home: Path) -> tuple[Path, Found]:
    """`folder` is a workflow's, an iteration's or one run's. Each run's folder names its thread and its home."""
    files = [each for pattern in ("", "*/", "runs/*/*/") for each in folder.glob(f"{pattern}run.json")]
    homes, roots = {home: Found()}, dict[str, str]()
    for file in sorted(files, key=lambda each: -each.stat().st_mtime_ns):
        with suppress(ValueError, KeyError, TypeError, IndexError):  # a step may have written a file of that name
            about, root = loads(file.read_bytes()), file.parents[3]
            homes.setdefault(Path(about["home"]), [])
            roots[about["thread_id"]] = str(root) if (root / "planning").is_dir() else ""
    for each, found in homes.items():
        for ticket, finished in tickets.stored(each):
            if ticket.thread in roots or ticket.folder == str(folder):  # the workflow may have been moved since
                found.append((replace(ticket, folder=roots.get(ticket.thread) or ticket.folder), finished))
    if not any(homes.values()):
        raise InputError(f"No run of {folder} is stored in {' or '.join(map(str, homes))}. `plangate run` starts one.")
    return min((each for each in homes.items() if each[1]), key=lambda each: all(done for _, done in each[1]))
