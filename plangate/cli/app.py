"""The commands and their options. Each imports what it needs only when it runs, so that all start quickly."""

import sys
from pathlib import Path
from typing import Annotated, NoReturn

from typer import Argument, Option, Typer, TyperException

from plangate.cli.common import Docs, Json, Model, TeamFile, Thread, Variables, variables_of
from plangate.cli.output import EXIT, failure, note, results, say_json
from plangate.cli.stopping import leave, listen
from plangate.spec.errors import InputError, PlangateError

app = Typer(
    help="Agent teams that plan before they delegate and validate before they answer. Try `plangate demo`.",
    epilog="Exit status: 0 done, 1 failed or unapproved, 2 bad input or usage, 3 waiting for a person.",
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
Folder = Annotated[Path, Argument(metavar="FOLDER", help="The workflow's folder.")]
RunId = Annotated[str | None, Argument(metavar="RUN", help="A run's id, or its beginning. Default: the latest.")]


@app.command()
def ask(
    question: Annotated[str, Argument(metavar="QUESTION", help="The question, or - to read it from stdin.")],
    docs: Docs = None,
    team: TeamFile = None,
    thread: Thread = None,
    model: Model = None,
    json: Json = False,
) -> int:
    """Answer one question."""
    from plangate.cli import starting

    return starting.ask(sys.stdin.read() if question == "-" else question, docs, team, thread, model, json)


@app.command()
def chat(
    docs: Docs = None, team: TeamFile = None, thread: Thread = None, model: Model = None, json: Json = False
) -> int:
    """Hold a conversation, one line a turn."""
    from plangate.cli import starting

    return starting.chat(docs, team, thread, model, json)


@app.command()
def demo(json: Json = False) -> int:
    """Watch a team at work with a scripted model. Needs no key."""
    from plangate.cli.demo import play

    return play(json)


@app.command()
def init(folder: Annotated[Path, Argument(metavar="FOLDER")] = Path(), json: Json = False) -> None:
    """Start a project: a workflow, a team, and Studio's config."""
    from plangate.cli import project

    project.init(folder, json)


@app.command()
def check(folder: Folder = Path(), var: Variables = None, json: Json = False) -> None:
    """List a workflow's problems. Calls no model."""
    from plangate.cli import project

    project.check(folder, variables_of(var), json)


@app.command()
def run(
    folder: Folder = Path(),
    var: Variables = None,
    group: Annotated[str | None, Option(metavar="NAME", help="Run only this group of variables.")] = None,
    from_step: Annotated[str | None, Option("--from", metavar="STEP", help="The same as resume --from.")] = None,
    model: Model = None,
    json: Json = False,
) -> int:
    """Run a workflow into FOLDER/runs/."""
    if from_step:
        if var or group:
            raise InputError("A run keeps its variables and group. Leave out --var and --group, or --from.")
        return resume(str(folder), from_step, model=model, json=json)
    from plangate.cli import starting

    return starting.run(folder, variables_of(var), group, model, json)


@app.command()
def resume(
    target: Annotated[str | None, Argument(metavar="TARGET", help="A workflow's folder, a run or a thread.")] = None,
    from_step: Annotated[str | None, Option("--from", metavar="STEP", help="Run again from this step.")] = None,
    approve: Annotated[bool, Option("--approve", help="Allow the call, or say yes.")] = False,
    reject: Annotated[bool, Option("--reject", help="Refuse the call, or say no.")] = False,
    edit: Annotated[str | None, Option(metavar="JSON", help="Allow the call with these arguments.")] = None,
    answer: Annotated[str | None, Option(metavar="TEXT", help="The answer, or the reason for --reject.")] = None,
    id: Annotated[list[str] | None, Option("--id", metavar="ID", help="The request to answer. Repeatable.")] = None,
    model: Model = None,
    json: Json = False,
) -> int:
    """Continue the latest unfinished run, or a named one."""
    from plangate.cli import resuming
    from plangate.cli.asking import Answer

    return resuming.resume(target, from_step, Answer(approve, reject, edit, answer, id or []), model, json)


@app.command()
def runs(
    thread: Thread = None,
    limit: Annotated[int, Option(metavar="N", help="How many to list.")] = 20,
    json: Json = False,
) -> None:
    """List the runs, newest first."""
    from plangate.cli import records

    records.runs(thread, limit, json)


@app.command()
def show(run: RunId = None, json: Json = False) -> None:
    """Print what a run did."""
    from plangate.cli import records

    records.show(run, json)


@app.command()
def view(
    run: RunId = None,
    export: Annotated[Path | None, Option(metavar="FILE", help="Write one HTML file instead.")] = None,
    port: Annotated[int, Option(metavar="N", help="Default: a free one.", show_default=False)] = 0,
    browser: Annotated[bool, Option(help="Open the browser.")] = True,
) -> None:
    """Open a run in the browser."""
    from plangate.cli import records

    records.view(run, export, port, browser)


@app.command()
def restore(
    snapshot: Annotated[str | None, Argument(metavar="SNAPSHOT", help="Its id. With none, list them.")] = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Don't ask first.")] = False,
    json: Json = False,
) -> int:
    """Undo writes: bring files back to a snapshot."""
    from plangate.cli import snapshots

    return snapshots.restore(snapshot, yes, json) if snapshot else snapshots.listing(json)


@app.command("eval")
def evaluate(
    cases: Annotated[Path, Argument(metavar="CASES", help="A cases file, or `coherence` for the built-in suite.")],
    docs: Docs = None,
    team: TeamFile = None,
    model: Model = None,
    concurrency: Annotated[int, Option(metavar="N", min=1, help="How many cases run at once.")] = 4,
    langsmith: Annotated[str | None, Option(metavar="PROJECT", help="Log each case to this project.")] = None,
    json: Json = False,
) -> int:
    """Run questions against a team, and check the turns."""
    from plangate.cli import evaluate

    return evaluate.run(cases, docs, team, model, concurrency, langsmith, json)


def main() -> NoReturn:
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.reconfigure(errors="backslashreplace", line_buffering=True)  # type: ignore[union-attr]
    args = sys.argv[1:] or ["--help"]
    options = {*args[: args.index("--") if "--" in args else None]}
    if not options & {"-h", "--help"}:  # Typer prints help itself
        results()
    json = "--json" in options
    listen(json)
    try:
        leave(app(args, prog_name="plangate", standalone_mode=False) or 0)
    except TyperException as error:
        result = {"status": "invalid", "error": f"{error.format_message()}\nSee `plangate [COMMAND] --help`."}
    except (PlangateError, OSError, UnicodeError) as error:
        result = failure(error)
    note(f"Error: {result['error']}")
    if json:
        say_json(result)
    leave(EXIT.get(result["status"], 1))
