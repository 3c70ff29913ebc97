"""What a client sent, as a script sees it."""

import re
import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import orjson

Json: TypeAlias = dict[str, Any]


class Headers(dict[str, str]):
    """Held under lower-case names, and found under any spelling."""

    def __getitem__(self, name: str) -> str:
        return super().__getitem__(name.lower())

    def __contains__(self, name: object) -> bool:
        return super().__contains__(str(name).lower())

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name.lower(), default)


@dataclass(eq=False)
class Request:
    """One request. `started` and `ended` are readings of `time.monotonic()`."""

    raw: bytes = field(repr=False)
    headers: Headers = field(default_factory=Headers, repr=False)
    started: float = field(default_factory=time.monotonic)
    ended: float | None = None
    worker: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    @cached_property
    def body(self) -> Json:
        return dict(orjson.loads(self.raw))

    @cached_property
    def agent(self) -> str:
        """A workflow step's id, or the name in a system prompt that begins "You are NAME," or "You are NAME."."""
        if self.system.startswith("You are an agent in a workflow."):
            steps = (re.search(r"^\[Step (\S+)\. ", str(each["content"]), re.MULTILINE) for each in self.messages)
            return next((found[1] for found in steps if found), "")
        found = re.match(r"You are ([^,.\n]+)[,.]", self.system)
        return found[1] if found else ""

    @property
    def model(self) -> str:
        return str(self.body.get("model", ""))

    @property
    def messages(self) -> list[Json]:
        return self.body.get("messages") or []

    @property
    def system(self) -> str:
        return "".join(text_of(first) for first in self.messages[:1] if first["role"] == "system")

    @property
    def tools(self) -> list[str]:
        return [tool["function"]["name"] for tool in self.body.get("tools") or ()]

    @property
    def last(self) -> str:
        """The text of the last message."""
        return "".join(map(text_of, self.messages[-1:]))

    @property
    def turn(self) -> int:
        """How many assistant messages the history holds."""
        return sum(message["role"] == "assistant" for message in self.messages)


def text_of(message: Json) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def tokens(size: int) -> int:
    """Four bytes are a token."""
    return (size + 3) // 4
