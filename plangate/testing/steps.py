"""What a script is made of."""

import asyncio
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

from plangate.spec.errors import InputError
from plangate.testing.request import Json, Request

Breakage: TypeAlias = Literal["reset", "stall", "drop", "unfinished", "error", "empty"]
POLL_SECONDS = 0.005


@dataclass(frozen=True)
class Call:
    """A tool call. `arguments` is sent as it stands. The id is made up if it is None, and left out if it is empty."""

    name: str
    arguments: str = "{}"
    id: str | None = None


@dataclass(frozen=True)
class Reply:
    """A reply in full. It is held back until `when()` is true, and then for `delay` seconds."""

    text: str = ""
    calls: Sequence[Call] = ()
    reasoning: str | None = None
    finish_reason: str | None = None
    delay: float = 0
    usage: Literal["final", "absent", "cumulative"] | Json | None = "final"
    when: Callable[[], object] | None = None

    @property
    def finish(self) -> str:
        return self.finish_reason or ("tool_calls" if self.calls else "stop")

    async def hold(self) -> None:
        while self.when and not self.when():
            await asyncio.sleep(POLL_SECONDS)
        if self.delay:
            await asyncio.sleep(self.delay)


@dataclass(frozen=True)
class Fault:
    """A provider's failure: an HTTP status, or one of the ways in which a response breaks.

    - "reset": the connection is reset before any response.
    - "stall": silence, until the client gives up.
    - "drop": the connection closes in the middle of the response.
    - "unfinished": the response ends properly as HTTP, but with no finish reason.
    - "error": status 200, with an error in the body or the stream.
    - "empty": status 200, with no choices.

    Before "stall", "drop", "unfinished" and "error", a stream carries the first half of `partial`.
    """

    kind: int | Breakage = 500
    message: str = "Scripted fault."
    body: Json | str | None = None
    retry_after: float | str | None = None
    partial: str | Call | Sequence[Call] | Reply | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.kind, int) and self.kind not in get_args(Breakage):
            raise InputError(f"A Fault is an HTTP status or one of {get_args(Breakage)}, not {self.kind!r}.")


Step: TypeAlias = "str | Call | Sequence[Call] | Reply | Fault | Callable[[Request], Step]"


def call(name: str, /, **args: Any) -> Call:
    """A call of the tool `name`."""
    return Call(name, json.dumps(args, ensure_ascii=False))


def verdict(approved: bool = True, feedback: str = "", failure_kind: str | None = None) -> Call:
    """The critic's verdict."""
    kind = {"failure_kind": failure_kind} if failure_kind else {}
    return call("submit_verdict", approved=approved, feedback=feedback, **kind)


def as_reply(step: Any) -> Reply:
    match step:
        case Reply():
            return step
        case str():
            return Reply(step)
        case Call():
            return Reply(calls=[step])
        case [*calls] if all(isinstance(each, Call) for each in calls):
            return Reply(calls=calls)
    raise TypeError(f"a step is text, a call, a list of calls, a Reply, a Fault or a function, not {step!r}")
