"""The one way to call a tool. Whatever the tool does, the model gets text that it can use."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from typing import Any

from langchain_core.messages import ToolCall as Requested
from langchain_core.messages import ToolMessage
from langgraph.errors import GraphBubbleUp

from plangate.models.errors import SetupError
from plangate.models.wire import clean
from plangate.prompts import prompt
from plangate.record.recorder import ToolCalled
from plangate.runtime.budget import out_of_time
from plangate.runtime.calls import Proceed, ToolCall, decorated
from plangate.runtime.scope import Decorator, Scope
from plangate.spec.errors import BudgetError, StorageError, ToolError
from plangate.spec.tool import Effect

PAGE = 24_000  # characters of a result that the model is shown at once
MAX_RESULT = 100_000_000
# Not the model's to fix, and not one agent's alone.
ENDS_THE_RUN = (SetupError, BudgetError, StorageError)


async def call_tool(
    scope: Scope,
    requested: Requested,
    run: Proceed,
    effect: Effect = "read",
    guards: Sequence[Decorator] = (),
    agent: str | None = None,
) -> ToolMessage:
    session, started, message = scope.session, time.time(), None
    name, id = requested["name"], str(requested["id"])
    call = ToolCall(agent or scope.role.name, id, name, dict(requested["args"]), effect, session.context, scope)
    try:
        text, failed = await _attempt(decorated(run, (*session.build.around_tool, *guards)), call)
        return (message := _result(call, session.build.models.redact(clean(text[:MAX_RESULT])), failed))
    except GraphBubbleUp:  # it waits for a person, and is recorded when it goes on
        started = 0
        raise
    finally:
        if started:
            outcome: Any = "cancelled" if message is None else "error" if message.status == "error" else "ok"
            shown = message.text if message else ""
            session.build.recorder.tool_call(
                ToolCalled(scope.id, session.id, call.agent, id, name, call.args, shown, outcome, started, time.time())
            )


async def _attempt(proceed: Proceed, call: ToolCall) -> tuple[str, bool]:
    clock, task = asyncio.timeout_at(call.scope.deadline), asyncio.current_task()
    try:
        async with clock:
            return str(await proceed(call)), False
    except (GraphBubbleUp, *ENDS_THE_RUN):
        raise
    except ToolError as error:
        return str(error), True
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if task and task.cancelling():
            raise
        if clock.expired():
            return f"{prompt('unknown_outcome')} Cause: {out_of_time(call.scope)}.", True
        return prompt("tool_raised", error=f"{type(error).__name__}: {error}"), True


def _result(call: ToolCall, text: str, failed: bool) -> ToolMessage:
    long = len(text) > page_size(call.scope) + 300 and "read_result" in call.scope.tools
    return ToolMessage(
        page(call.scope, text, call.id, 0) if long else text or "(no output)",
        tool_call_id=call.id,
        name=call.name,
        status="error" if failed else "success",
        artifact={"whole": text, "artifact": call.artifact} if long else call.artifact,
        additional_kwargs={"plangate": call.mark} if call.mark else {},
    )


def unknown_tool(known: Iterable[str]) -> Proceed:
    async def refuse(call: ToolCall) -> str:
        raise ToolError(prompt("unknown_tool", name=call.name, known=", ".join(known) or "none"))

    return refuse


def page_size(scope: Scope) -> int:
    return min(PAGE, scope.settings.context_tokens // 2)


def page(scope: Scope, text: str, id: str, start: int) -> str:
    end = start + page_size(scope)
    more = prompt("long_result", start=start, end=end, total=len(text), id=id) if end < len(text) else ""
    return text[start:end] + more
