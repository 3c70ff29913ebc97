"""Playing a script: which step answers which request, and whether all went as written."""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b
from itertools import count
from typing import TypeAlias

from plangate.testing.request import Request
from plangate.testing.steps import Fault, Reply, Step, as_reply

Script: TypeAlias = "Step | Sequence[Step] | Mapping[str, Step | Sequence[Step]]"
ANYONE = "*"


class ScriptError(AssertionError):
    """The requests were not the ones that the script expects."""


class Player:
    """A list is played once, in order. Anything else is one step, which answers every request."""

    def __init__(self, script: Script) -> None:
        parts = script if isinstance(script, Mapping) else {ANYONE: script}
        self._parts: dict[str, Step | deque[Step]] = {
            agent: deque(part) if isinstance(part, Sequence) and not isinstance(part, str) else part
            for agent, part in parts.items()
        }
        self._numbers = count(1)
        self.errors: list[ScriptError] = []

    def answer(self, request: Request) -> Reply | Fault:
        number = next(self._numbers)
        try:
            step = self._next(request)
            while callable(step):
                step = step(request)
            if not isinstance(step, Fault):
                return _with_ids(as_reply(step), number, request)
            if step.partial is None:
                return step
            return replace(step, partial=_with_ids(as_reply(step.partial), number, request))
        except Exception as cause:
            raise self.failure(f"Request {number}", request, cause) from cause

    def failure(self, what: str, request: Request, cause: Exception) -> ScriptError:
        agent = request.agent or "an unnamed agent"
        error = ScriptError(f"{what}, from {agent}: {cause!r}. Its last message: {request.last[:500]!r}")
        error.__cause__ = cause
        self.errors.append(error)  # kept, because the code under test may well swallow it
        return error

    def _next(self, request: Request) -> Step:
        part = self._parts.get(request.agent, self._parts.get(ANYONE))
        if part is None:
            raise LookupError(f"the script has parts only for {', '.join(self._parts)}")
        if not isinstance(part, deque):
            return part
        if not part:
            raise LookupError("the script has no step left")
        return part.popleft()

    def assert_done(self) -> None:
        if self.errors:
            raise self.errors[0]
        if unused := {agent: list(part) for agent, part in self._parts.items() if isinstance(part, deque) and part}:
            raise ScriptError(f"The script has unused steps: {unused}")


def _with_ids(reply: Reply, number: int, request: Request) -> Reply:
    # The same from run to run, yet new to a history that an earlier server began.
    stem = blake2b(f"{number} {len(request.raw)}".encode(), digest_size=6).hexdigest()
    calls = [replace(each, id=f"call_{stem}{n}") if each.id is None else each for n, each in enumerate(reply.calls)]
    return replace(reply, calls=calls)
