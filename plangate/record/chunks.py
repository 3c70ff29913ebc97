"""The stored form of what was reported: each long text and each message once.

A message is stored with the key of the one before it, and its own key is the digest of both. So one key stands for
a whole request, and a request that extends an earlier one adds only its new messages, whichever process made it.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import compress, count
from operator import ne
from typing import Any

import zstandard

from plangate.record.process import this_process

REFERENCE = "\0"  # begins a string that stands for a shared text
_LONG = 100
_DEEPEST = 40
_CONVERSATIONS_KEPT = 512
_ROLES = {"human": "user", "ai": "assistant", "AIMessageChunk": "assistant"}
# Primes the compressor, since most chunks are too small to teach it the field names. Part of the stored format.
_COMMON = zstandard.ZstdCompressionDict(
    b'{"entries":[{"is":"start","id":"","parent_id":null,"kind":"turn","agent":"","thread_id":"","task":"","at":17,'
    b'"details":{"task_id":"","after":[]}},{"is":"model","run_id":"","agent":"","purpose":"agent","conversation":"",'
    b'"model":"","error":null,"input_tokens":0,"output_tokens":0,"cached_tokens":0,"started":17,"ended":17,'
    b'"system":"\\u0000","tools":0,"request":0,"reply":0},{"is":"tool","run_id":"","call_id":"call_","name":"",'
    b'"args":{},"result":"","outcome":"ok"},{"is":"event","run_id":"","type":"verdict","data":{"approved":true,'
    b'"validated":true,"feedback":"","failure_kind":null,"repairs":0,"draft":"","execution_id":"","route_id":"",'
    b'"status":"running"}},{"is":"end","id":"","outcome":"completed","result":"","at":17}],"shared":{"":[0,'
    b'{"role":"user","content":""}],"":[0,{"role":"assistant","content":"","tool_calls":[{"id":"call_","name":"",'
    b'"args":{}}]}],"":[0,{"role":"tool","content":"\\u0000","tool_call_id":"call_","mark":""}]}}',
    dict_type=zstandard.DICT_TYPE_RAWCONTENT,
)
_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False).encode


def unpack(body: bytes) -> dict[str, Any]:
    return dict(json.loads(zstandard.ZstdDecompressor(dict_data=_COMMON).decompress(body), parse_constant=str))


def digest(text: str) -> int:
    return int.from_bytes(blake2b(_utf8(text), digest_size=8).digest(), signed=True)


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")  # a lone surrogate has no UTF-8 form


@dataclass(slots=True)
class _Conversation:
    """The last request, so that the next one is compared with it instead of being encoded again."""

    messages: list[Any] = field(default_factory=list)
    keys: list[int] = field(default_factory=lambda: [0])  # keys[n] stands for the first n messages
    prompt: tuple[Any, ...] = ()
    stored_prompt: dict[str, Any] = field(default_factory=dict)


class Packer:
    """Turns reports into entries. What they refer to collects in `shared`, for the caller to store."""

    def __init__(self) -> None:
        self.shared: dict[int, Any] = {}
        self._conversations: dict[tuple[str | None, str], _Conversation] = {}
        self._compressor = zstandard.ZstdCompressor(level=3, dict_data=_COMMON)

    def pack(self, entries: list[dict[str, Any]], shared: dict[int, Any]) -> bytes:
        return self._compressor.compress(_utf8(_to_json({"entries": entries, "shared": shared})))

    def entry(self, record: str | None, kind: str, report: Any) -> dict[str, Any]:
        entry: dict[str, Any] = {"is": kind}
        for name in report.__slots__:
            if name in ("at", "started", "ended"):
                entry[name] = round(getattr(report, name), 4)
            elif name not in ("root_id", "system", "tools", "messages", "reply"):
                entry[name] = self._plain(getattr(report, name))
        if kind == "model":
            entry |= self._request(self._recall((record, report.conversation)), report)
        elif kind == "start" and report.id == report.root_id:
            entry["process"] = this_process()
        return entry

    def _recall(self, name: tuple[str | None, str]) -> _Conversation:
        last = self._conversations[name] = self._conversations.pop(name, _Conversation())
        if len(self._conversations) > _CONVERSATIONS_KEPT:
            del self._conversations[next(iter(self._conversations))]
        return last

    def _request(self, last: _Conversation, call: Any) -> dict[str, Any]:
        if last.prompt != (call.system, call.tools):
            last.prompt = (call.system, call.tools)
            tools = self._plain(call.tools)
            last.stored_prompt = {"system": self._plain(call.system), "tools": self._share(tools, _to_json(tools))}
        same = _common_length(last.messages, call.messages)
        del last.keys[same + 1 :]
        for message in call.messages[same:]:
            last.keys.append(self._message(last.keys[-1], message))
        last.messages = call.messages
        reply = None if call.reply is None else self._message(last.keys[-1], call.reply)
        return {**last.stored_prompt, "request": last.keys[-1], "reply": reply}

    def _message(self, before: int, message: Any) -> int:
        fields, extra = vars(message), message.additional_kwargs
        calls = fields.get("tool_calls", []) + fields.get("invalid_tool_calls", [])
        optional = {
            "tool_calls": [{name: call.get(name) for name in ("id", "name", "args")} for call in calls],
            "tool_call_id": fields.get("tool_call_id"),
            "reasoning": extra.get("reasoning_content"),
            "mark": extra.get("plangate"),
        }
        stored = {"role": _ROLES.get(message.type, message.type), "content": self._plain(message.content)}
        link = [before, stored | {name: self._plain(value) for name, value in optional.items() if value}]
        return self._share(link, _to_json(link))

    def _plain(self, value: Any, depth: int = 0) -> Any:
        """JSON for any value, with long texts replaced by references."""
        if isinstance(value, str):
            if len(value) < _LONG and not value.startswith(REFERENCE):
                return value
            return f"{REFERENCE}{self._share(value, REFERENCE + value)}"
        if value is None or isinstance(value, float) or (isinstance(value, int) and value.bit_length() < 1000):
            return value
        if depth > _DEEPEST:
            return "(nested too deeply to record)"
        if isinstance(value, list | tuple):
            return [self._plain(each, depth + 1) for each in value]
        if isinstance(value, Mapping):
            return {_printed(name): self._plain(each, depth + 1) for name, each in value.items()}
        return self._plain(_printed(value))

    def _share(self, value: Any, text: str) -> int:
        key = digest(text)
        self.shared[key] = value
        return key


def _printed(value: Any) -> str:
    try:
        return str(value)
    except Exception:  # one such value must not cost the whole batch
        return f"(an unprintable {type(value).__name__})"


def _common_length(old: list[Any], new: Sequence[Any]) -> int:
    try:
        # Within a turn the objects are the same, and comparing lists then touches none of them.
        if old and new and old[0] is new[0] and old == new[: len(old)]:
            return len(old)
        return next(compress(count(), map(ne, map(vars, old), map(vars, new))), min(len(old), len(new)))
    except Exception:  # an array in a tool's artifact can't say whether it equals another
        return 0
