"""Runs cases side by side, each as a turn of its own."""

import asyncio
import time
import unicodedata
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage

from plangate.evaluation.cases import Case
from plangate.graph.root import Root
from plangate.graph.team import build_graph, roles_of
from plangate.models.errors import SetupError
from plangate.runtime.calls import ModelCall, Proceed, ToolCall
from plangate.runtime.messages import is_reply, mark_of
from plangate.runtime.state import NO_USAGE, Usage, add_usage
from plangate.spec.errors import InputError, PlangateError, did_you_mean
from plangate.spec.settings import Settings
from plangate.spec.team import Team
from plangate.tools.toolbox import RESERVED

FORMAT = 1
AFFINITY = "plangate-eval"  # the same for every case and every run, so that a rerun finds its prompts cached


@dataclass
class Result:
    name: str
    passed: bool = False
    failures: list[str] = field(default_factory=list)
    reply: str = ""
    calls: list[str] = field(default_factory=list)
    delegates: list[str] = field(default_factory=list)
    repairs: int = 0
    unplanned_handovers: int = 0
    usage: Usage = field(default_factory=NO_USAGE.copy)
    seconds: float = 0


Around = Callable[[Case, Callable[[], Awaitable[Result]]], Awaitable[Result]]
_current: ContextVar[tuple[Case, Result]] = ContextVar("case")


async def evaluate(
    team: Team,
    cases: Sequence[Case],
    settings: Settings | None = None,
    *,
    concurrency: int = 4,
    around: Around = lambda _, run: run(),
) -> dict[str, Any]:
    """The report, as plain data. An error that every case would meet, such as a wrong key, is raised."""
    reports_cache = False

    async def watched(call: ModelCall, proceed: Proceed) -> Any:
        nonlocal reports_cache
        reply = await proceed(call)
        reports_cache |= "cache_read" in (reply.usage_metadata or {}).get("input_token_details", {})
        return reply

    graph = build_graph(team, settings, around_model=[_drafted, watched], around_tool=[_noted])
    _check_names(team, cases)
    slots, started = asyncio.Semaphore(concurrency), time.monotonic()

    async def one(case: Case) -> Result:
        async with slots:
            return await around(case, partial(_run, graph, case))

    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(one(case)) for case in cases]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    results = [task.result() for task in tasks]
    usage, passed = add_usage(*(each.usage for each in results)), sum(each.passed for each in results)
    return {
        "format": FORMAT,
        "model": graph.kind.build.settings.model,
        "passed": passed,
        "total": len(results),
        "pass_rate": passed / (len(results) or 1),
        "repairs": sum(each.repairs for each in results),
        "unplanned_handovers": sum(each.unplanned_handovers for each in results),
        "usage": usage,
        "cached_share": usage["cached_tokens"] / (usage["input_tokens"] or 1) if reports_cache else None,
        "seconds": time.monotonic() - started,
        "cases": [asdict(each) for each in results],
    }


def _check_names(team: Team, cases: Sequence[Case]) -> None:
    """A misspelt name in `never_calls` would always pass. A server's tools are not known before it starts."""
    roles = roles_of(team)
    tools = RESERVED.union(*(role.tools for role in roles.values()))
    has_servers = any(role.more_tools for role in roles.values())
    for number, case in enumerate(cases):
        called = [] if has_servers else case.calls + case.never_calls
        for kind, names, known in ("specialist", case.delegates, set(roles)), ("tool", called, tools):
            for name in sorted({*names} - known):
                raise InputError(f"cases[{number}]: the team has no {kind} {name!r}.{did_you_mean(name, known)}")


async def _drafted(call: ModelCall, proceed: Proceed) -> Any:
    draft = _current.get()[0].draft
    return AIMessage(draft) if draft and call.purpose == "agent" else await proceed(call)


async def _noted(call: ToolCall, proceed: Proceed) -> Any:
    if call.agent != "critic":
        _current.get()[1].calls.append(call.name)
    return await proceed(call)


async def _run(graph: Root, case: Case) -> Result:
    result, state, started = Result(case.name or case.question), dict[str, Any](), time.monotonic()
    _current.set((case, result))
    request = {"messages": [("user", case.question)], "page": case.page}
    stream = graph.astream(request, {"configurable": {"thread_id": AFFINITY}}, stream_mode=["custom", "values"])
    try:
        async with aclosing(stream):
            async for mode, item in stream:
                if mode == "values":
                    state |= item
                    if case.draft and state.get("validation"):  # a draft is judged once, and never repaired
                        break
                elif isinstance(item, dict):
                    _observe(item, result)
        result.reply = next((str(each.text) for each in state["messages"][-1:] if is_reply(each)), "")
        result.failures += _failures(case, result, state)
    except (SetupError, InputError):
        raise
    except PlangateError as error:
        result.failures.append(f"the turn failed: {error}")
    result.usage, result.seconds = add_usage(state.get("usage")), time.monotonic() - started
    result.passed = not result.failures
    return result


def _observe(event: dict[str, Any], result: Result) -> None:
    match event:
        case {"type": "verdict", "repairs": repairs}:
            result.repairs = repairs
        case {"type": "handover_refused"}:
            result.unplanned_handovers += 1
        case {"type": "agent", "status": "completed", "route_id": name}:
            result.delegates.append(name)


def _failures(case: Case, result: Result, state: dict[str, Any]) -> Iterator[str]:
    verdict, reply = state.get("validation"), _folded(result.reply)
    if "__interrupt__" in state:
        yield "the turn waits for a person"
    elif mark_of(state["messages"][-1]) == "partial":
        yield f"the turn stopped early: {result.reply}"
    elif verdict is None:
        yield from ["no verdict was given"] if case.draft or not case.approved else ()
    elif not verdict.validated:
        yield verdict.feedback
    elif verdict.approved != case.approved:
        yield "approved, but should have been rejected" if verdict.approved else f"rejected: {verdict.feedback}"
    if case.plan is not None and case.plan != bool(state.get("plan")):
        yield "wrote no plan" if case.plan else "wrote a plan where none was needed"
    if case.plan is not None and result.unplanned_handovers:
        yield "handed work over without a plan for it"
    yield from (f"{each} completed no task" for each in case.delegates if each not in result.delegates)
    yield from (f"did not call {each}" for each in case.calls if each not in result.calls)
    yield from (f"called {each}" for each in case.never_calls if each in result.calls)
    yield from (f"the reply lacks {each!r}" for each in case.contains if _folded(each) not in reply)
    yield from (f"the reply holds {each!r}" for each in case.excludes if _folded(each) in reply)
    if case.matches and not case.matches.search(result.reply):
        yield f"the reply does not match {case.matches.pattern}"


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("’", "'").split())
