"""plangate eval."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from plangate.cli.common import load_settings, load_team
from plangate.cli.output import line, note, say, say_json, usage_line
from plangate.evaluation import coherence
from plangate.evaluation.cases import Case, load_cases
from plangate.evaluation.run import Result, evaluate
from plangate.evaluation.tracing import logged
from plangate.spec.errors import InputError


def run(
    file: Path, docs: Path | None, team: Path | None, model: str | None, at_once: int, project: str | None, json: bool
) -> int:
    built_in = file == Path("coherence")
    if built_in and (team or docs):
        raise InputError("The coherence suite has its own team and documents. Leave out --team and --docs.")
    cases = load_cases(coherence.CASES if built_in else file.expanduser())
    members = coherence.TEAM if built_in else load_team(team, docs)
    settings = load_settings(model=model, **(coherence.SETTINGS if built_in else {}))
    with logged(project, note) if project else nullcontext() as log:

        async def around(case: Case, run: Callable[[], Awaitable[Result]]) -> Result:
            result = await (log(case, run) if log else run())
            note(f"{'pass' if result.passed else 'FAIL'} {line(result.name)} ({result.seconds:.1f} s)")
            return result

        report = asyncio.run(evaluate(members, cases, settings, concurrency=at_once, around=around))
        status = int(report["passed"] < report["total"])
        if json:
            say_json({"status": "failed" if status else "completed"} | report)
        else:
            _print(report)
    return status


def _print(report: dict[str, Any]) -> None:
    for case in report["cases"]:
        if not case["passed"]:
            say("\n  ".join([f"FAIL {line(case['name'])}", *(line(each, 300) for each in case["failures"])]))
    say(f"{report['model']} passed {report['passed']} of {report['total']} ({report['pass_rate']:.0%}).")
    say("Repairs: {repairs}. Unplanned handovers: {unplanned_handovers}. Time: {seconds:.1f} s.".format_map(report))
    say(usage_line(report["usage"] | {"cached_share": report["cached_share"]}))
