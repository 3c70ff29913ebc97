"""What stops an agent, and what stops a whole run."""

import asyncio
from collections.abc import Sequence
from typing import Any

from langchain_core.messages import BaseMessage

from plangate.runtime.calls import ModelCall, Proceed
from plangate.runtime.history import tokens_of
from plangate.runtime.messages import exchanges
from plangate.runtime.scope import Scope
from plangate.runtime.state import State
from plangate.spec.errors import BudgetError, InputError

MAX_ROUNDS = 64
MAX_STUMBLES = 3
WARN_AT, STOP_AT = 3, 6  # rounds of tool calls in a row that bring nothing new


def spent(scope: Scope, state: State) -> str | None:
    """Why this agent may make no further model call. Only its own calls count, so no child can starve another."""
    turn, whose = state["turn"], "child" if scope.depth else "turn"
    calls = scope.job.max_calls or getattr(scope.settings, f"max_{whose}_calls")
    tokens = getattr(scope.settings, f"max_{whose}_tokens")
    if turn.get("calls", 0) >= calls:
        return f"the budget of {calls} model calls is spent (max_{whose}_calls)"
    if turn.get("tokens", 0) >= tokens:
        return f"the budget of {tokens:,} tokens is spent (max_{whose}_tokens)"
    if asyncio.get_running_loop().time() >= scope.deadline:
        return out_of_time(scope)
    if turn.get("stumbles", 0) > MAX_STUMBLES:
        return f"the model gave {MAX_STUMBLES + 1} replies in a row that were empty, cut off or malformed"
    if stale_rounds(scope, state) >= STOP_AT:
        return "the agent kept repeating the same calls"
    return None


def out_of_time(scope: Scope) -> str:
    name = f"max_{'child' if scope.depth else 'turn'}_seconds"
    return f"the time budget of {getattr(scope.settings, name):g} s is spent ({name})"


def stale_rounds(scope: Scope, state: State) -> int:
    """How many of the latest rounds held only calls that had been made before, with the same results."""
    messages, start = state["messages"], state["turn"]["item_start"]
    seen, position, stale = scope.memo.get(("repeats", start)) or (set(), start, 0)
    for round in _rounds(messages[position:]):
        pairs = {hash((call["name"], repr(call["args"]), result.text)) for call, result in exchanges(round)}
        if pairs:
            stale = stale + 1 if pairs <= seen else 0
            seen |= pairs
    scope.memo["repeats", start] = seen, len(messages), stale
    return int(stale)


def _rounds(messages: Sequence[BaseMessage]) -> list[Sequence[BaseMessage]]:
    starts = [index for index, message in enumerate(messages) if message.type == "ai"]
    return [messages[a:b] for a, b in zip(starts, [*starts[1:], None], strict=False)]


async def within_cap(call: ModelCall, proceed: Proceed) -> Any:
    """Stop the whole run at its cap. Calls in flight end and are kept, so a resumed run pays for none twice."""
    session, settings = call.scope.session, call.scope.settings
    if not (settings.max_run_tokens or settings.max_run_cost):
        return await proceed(call)
    await session.once("spent", lambda: _load_spent(call.scope))
    name = call.model_name
    if settings.max_run_cost and name not in settings.prices:
        raise InputError(f"max_run_cost is set, but `prices` has no entry for the model {name!r}.")
    tokens = sum(sent + received for sent, _, received in session.spent.values())
    if settings.max_run_tokens and tokens >= settings.max_run_tokens:
        raise BudgetError(f"The run has used {tokens:,} tokens. Raise PLANGATE_MAX_RUN_TOKENS, then resume.")
    if settings.max_run_cost and (cost := _cost(call.scope)) >= settings.max_run_cost:
        raise BudgetError(f"The run has cost {cost:.4g}. Raise PLANGATE_MAX_RUN_COST, then resume.")
    reply = await proceed(call)
    usage = reply.usage_metadata or {"input_tokens": tokens_of(call.messages), "output_tokens": tokens_of([reply])}
    counts = usage["input_tokens"], usage.get("input_token_details", {}).get("cache_read", 0), usage["output_tokens"]
    session.spent[name] = [a + b for a, b in zip(session.spent.get(name, (0, 0, 0)), counts, strict=True)]
    return reply


async def _load_spent(scope: Scope) -> None:
    session = scope.session
    if session.resumed:
        session.spent = {
            name: list(counts) for name, counts in (await session.build.recorder.spent(session.id)).items()
        }


def _cost(scope: Scope) -> float:
    total = 0.0
    for name, (sent, cached, received) in scope.session.spent.items():
        if price := scope.settings.prices.get(name):
            cached_price = price.input if price.cached is None else price.cached
            total += (sent - cached) * price.input + cached * cached_price + received * price.output
    return total / 1e6
