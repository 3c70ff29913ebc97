"""Makes room in a long conversation, in one step, so that the prompt cache breaks rarely."""

from collections.abc import Sequence

import orjson
from langchain_core.messages import BaseMessage, HumanMessage

from plangate.models.errors import TooLongError
from plangate.prompts import clip, data, prompt
from plangate.runtime.history import preamble_tokens, tokens_of, visible
from plangate.runtime.messages import is_request, mark_of, notice, transcript
from plangate.runtime.model_call import call_model
from plangate.runtime.scope import Scope
from plangate.runtime.state import State

FULL = 0.8  # of the context, leaving room for the reply
CHARS_PER_TOKEN = 3


async def summarise(scope: Scope, state: State, limit: int) -> BaseMessage | None:
    """A message that stands for the older history within a context of `limit` tokens, or None if none is older."""
    messages, shown = state["messages"], visible(state["messages"])
    room = max(limit - preamble_tokens(scope), 400)
    old = shown[: _first_kept(shown, room // 5)]
    if not old or mark_of(old[-1]) == "summary":
        return None
    covered = messages[: next(n for n, each in enumerate(messages) if each is old[-1]) + 1]
    asked = [str(each.text) for each in covered if is_request(each)]
    ledger, share = state["children"], room * CHARS_PER_TOKEN
    plan = [{key: value for key, value in step.items() if value} for step in state.get("plan") or ()]
    text = prompt(
        "summary",
        summary=data(clip(await _written(scope, old, limit), share // 6), "summary"),
        asked=_fitted(asked, share // 4),
        plan=clip(orjson.dumps(plan).decode(), share // 8) if plan else "none",
        children=", ".join(f"{id} ({ledger[id]['task_id']})" for id in state["turn"].get("open", ())) or "none",
    )
    summary = notice(text, "summary")
    summary.additional_kwargs["covers"] = old[-1].id
    return summary


def _first_kept(shown: Sequence[BaseMessage], budget: int) -> int:
    cut, size = len(shown) - is_request(shown[-1]), 0  # a question is never summarised before it is answered
    for index in range(len(shown) - 1, 0, -1):
        size += tokens_of([shown[index]])
        if size > budget:
            break
        if shown[index].type != "tool":  # a result stays with its call
            cut = index
    return cut


async def _written(scope: Scope, old: Sequence[BaseMessage], limit: int) -> str:
    lines = [f"{each.type}: {transcript(each)}" for each in old]
    system, size = prompt("summariser", words=min(limit // 20, 1500)), limit * 2
    while True:
        case = HumanMessage(data(_fitted(lines, size), "transcript"))
        try:
            reply = await call_model(scope, "summary", scope.model, system, [case])
            return reply.text.strip() or _fitted(lines, limit // 3)
        except TooLongError:
            if (size := min(size, len(case.text)) // 3) < 300:
                raise


def _fitted(texts: list[str], size: int) -> str:
    """Short texts stay whole, and long ones share what is left."""
    left, most = size, size
    for index, length in enumerate(sorted(map(len, texts))):
        if length > (most := left // (len(texts) - index)):
            break
        left -= length
    return clip("\n".join(clip(text, max(most, 200)) for text in texts), size + size // 4)
