"""The part of a history that the model is sent, and its size."""

from collections.abc import Sequence

import orjson
from langchain_core.messages import BaseMessage

from plangate.runtime.messages import mark_of, transcript
from plangate.runtime.scope import Scope

BYTES_PER_TOKEN = 3.5


def visible(messages: Sequence[BaseMessage]) -> Sequence[BaseMessage]:
    """The latest summary in place of what it covers. The checkpoint keeps all of it."""
    summary = next((each for each in reversed(messages) if mark_of(each) == "summary"), None)
    if summary is None:
        return messages
    kept = []
    for message in reversed(messages):
        if message.id == summary.additional_kwargs["covers"]:
            break
        if mark_of(message) != "summary":
            kept.append(message)
    return [summary, *reversed(kept)]


def tokens_of(messages: Sequence[BaseMessage]) -> int:
    return sum(4 + int(len(transcript(each).encode(errors="replace")) / BYTES_PER_TOKEN) for each in messages)


def preamble_tokens(scope: Scope) -> int:
    return int((len(scope.system.encode()) + len(orjson.dumps(scope.offered))) / BYTES_PER_TOKEN)


def request_tokens(scope: Scope, messages: Sequence[BaseMessage]) -> int:
    """The next request's size: the endpoint's last count if there is one, and an estimate of what came after."""
    for index in range(len(messages) - 1, -1, -1):
        if mark_of(messages[index]) == "summary":
            break
        if usage := getattr(messages[index], "usage_metadata", None):
            return int(usage["total_tokens"]) + tokens_of(messages[index + 1 :])
    return preamble_tokens(scope) + tokens_of(visible(messages))
