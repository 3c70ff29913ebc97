"""A model call and a tool call, as decorators see them.

A decorator is `async def around(call, proceed)`. It may change the call, refuse it, or change what comes back.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any, Literal

from langchain_core.messages import BaseMessage

from plangate.runtime.messages import Mark
from plangate.runtime.scope import Decorator, Scope
from plangate.spec.tool import Effect

Proceed = Callable[[Any], Awaitable[Any]]
Purpose = Literal["agent", "critic", "suggestions", "summary"]


@dataclass(slots=True)
class ModelCall:
    agent: str
    purpose: Purpose
    model: Any  # a name, or a LangChain chat model
    system: str
    messages: Sequence[BaseMessage]
    tools: Sequence[Mapping[str, Any]]
    context: Any
    scope: Scope = field(repr=False)
    headers: dict[str, str] = field(default_factory=dict)

    @property
    def model_name(self) -> str:
        model = self.model
        return model if isinstance(model, str) else getattr(model, "model_name", None) or type(model).__name__


@dataclass(slots=True)
class ToolCall:
    agent: str
    id: str
    name: str
    args: dict[str, Any]
    effect: Effect
    context: Any
    scope: Scope = field(repr=False)
    mark: Mark | None = field(default=None, repr=False)
    artifact: Any = field(default=None, repr=False)


def decorated(core: Proceed, decorators: Sequence[Decorator]) -> Proceed:
    """The first decorator is the outermost."""
    return reduce(lambda proceed, around: partial(_apply, around, proceed), reversed(decorators), core)


def _apply(around: Decorator, proceed: Proceed, call: Any) -> Awaitable[Any]:
    return around(call, proceed)
