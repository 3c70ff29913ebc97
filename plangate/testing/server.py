"""A scripted, OpenAI-compatible endpoint."""

import asyncio
import math
import time
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Self

from plangate.testing import wire
from plangate.testing.http import Connection, listening
from plangate.testing.provider import Provider
from plangate.testing.request import Request
from plangate.testing.script import Player, Script, ScriptError
from plangate.testing.steps import Fault, Reply, as_reply

if TYPE_CHECKING:
    from plangate.spec.settings import Settings

BROKEN_OFF = "This scripted reply breaks off before it reaches its end."


@dataclass(eq=False)
class ScriptedServer(Provider):
    """Answers on loopback, inside a `with` block, as the script says. Leaving the block checks that it was followed."""

    script: Script = field(repr=False)
    _: KW_ONLY
    first_token: float = 0
    tokens_per_second: float = math.inf
    api_key: str | None = None
    port: int = 0
    keep_bodies: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.requests: list[Request] = []
        self.embedding_requests: list[Request] = []
        self._player = Player(self.script)
        self._open = ExitStack()

    def __enter__(self) -> Self:
        self.port = self._open.enter_context(listening(self._handle, self.port))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._open.close()
        if error is None:
            self.assert_done()
        elif self._player.errors:
            error.add_note(str(self._player.errors[0]))

    @property
    def url(self) -> str:
        if not self.port:
            raise ScriptError("The server has not started. Use it as `with ScriptedServer(script) as server:`.")
        return f"http://127.0.0.1:{self.port}/v1"

    def settings(self, **overrides: Any) -> "Settings":
        """Settings that point at this server, and that no `.env` file changes."""
        from plangate.spec.settings import Settings

        ours: dict[str, Any] = {"base_url": self.url, "model": "scripted", "api_key": self.api_key, "_env_file": None}
        return Settings(**ours | overrides)

    def assert_done(self) -> None:
        """Raise `ScriptError` if a request had no step, a step raised, or steps are left."""
        self._player.assert_done()

    async def _handle(self, path: str, request: Request, client: Connection) -> None:
        try:
            match self._answer(path, request):
                case bytes() as body:
                    client.respond(200, body)
                case Fault(kind=int() as status) as fault:
                    headers = {} if fault.retry_after is None else {"retry-after": str(fault.retry_after)}
                    client.respond(status, wire.error(fault), headers)
                case Fault(kind="reset"):
                    client.reset()
                case Fault(kind="stall", partial=None):
                    await client.stall()
                case Fault() as fault:
                    partial = Reply() if fault.kind == "empty" else as_reply(fault.partial or BROKEN_OFF)
                    await self._send(request, client, partial, fault)
                case Reply() as reply:
                    await self._send(request, client, reply, None)
        finally:
            request.ended = time.monotonic()
            if not self.keep_bodies:
                request.raw, request.body = b"", {}

    def _answer(self, path: str, request: Request) -> Reply | Fault | bytes:
        if path not in ("/v1/chat/completions", "/v1/embeddings"):
            return Fault(404, f"There is nothing at {path}.")
        embedding = path.endswith("/embeddings")
        (self.embedding_requests if embedding else self.requests).append(request)
        if self.api_key and request.headers.get("authorization") != f"Bearer {self.api_key}":
            return Fault(401, "Incorrect API key provided.")
        try:
            if embedding:
                return wire.embeddings(request)
            answer = self._admit(request) or self._player.answer(request)
        except ScriptError as error:
            return Fault(400, str(error))
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            self.refused.append(problem := f"The request is malformed: {error!r}")
            return Fault(400, problem)
        if isinstance(answer, Reply) and answer.reasoning is None and self._must_reason(request):
            return replace(answer, reasoning="Scripted reasoning.")
        return answer

    async def _send(self, request: Request, client: Connection, reply: Reply, fault: Fault | None) -> None:
        try:
            await reply.hold()
        except Exception as cause:
            error = self._player.failure("A held request", request, cause)
            client.respond(400, wire.error(Fault(400, str(error))))
            return
        # Deadlines count from one instant, so that the overshoot of many short sleeps doesn't add up.
        first = time.monotonic() + self.first_token

        async def make(tokens: int) -> None:
            if first + tokens / self.tokens_per_second > time.monotonic():
                await client.flush()
                await asyncio.sleep(first + tokens / self.tokens_per_second - time.monotonic())
            request.completion_tokens = tokens

        if not request.body.get("stream"):
            await make(wire.completion_tokens(reply))
            await _send_whole(request, client, reply, fault)
            return
        client.start(200, {"content-type": "text/event-stream"})
        pieces = [(0, {"role": "assistant", "content": ""}), *wire.deltas(reply)]
        for made, delta in pieces[: len(pieces) // 2 + 1] if fault else pieces:
            await make(made)
            used = wire.usage(request, reply, made) if reply.usage == "cumulative" else None
            empty = fault and fault.kind == "empty"
            _event(client, wire.envelope(request, None if empty else {"delta": delta}, used))
        await _end_stream(request, client, reply, fault)


async def _send_whole(request: Request, client: Connection, reply: Reply, fault: Fault | None) -> None:
    choice = {"message": wire.message(reply), "finish_reason": None if fault else reply.finish}
    body = wire.envelope(request, choice, wire.usage(request, reply, request.completion_tokens))
    if fault is None or fault.kind == "unfinished":
        client.respond(200, body)
    elif fault.kind in ("error", "empty"):
        client.respond(200, wire.error(fault) if fault.kind == "error" else wire.envelope(request, None))
    else:
        client.start(200, {"content-type": "application/json", "content-length": str(len(body))})
        client.write(body[: len(body) // 2])
        if fault.kind == "stall":
            await client.stall()


async def _end_stream(request: Request, client: Connection, reply: Reply, fault: Fault | None) -> None:
    match fault:
        case None:
            used = wire.usage(request, reply, request.completion_tokens)
            last = {"delta": {}, "finish_reason": reply.finish}
            _event(client, wire.envelope(request, last, used if reply.usage == "cumulative" else None))
            if used and (request.body.get("stream_options") or {}).get("include_usage"):
                _event(client, wire.envelope(request, None, used))
            _event(client, b"[DONE]")
        case Fault(kind="empty"):
            _event(client, b"[DONE]")
        case Fault(kind="error"):
            _event(client, wire.error(fault))
        case Fault(kind="stall"):
            return await client.stall()
        case Fault(kind="drop"):
            return None
    return client.end()


def _event(client: Connection, data: bytes) -> None:
    client.write(b"data: %b\n\n" % data)
