"""Why a request missed the prompt cache: the first place where it differs from the one before."""

import json
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from os.path import commonprefix
from typing import Any

from plangate.record.reader import Row

_CONTEXT = 60
_BLOCK = 256  # providers cache whole blocks of tokens, so they may serve this much less than they were sent


def keys_of(head: int, shared: Mapping[int, Any], known: Any = ()) -> list[int]:
    """The keys of a request's messages in order, leaving out a beginning that ends with a `known` key."""
    keys = []
    while head and head not in known:
        keys.append(head)
        head = shared[head][0]
    return keys[::-1]


def misses(earlier: list[Row], calls: list[Row], shared: Mapping[int, Any]) -> Iterator[tuple[Row, Row]]:
    """Each of `calls` that missed, with the reason. `earlier` are calls of the turn before."""
    by_conversation = {call["conversation"]: call for call in earlier}
    by_agent = {call["agent"]: call for call in earlier}
    for call in calls:
        extends = call["purpose"] == "agent" and call["conversation"] in by_conversation
        last = by_conversation.get(call["conversation"]) or by_agent.get(call["agent"])
        by_conversation[call["conversation"]] = by_agent[call["agent"]] = call
        if last is None:
            continue
        cached, due = call["cached_tokens"], last["input_tokens"] or 0
        if change := next(_changes(last, call, shared, extends), None):
            # Between two conversations, a change costs nothing if an older request had cached that prompt.
            if extends or not cached:
                yield call, _located(*change)
        elif extends and cached is not None and cached < min(due - _BLOCK, due * 0.9):
            yield call, {"where": None, "offset": None, "same": "", "before": "", "after": ""}


def _changes(old: Row, new: Row, shared: Mapping[int, Any], extends: bool) -> Iterator[tuple[str, Any, Any]]:
    """In the order in which providers lay a prompt out."""
    if old["model"] != new["model"]:
        yield "the model", old["model"], new["model"]
    if old["tools"] != new["tools"]:
        yield "the tools", shared[old["tools"]], shared[new["tools"]]
    if old["system"] != new["system"]:
        yield "the system prompt", old["system"], new["system"]
    added = keys_of(new["request"], shared, (old["request"],)) if extends else []
    if extends and (shared[added[0]][0] if added else new["request"]) != old["request"]:
        pairs = zip_longest(keys_of(old["request"], shared), keys_of(new["request"], shared))
        for number, (was, now) in enumerate(pairs, 1):
            if was and (before := as_sent(shared[was][1])) != (after := as_sent(shared[now][1]) if now else {}):
                name = next(name for name in ("content", *before, *after) if before.get(name) != after.get(name))
                yield f"message {number} ({before['role']})", before.get(name, ""), after.get(name, "")


def as_sent(message: Row) -> Row:
    return {name: value for name, value in message.items() if name != "mark"}


def _located(where: str, *values: Any) -> Row:
    before, after = (each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in values)
    at = len(commonprefix([before, after]))  # noqa: RUF071 (texts, not paths)
    same, end = before[max(at - _CONTEXT, 0) : at], at + _CONTEXT
    return {"where": where, "offset": at, "same": same, "before": before[at:end], "after": after[at:end]}
