"""Takes tickets as far as they can go, and reports how they ended."""

import shlex
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from plangate.cli import tickets
from plangate.cli.asking import Answer, ask_person, can_ask, describe
from plangate.cli.output import EXIT, failure, note, say, say_json, usage_line, verdict_line
from plangate.cli.progress import Progress
from plangate.cli.stopping import farewell
from plangate.cli.tickets import Ticket
from plangate.spec.errors import BusyError, InputError, PlangateError, StorageError
from plangate.spec.settings import Settings
from plangate.spec.team import Team

Result = dict[str, Any]


def drive(
    settings: Settings,
    subject: Any,
    batch: list[Ticket],
    json: bool,
    answer: Answer | None = None,
    *,
    new: bool = True,
    resumable: bool = True,
) -> int:
    """`subject` is a team or a plan. A group that fails or waits holds up no other."""
    first = batch[0]
    command = f"plangate resume {shlex.quote(first.folder or first.thread)}"
    farewell.update({"resume": command} if resumable else {})
    results: list[Result] = []
    with _checkpointer(settings) as saver:
        try:
            graph = _compile(subject, settings, saver)
            waiting = {id: each for ticket in batch for id, each in _waiting(graph.get_state(ticket.config)).items()}
            answers = answer.to(waiting) if answer else {}
            for ticket in batch:
                if batch[1:]:
                    note(f"Group {ticket.group}")
                if not new:
                    _check_latest(saver, ticket)
                results.append(_advance(graph, settings, ticket, answers))
        except (InputError, BusyError):
            for ticket in batch if new else ():
                if not _begun(saver.get_tuple(ticket.config), ticket):
                    tickets.withdraw(settings.home, ticket)
            raise
    status = max((each["status"] for each in results), key=lambda name: (0, 2, 3, 1)[EXIT.get(name, 1)])
    unfinished = [each for each in results if each["status"] == "waiting" or "error" in each]
    if json:
        whole = {"status": status, "runs": results} if first.folder else results[0]
        say_json(whole | ({"resume": command} if unfinished else {}))
    for ticket, result in zip(batch, results, strict=True):
        _report(result, json, f"plangate resume {shlex.quote(ticket.thread)}" if batch[1:] else command)
        if result not in unfinished:  # only now, so that a result that was never printed can be had again
            tickets.finish(settings.home, ticket)
    farewell.clear()
    return EXIT.get(status, 1)


@contextmanager
def _checkpointer(settings: Settings) -> Iterator[Any]:
    if not (url := settings.postgres):
        from langgraph.checkpoint.sqlite import SqliteSaver

        with tickets.database(settings.home) as connection:
            yield SqliteSaver(connection)
        return
    from plangate.record.database import Database

    Database(url).close()  # explains a missing extra, a bad URL or a server that is down, and hides the password
    import psycopg
    from langgraph.checkpoint.postgres import PostgresSaver

    try:
        with PostgresSaver.from_conn_string(url) as saver:
            # Set-up is not safe to run twice at once. It builds indexes concurrently, which would wait for a waiter.
            lock = "SELECT 1 WHERE pg_try_advisory_lock(hashtext('plangate_setup'))"
            while not saver.conn.execute(lock).fetchone():  # type: ignore[union-attr]
                time.sleep(0.05)
            saver.setup()
            saver.conn.execute("SELECT pg_advisory_unlock(hashtext('plangate_setup'))")  # type: ignore[union-attr]
            yield saver
    except psycopg.Error as error:
        raise StorageError(f"The checkpoints in Postgres can't be used: {error}") from None


def _compile(subject: Any, settings: Settings, saver: Any) -> Any:
    import plangate

    build: Any = plangate.build_graph if isinstance(subject, Team) else plangate.build_workflow
    return build(subject, settings, saver)


def _begun(state: Any, ticket: Ticket) -> bool:
    return bool(state and state.metadata and state.metadata.get("ticket") == ticket.id)


def _check_latest(saver: Any, ticket: Ticket) -> None:
    """An input must not be sent twice because an app, or another machine, has gone on with the thread."""
    config = ticket.config
    if not _begun(saver.get_tuple(config), ticket) and list(saver.list(config, filter=config["metadata"], limit=1)):
        raise InputError(f"Something else has since gone on with the thread {ticket.thread!r}, so this run can't.")


def _waiting(state: Any) -> dict[str, Any]:
    # A call that was answered keeps its interrupt until the calls beside it have ended too.
    return {each.id: each.value for task in state.tasks if not task.result for each in task.interrupts}


def _advance(graph: Any, settings: Settings, ticket: Ticket, answers: dict[str, Any]) -> Result:
    from langgraph.types import Command

    state, ending, progress = graph.get_state(ticket.config), None, Progress()
    input: Any = None if _begun(state, ticket) else ticket.input
    if input and "from_step" in input and "course" not in state.values:
        raise InputError("This run has not begun, so there is nothing to do again. Resume it without --from.")
    answers = {id: answers[id] for id in _waiting(state) if id in answers}
    while True:
        try:
            stream = graph.stream(Command(resume=answers) if answers else input, ticket.config, stream_mode="custom")
            with progress, closing(stream):
                for event in stream:
                    progress.add(event)
        except PlangateError as error:
            if isinstance(error, BusyError) or not _begun(graph.get_state(ticket.config), ticket):
                raise
            ending = failure(error)
        state = graph.get_state(ticket.config)
        if ending or not (can_ask() and (answers := ask_person(_waiting(state)))):
            return _result(state, settings, ticket) | (ending or {})


def _result(state: Any, settings: Settings, ticket: Ticket) -> Result:
    from plangate.viewer.run import Run

    values, waiting = state.values, [{"id": id, "value": value} for id, value in _waiting(state).items()]
    id = values.get("course" if ticket.folder else "turn", {}).get("id")
    usage = values.get("usage") and values["usage"] | {"cached_share": None}
    with suppress(PlangateError):  # only the record knows an unreported share from none, and a failed step's calls
        usage = Run.open(id or "", settings.home, settings.postgres).usage
    status = "waiting" if waiting else "completed"
    result = {"status": status, "run_id": id, "thread_id": ticket.thread, "usage": usage, "waiting": waiting}
    if ticket.folder:
        steps = {
            id: each.get("result") for id, each in values.get("steps", {}).items() if each["status"] == "completed"
        }
        return result | {"group": ticket.group, "run_folder": values.get("run_folder"), "steps": steps}
    result |= {name: values.get(name) for name in ("plan", "unplanned_handovers", "suggestions")}
    if state.tasks:
        return result
    verdict, structured = values.get("validation"), values.get("structured_response")
    if (verdict and not verdict.approved) or "error" in values["turn"]:
        result["status"] = "unapproved"
    result |= {"answer": str(values["messages"][-1].text), "validation": verdict and verdict.model_dump()}
    return result | ({"structured_response": structured.model_dump(mode="json")} if structured else {})


def _report(result: Result, json: bool, command: str) -> None:
    usage = result["usage"]
    if "error" in result:
        note(f"Error: {result['error']}")
        if "steps" in result or (usage and usage["output_tokens"]):
            note(f"To go on once that is fixed: {command}")
    elif result["waiting"] and not json:
        say("\n".join(f"[{each['id'][:8]}] {describe(each['value'])}" for each in result["waiting"]))
        which = " --id ID" if result["waiting"][1:] else ""
        note(f"Waiting for a person: {command}{which} (--approve | --reject | --edit JSON | --answer TEXT)")
    elif not json:
        say(result["answer"] if "answer" in result else result["run_folder"])
        verdict = f"\n{verdict_line(result['validation'])}" if "answer" in result else "Completed."
        note(f"{verdict}\n{usage_line(usage)}\nRun {result['run_id']}, thread {result['thread_id']}.")
        for question in result.get("suggestions") or ():
            note(f"You could ask: {question}")
