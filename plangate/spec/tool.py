"""The @tool decorator: it says what a tool does to the world, and changes nothing else."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast, get_args, overload

from plangate.spec.errors import InputError

Effect = Literal["read", "write", "destructive"]
T = TypeVar("T")


@overload
def tool(target: T, /, *, effect: Effect = "write") -> T: ...
@overload
def tool(*, effect: Effect = "write") -> Callable[[T], T]: ...
def tool(target: Any = None, /, *, effect: Effect = "write") -> Any:
    """Give a function or a LangChain tool its effect.

    A read may be repeated. A write follows a snapshot and is never repeated after a crash.
    A destructive tool is a write that also waits for a person's approval.
    """
    if effect not in get_args(Effect):
        raise InputError(f'@tool(effect={effect!r}): the effect must be "read", "write" or "destructive".')
    if target is None:
        return lambda target: tool(target, effect=effect)
    if hasattr(target, "tool_call_schema"):
        return target.model_copy(update={"metadata": {**(target.metadata or {}), "effect": effect}})
    if not callable(target):
        raise InputError(f'@tool takes a function, not {target!r}. Did you mean @tool(effect="read")?')
    if hasattr(target, "__self__"):  # a bound method takes no attributes
        from functools import partial, update_wrapper

        target = update_wrapper(partial(target), target)
    target.metadata = {"effect": effect}
    return target


def effect_of(target: object) -> Effect:
    """A partial, a LangChain tool and a callable object have the effect of the function that they call."""
    inner = (getattr(target, name, None) for name in ("func", "coroutine", "__call__"))
    said = ((getattr(each, "metadata", None) or {}).get("effect") for each in (target, *inner))
    return cast(Effect, next(filter(None, said), "write"))
