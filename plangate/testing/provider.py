"""What a provider does before its model runs: it checks the request, picks a worker, and looks in that one's cache."""

import random
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from zlib import crc32

import orjson

from plangate.testing.request import Json, Request, tokens
from plangate.testing.steps import Fault


@dataclass(kw_only=True, eq=False)
class Provider:
    workers: int = 1
    seed: int = 0
    context_tokens: int | None = None
    check_history: bool = True
    needs_reasoning: bool = False
    known_fields: Collection[str] | None = None

    def __post_init__(self) -> None:
        self.refused: list[str] = []
        self._random = random.Random(self.seed)
        self._caches: defaultdict[tuple[int, str], PrefixCache] = defaultdict(PrefixCache)

    def _admit(self, request: Request) -> Fault | None:
        """Count the request's tokens, or give the refusal."""
        if problem := self._problem(request):
            self.refused.append(problem)
            return Fault(400, problem)
        prompt = render(request)
        request.prompt_tokens = tokens(len(prompt))
        if self.context_tokens is not None and request.prompt_tokens > self.context_tokens:
            message = (
                f"This model's maximum context length is {self.context_tokens} tokens. "
                f"However, your messages resulted in {request.prompt_tokens} tokens."
            )
            error = {"message": message, "type": "invalid_request_error", "code": "context_length_exceeded"}
            return Fault(400, body={"error": error})
        pin = request.headers.get("x-model-affinity")
        request.worker = crc32(pin.encode()) % self.workers if pin else self._random.randrange(self.workers)
        request.cached_tokens = self._caches[request.worker, request.model].add(prompt) // 4
        return None

    def _must_reason(self, request: Request) -> bool:
        return self.needs_reasoning and request.body.get("thinking") != {"type": "disabled"}

    def _problem(self, request: Request) -> str | None:
        known = request.body if self.known_fields is None else self.known_fields
        if unknown := request.body.keys() - {"model", "messages", *known}:
            return f"Unrecognized request argument supplied: {', '.join(sorted(unknown))}"
        if self._must_reason(request) and request.tools:
            for n, message in enumerate(request.messages):
                if message["role"] == "assistant" and message.get("reasoning_content") is None:
                    return f"messages[{n}]: in thinking mode, reasoning_content must be passed back."
        return history_problem(request.messages) if self.check_history else None


def history_problem(messages: list[Json]) -> str | None:
    """The first thing in a history for which some provider refuses it."""
    if not messages:
        return "messages: there must be at least one."
    seen: set[str] = set()
    waiting: set[str] = set()
    for n, message in enumerate(messages):
        role, calls = message["role"], message.get("tool_calls") or ()
        if role == "tool":
            if message.get("tool_call_id") not in waiting:
                return f"messages[{n}]: the result for {message.get('tool_call_id')!r} answers no open tool call."
            waiting.remove(message["tool_call_id"])
        elif waiting:
            return f"messages[{n}]: the tool calls {sorted(waiting)} need their results first."
        elif role not in ("system", "user", "assistant"):
            return f"messages[{n}]: unknown role {role!r}."
        elif role == "system" and n:
            return f"messages[{n}]: only the first message may be a system message."
        elif role == "assistant" and not (calls or message.get("content")):
            return f"messages[{n}]: an assistant message needs content or tool calls."
        for call in calls:
            if not call.get("id") or call["id"] in seen:
                return f"messages[{n}]: the tool call id {call.get('id')!r} is missing or repeated."
            if not _is_object(call["function"].get("arguments")):
                return f"messages[{n}]: the arguments of {call['id']!r} are not a JSON object."
            seen.add(call["id"])
            waiting.add(call["id"])
    return f"messages: the tool calls {sorted(waiting)} have no results." if waiting else None


def _is_object(arguments: str) -> bool:
    try:
        return isinstance(orjson.loads(arguments), dict)
    except orjson.JSONDecodeError:
        return False


def render(request: Request) -> bytes:
    """The prompt: tools, then messages. As in a chat template, key order counts in a schema but not in a message."""
    messages = orjson.dumps(request.messages, option=orjson.OPT_SORT_KEYS)
    return orjson.dumps(request.body.get("tools") or []) + messages[:-1]


class PrefixCache:
    """Prompts in sorted order, where the one that shares most with a new prompt is always its neighbour."""

    def __init__(self) -> None:
        self._prompts: list[bytes] = []

    def add(self, prompt: bytes) -> int:
        """Store a prompt, and give the number of its leading bytes that were stored already."""
        at = bisect_left(self._prompts, prompt)
        shared = max((_shared(prompt, other) for other in self._prompts[max(at - 1, 0) : at + 1]), default=0)
        if at and prompt.startswith(self._prompts[at - 1]):
            self._prompts[at - 1] = prompt  # so a conversation is held once, however long it grows
        elif shared < len(prompt):
            self._prompts.insert(at, prompt)
        return shared


def _shared(one: bytes, other: bytes) -> int:
    view = memoryview(other)
    return bisect_left(range(1, len(other) + 1), True, key=lambda size: not one.startswith(view[:size]))
