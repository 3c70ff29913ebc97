"""Results go to stdout, and all else to stderr. No text that passes through here can drive a terminal."""

import json
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any, TextIO

from plangate.spec.errors import InputError

EXIT = {"completed": 0, "waiting": 3, "invalid": 2}  # any other status is 1
CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202d\u202e]")


def plain(text: object) -> str:
    return CONTROL.sub(lambda found: ascii(found[0])[1:-1], str(text).replace("\r\n", "\n"))


def line(text: object, width: int = 100) -> str:
    whole = plain(" ".join(str(text)[: width * 10].split()))
    return whole if len(whole) <= width else f"{whole[: width - 3]}..."


@cache
def results() -> TextIO:
    """Stdout, for results alone. From the first call on, what a tool or its subprocess prints goes to stderr."""
    if not (sys.stdout and sys.stderr):
        return sys.stdout
    own = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors=sys.stdout.errors)
    os.dup2(2, 1)
    return own


def say(text: object) -> None:
    try:
        print(plain(text), file=results(), flush=True)
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), results().fileno())  # or Python would try again at exit
        if not isinstance(error, BrokenPipeError):
            note(f"Error: The result can't be written: {error.strerror}.")
        sys.exit(1)


def say_json(value: object) -> None:
    say(json.dumps(value, default=str).replace("\x7f", "\\u007f"))


def note(text: object, end: str = "\n") -> None:
    """A run goes on even if nobody reads its progress."""
    if sys.stderr:
        with suppress(OSError):
            print(plain(text), end=end, file=sys.stderr, flush=True)


def failure(error: BaseException) -> dict[str, Any]:
    """An error as a result."""
    problems = {"problems": [each._asdict() for each in error.problems]} if hasattr(error, "problems") else {}
    return {"status": "invalid" if isinstance(error, InputError) else "failed", "error": str(error)} | problems


def verdict_line(verdict: Mapping[str, Any] | None) -> str:
    if verdict is None:
        return "Not checked."
    if verdict["approved"]:
        return "Approved."
    return f"Not approved: {verdict['feedback']}" if verdict["validated"] else str(verdict["feedback"])


def usage_line(usage: Mapping[str, Any]) -> str:
    calls, unreported, share = usage["model_calls"], usage["unreported_calls"], usage["cached_share"]
    tokens = f"{usage['input_tokens']:,} in, {usage['output_tokens']:,} out"
    if unreported:
        tokens = f"at least {tokens}" if usage["input_tokens"] else "unknown"
    return f"Model calls: {calls}. Tokens: {tokens}. Cached: {'unknown' if share is None else f'{share:.0%}'}."
