"""Calls the agent's model once."""

import asyncio

from langchain_core.messages import AIMessage, BaseMessage

from plangate.children.reports import delivered, progress
from plangate.models.errors import TooLongError
from plangate.prompts import prompt, sections
from plangate.runtime.budget import MAX_ROUNDS, WARN_AT, out_of_time, spent, stale_rounds
from plangate.runtime.history import request_tokens, visible
from plangate.runtime.messages import is_reply, mark_of, marked, notice
from plangate.runtime.model_call import call_model
from plangate.runtime.replies import mended
from plangate.runtime.scope import Scope
from plangate.runtime.state import State, Update
from plangate.runtime.summary import FULL, summarise
from plangate.spec.verdict import not_validated
from plangate.tools.delegation import HANDOVERS, PLAN


async def orchestrator(scope: Scope, state: State) -> Update:
    turn = state["turn"].copy()
    if reason := spent(scope, state):
        return await _stop_early(scope, state, reason)
    repeating = state["messages"][-1].type == "tool" and stale_rounds(scope, state) == WARN_AT
    added: list[BaseMessage] = [notice(prompt("repeating"))] if repeating else []
    try:
        async with asyncio.timeout_at(scope.deadline) as clock:
            reply = await _ask(scope, state, added)
    except TimeoutError:
        if not clock.expired():
            raise
        return await _stop_early(scope, state, out_of_time(scope))
    if turn.get("rounds", 0) >= MAX_ROUNDS and any(call["name"] in (PLAN, *HANDOVERS) for call in reply.tool_calls):
        return await _stop_early(scope, state, f"the limit of {MAX_ROUNDS} rounds of sub-agents is reached")
    said, stumbled = mended(scope, reply, state["messages"])
    turn["calls"] = turn.get("calls", 0) + 1
    turn["tokens"] = turn.get("tokens", 0) + (reply.usage_metadata["total_tokens"] if reply.usage_metadata else 0)
    turn["stumbles"] = turn.get("stumbles", 0) + 1 if stumbled else 0
    if is_reply(said[-1]) and turn.get("open"):
        said[-1] = marked(said[-1], "interim")
    elif is_reply(said[-1]):
        interim = [each for each in state["messages"][turn["item_start"] :] if mark_of(each) == "interim"]
        if failure := scope.job.failure("\n".join(each.text for each in [*interim, said[-1]])):
            turn["error"] = failure
        scope.result = "completed", str(said[-1].text)
    return {"messages": added + said, "turn": turn}


async def _ask(scope: Scope, state: State, added: list[BaseMessage]) -> AIMessage:
    """A summary, if one is needed, joins `added`."""

    async def ask() -> AIMessage:
        messages = visible([*state["messages"], *added])
        return await call_model(scope, "agent", scope.model, scope.system, messages, scope.offered)

    limit, size = scope.settings.context_tokens, request_tokens(scope, state["messages"])
    if size > limit * FULL and (summary := await summarise(scope, state, limit)):
        added.insert(0, summary)
    try:
        return await ask()
    except TooLongError:
        if (summary := await summarise(scope, state, min(limit, size) // 2)) is None:
            raise
        added[:] = [summary]
        return await ask()


async def _stop_early(scope: Scope, state: State, reason: str) -> Update:
    """The runtime writes the partial report, so it costs no further call."""
    turn, update, reports = state["turn"], Update(), None
    if turn.get("open"):
        await scope.nursery.stop(turn["open"], prompt("stopped"))
        update = delivered(scope, state)
        reports = update["messages"][0].text.partition("\n")[2]
    error = prompt("partial", reason=reason)
    report = marked(AIMessage(sections(error, progress(state), reports)), "partial")
    if thinker := next((each for each in state["messages"] if "reasoning_content" in each.additional_kwargs), None):
        report.additional_kwargs["reasoning_content"] = error  # its endpoint may want some with every reply
        report.response_metadata = {
            "reasoning_field": thinker.response_metadata.get("reasoning_field", "reasoning_content")
        }
    scope.result = "failed", str(report.text)
    return update | {
        "messages": [report],
        "turn": turn | {"error": error, "open": []},
        "validation": not_validated(f"{reason}."),
    }
