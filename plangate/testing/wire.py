"""Replies in the Chat Completions format."""

import json
import math
import re
import time
from collections.abc import Iterator
from zlib import crc32

from plangate.testing.request import Json, Request, tokens
from plangate.testing.steps import Call, Fault, Reply

PIECE_CHARACTERS = 16
MOST_PIECES = 200  # of one text, so that a huge reply stays quick
DIMENSIONS = 256


def deltas(reply: Reply) -> Iterator[tuple[int, Json]]:
    """The reply in pieces, each with the number of tokens made up to its end."""
    size = 0
    for key, text in (("reasoning_content", reply.reasoning or ""), ("content", reply.text)):
        for piece in _pieces(text):
            size += _size(piece)
            yield tokens(size), {key: piece}
    for index, call in enumerate(reply.calls):
        size += _size(call.name)
        yield tokens(size), {"tool_calls": [{"index": index, **_call(call, "")}]}
        for piece in _pieces(call.arguments):
            size += _size(piece)
            yield tokens(size), {"tool_calls": [{"index": index, "function": {"arguments": piece}}]}


def completion_tokens(reply: Reply) -> int:
    return tokens(_size("".join([reply.reasoning or "", reply.text, *(c.name + c.arguments for c in reply.calls)])))


def message(reply: Reply) -> Json:
    whole: Json = {"role": "assistant", "content": reply.text or (None if reply.calls else "")}
    if reply.reasoning is not None:
        whole["reasoning_content"] = reply.reasoning
    if reply.calls:
        whole["tool_calls"] = [_call(call, call.arguments) for call in reply.calls]
    return whole


def usage(request: Request, reply: Reply, made: int) -> Json | None:
    if reply.usage == "absent":
        return None
    if not isinstance(reply.usage, str):
        return reply.usage
    return {
        "prompt_tokens": request.prompt_tokens,
        "completion_tokens": made,
        "total_tokens": request.prompt_tokens + made,
        "prompt_tokens_details": {"cached_tokens": request.cached_tokens},
    }


def envelope(request: Request, choice: Json | None, used: Json | None = None) -> bytes:
    """A whole completion or one event of a stream, whichever the request asks for."""
    body: Json = {
        "id": f"chatcmpl-{request.started * 1e9:.0f}",
        "object": "chat.completion.chunk" if request.body.get("stream") else "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, "finish_reason": None, **choice}] if choice else [],
    }
    return json.dumps(body | {"usage": used} if used else body).encode()  # orjson would refuse a lone surrogate


def error(fault: Fault) -> bytes:
    kind = "invalid_request_error" if isinstance(fault.kind, int) and fault.kind < 500 else "server_error"
    body = {"error": {"message": fault.message, "type": kind}} if fault.body is None else fault.body
    return (body if isinstance(body, str) else json.dumps(body)).encode()


def embeddings(request: Request) -> bytes:
    """Hashed bags of words: texts are near each other when they share words."""
    given = request.body["input"]
    texts = [given] if isinstance(given, str) else [str(each) for each in given]
    request.prompt_tokens = tokens(_size("".join(texts)))
    data = []
    for index, text in enumerate(texts):
        vector = [0] * request.body.get("dimensions", DIMENSIONS)
        for word in re.findall(r"\w+", text.casefold()) or [""]:
            vector[crc32(word.encode()) % len(vector)] += 1
        length = math.hypot(*vector)
        data.append({"object": "embedding", "index": index, "embedding": [each / length for each in vector]})
    used = {"prompt_tokens": request.prompt_tokens, "total_tokens": request.prompt_tokens}
    return json.dumps({"object": "list", "model": request.model, "data": data, "usage": used}).encode()


def _call(call: Call, arguments: str) -> Json:
    body = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
    return {"id": call.id, **body} if call.id else body


def _pieces(text: str) -> list[str]:
    step = max(PIECE_CHARACTERS, math.ceil(len(text) / MOST_PIECES))
    return [text[at : at + step] for at in range(0, len(text), step)]


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))
