"""Messages to and from the Chat Completions format."""

import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import orjson
from langchain_core.messages import AIMessage, BaseMessage, convert_to_openai_messages
from langchain_core.messages.ai import UsageMetadata

from plangate.models.providers import cached_tokens

ROLES = {"system": "system", "ai": "assistant", "AIMessageChunk": "assistant", "tool": "tool"}
_ENCODED: dict[int, tuple[Any, str, orjson.Fragment, object]] = {}


def clean(text: str) -> str:
    """Text that can be sent and stored: a lone surrogate is neither."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def encoded(message: Any, reasoning: str) -> orjson.Fragment:
    """Each request repeats the history, so a message's JSON is kept for as long as the message lives."""
    key, content = id(message), message.content
    kept = _ENCODED.get(key)
    if kept is None or kept[0] is not content or kept[1] != reasoning or type(content) is not str:
        watch = weakref.ref(message, lambda _: _ENCODED.pop(key, None))
        # orjson's own bytes keep the whole buffer that they were written in.
        raw = bytes(memoryview(orjson.dumps(to_wire(message, reasoning))))
        kept = _ENCODED[key] = content, reasoning, orjson.Fragment(raw), watch
    return kept[2]


def to_wire(message: Any, reasoning: str) -> dict[str, Any]:
    role, content = ROLES.get(message.type, "user"), message.content
    if not isinstance(content, str):
        content = convert_to_openai_messages(message)["content"] if role == "user" else message.text
    wire = {"role": role, "content": content}
    if role == "tool":
        wire["tool_call_id"] = message.tool_call_id
    elif role == "assistant":
        thought = message.additional_kwargs.get("reasoning_content", "")
        if reasoning == "always" or (thought and reasoning == "sent"):
            wire[message.response_metadata.get("reasoning_field", "reasoning_content")] = thought
        if message.tool_calls:
            wire["tool_calls"] = [
                {
                    "id": call["id"],
                    "type": "function",
                    "function": {"name": call["name"], "arguments": orjson.dumps(call["args"]).decode()},
                }
                for call in message.tool_calls
            ]
    return wire


@dataclass
class Assembly:
    """A streamed reply, put together. LangChain's own merging would complete cut-off arguments into valid ones."""

    text: list[str] = field(default_factory=list)
    thought: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    by_index: dict[int | None, dict[str, Any]] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    usage: Mapping[str, Any] | None = None

    def add(self, chunk: Mapping[str, Any]) -> tuple[str, str]:
        """Take one chunk in, and return its text and its reasoning."""
        self.usage = chunk.get("usage") or self.usage  # some servers send a running total in each chunk
        if not chunk.get("choices"):
            return "", ""
        choice = chunk["choices"][0]
        if choice.get("finish_reason"):
            self.metadata["finish_reason"] = choice["finish_reason"]
        delta = choice.get("delta" if "delta" in choice else "message") or {}
        text = delta.get("content") or delta.get("refusal") or ""
        thought = delta.get("reasoning_content") or ""
        if not thought and (thought := delta.get("reasoning") or ""):
            self.metadata["reasoning_field"] = "reasoning"
        self.text.append(text)
        self.thought.append(thought)
        for part in delta.get("tool_calls") or ():
            self._add_call(part)
        return text, thought

    def _add_call(self, part: Mapping[str, Any]) -> None:
        function, call = part.get("function") or {}, self.by_index.get(part.get("index"))
        # Some servers give every call the same index, or none.
        if call is None or (function.get("name") and (part.get("index") is None or _other_id(part, call))):
            call = self.by_index[part.get("index")] = {"id": part.get("id"), "name": "", "args": []}
            self.calls.append(call)
        call["name"] = call["name"] or function.get("name") or ""
        arguments = function.get("arguments") or ""
        call["args"].append(arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode())

    def message(self) -> BaseMessage:
        thought = clean("".join(self.thought))
        calls = [{**call, "args": _arguments("".join(call["args"]))} for call in self.calls]
        return AIMessage(
            clean("".join(self.text)),
            tool_calls=[call for call in calls if isinstance(call["args"], dict)],
            invalid_tool_calls=[{**call, "error": None} for call in calls if isinstance(call["args"], str)],
            additional_kwargs={"reasoning_content": thought} if thought else {},
            response_metadata=self.metadata,
            usage_metadata=_usage(self.usage) if self.usage and self.usage.get("prompt_tokens") is not None else None,
        )


def _other_id(part: Mapping[str, Any], call: Mapping[str, Any]) -> bool:
    return bool(part.get("id")) and part["id"] != call["id"]


def _arguments(text: str) -> dict[str, Any] | str:
    """The arguments, or their text if they are no JSON object that a checkpoint can hold."""
    try:
        value = orjson.loads(text.strip() or "{}")
        orjson.dumps([[[[[[[[value]]]]]]]])  # nesting has a limit, and a checkpoint adds levels of its own
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return clean(text)
    return value if isinstance(value, dict) else text


def _usage(usage: Mapping[str, Any]) -> UsageMetadata:
    sent, received = usage["prompt_tokens"], usage.get("completion_tokens") or 0
    counts = UsageMetadata(input_tokens=sent, output_tokens=received, total_tokens=sent + received)
    if (cached := cached_tokens(usage)) is not None:
        counts["input_token_details"] = {"cache_read": cached}
    return counts
