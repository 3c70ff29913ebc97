"""`runs`, `show` and `view`."""

from pathlib import Path
from time import localtime, strftime

from plangate import viewer
from plangate.cli.common import load_settings
from plangate.cli.output import line, note, say, say_json, usage_line, verdict_line
from plangate.cli.progress import remark
from plangate.viewer.run import Run


def _place() -> tuple[Path, str | None]:
    settings = load_settings()
    return settings.home, settings.postgres


def runs(thread: str | None, limit: int, json: bool) -> None:
    found = Run.list(*_place(), thread=thread, limit=limit)
    if json:
        return say_json(found)
    say(f"{'RUN':12}  {'STARTED':16}  {'STATUS':10}  {'THREAD':12}  TASK") if found else note("No run is recorded.")
    for run in found:
        started = strftime("%Y-%m-%d %H:%M", localtime(run["started"]))
        say(f"{run['id']:12}  {started}  {run['status']:10}  {line(run['thread_id']):12}  {line(run['task'], 60)}")
    return None


def show(id: str | None, json: bool) -> None:
    run = Run.open(id, *_place())
    if json:
        return say_json(run.to_dict())
    say(f"Run {run.id}, thread {run.root.thread_id}: {run.status}\n{run.task}\n")
    for each in run.executions:
        name, usage = each.label if each.label == each.agent else f"{each.label} ({each.agent})", each.usage
        calls = f"model calls: {usage['model_calls']}, tool calls: {usage['tool_calls']}"
        say(f"{'  ' * each.depth}{line(name)}: {each.status} in {each.seconds:.1f} s; {calls}")
    say("")
    for event in run.to_dict()["events"]:
        if text := remark(event["data"] | {"type": event["type"]}):
            say(text)
    verdict = f"{verdict_line(run.verdict)}\n" if run.verdict else ""
    return say(f"\n{run.result}\n\n{verdict}{usage_line(run.usage)}")


def view(id: str | None, export: Path | None, port: int, browser: bool) -> None:
    if export:
        return say(viewer.export(export, id, *_place()))
    return viewer.serve(id, *_place(), port=port, browser=browser, announce=say)
