"""`ask`, `chat` and `run`. Each stores its ticket before it imports the engine, which takes a second."""

import sys
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from plangate.cli import tickets
from plangate.cli.asking import can_ask, read
from plangate.cli.common import load_settings, load_team
from plangate.cli.driving import drive
from plangate.cli.output import note
from plangate.cli.tickets import Ticket, new_id
from plangate.spec.errors import InputError, did_you_mean
from plangate.spec.settings import Settings


def ticket(settings: Settings, options: dict[str, Any], thread: str | None, input: Any, **fields: Any) -> Ticket:
    needs = [name for name in ("base_url", "database_url") if getattr(settings, name)]
    fields |= {name: str(each.expanduser().absolute()) for name, each in fields.items() if isinstance(each, Path)}
    if thread is not None and not (thread.strip() and thread.isprintable()):
        raise InputError(f"--thread takes printable text, not {thread!r}.")
    return Ticket(thread or new_id(), input, settings.model, options, needs, str(Path.cwd()), **fields)


def ask(question: str, docs: Path | None, file: Path | None, thread: str | None, model: str | None, json: bool) -> int:
    if not question.strip():
        raise InputError("The question is empty.")
    settings, team = load_settings(model=model), load_team(file, docs)
    turn = ticket(settings, {"model": model}, thread, _message(question), team=file, docs=docs)
    tickets.store(settings.home, [turn])
    return drive(settings, team, [turn], json)


def chat(docs: Path | None, file: Path | None, thread: str | None, model: str | None, json: bool) -> int:
    unset = "suggestions" not in load_settings(model=model).model_fields_set
    options: dict[str, Any] = {"model": model, "suggestions": unset or None}
    settings, team, thread, status = load_settings(**options), load_team(file, docs), thread or new_id(), 0
    note(f"Thread {thread}. /quit or Ctrl-D ends the chat, and --thread continues it.")
    if can_ask():
        with suppress(ImportError):
            import readline  # noqa: F401 (gives `input` line editing)
    while (said := read("> " if sys.stdin.isatty() else "")) not in (None, "/quit", "/exit"):
        if said:
            turn = ticket(settings, options, thread, _message(said), team=file, docs=docs)
            tickets.store(settings.home, [turn])
            if (ended := drive(settings, team, [turn], json)) in (2, 3):  # a further message would drop what waits
                return ended
            status = max(status, ended)
    return status


def _message(text: str) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": text}]}


def run(folder: Path, variables: dict[str, str], group: str | None, model: str | None, json: bool) -> int:
    from plangate.spec.plan import load_plan

    plan, settings = load_plan(folder, variables), load_settings(model=model)
    if group is not None and group not in plan.groups:
        known = did_you_mean(group, plan.groups) or f" The enabled groups are: {', '.join(plan.groups)}."
        raise InputError(f"No enabled group is called {group!r}.{known}")
    groups = [group] if group else list(plan.groups)
    iteration = _claim_iteration(plan.root / "runs", plan.last_iteration()) if groups[1:] else None
    start = {"variables": variables, "iteration": iteration}
    shared = {"folder": folder.resolve(), "variables": variables, "batch": new_id()}
    batch = [ticket(settings, {"model": model}, None, start | {"group": each}, group=each, **shared) for each in groups]
    tickets.store(settings.home, batch)
    return drive(settings, plan, batch, json)


def _claim_iteration(runs: Path, after: int) -> int:
    for number in count(after + 1):
        with suppress(FileExistsError):
            (runs / f"iteration-{number}").mkdir(parents=True)
            break
    return number
