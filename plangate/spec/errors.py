"""Errors, sorted by who can act on them."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class ToolError(Exception):
    """The model can act: the message goes back to it as the tool's result, and says what to do next."""


class PlangateError(RuntimeError):  # LangGraph's server hides the message of any other Exception
    """A person must act. The message is complete without a traceback."""


class InputError(PlangateError, ValueError):
    """The developer or user can act: a team, plan, setting or request is wrong."""


class BusyError(PlangateError):
    """Another run holds this thread or run folder."""


class StorageError(PlangateError):
    """The operator can act: something could not be stored, or what was stored is incomplete."""


class ProviderError(PlangateError):
    """The operator can act: the model endpoint refused the request, or kept failing."""


class BudgetError(PlangateError):
    """The operator can act: the run reached its cap, and goes on from there once the cap is raised."""


class StepError(PlangateError):
    """A workflow step failed. The run goes on from that step once the cause is fixed."""


def explain(error: Any) -> str:
    """A pydantic error on one line, without the values."""
    found = [(".".join(map(str, each["loc"])), each["msg"]) for each in error.errors()[:20]]
    return "; ".join(f"{place}: {message}" if place else message for place, message in found)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known name, with a leading space, or nothing."""
    by_lower = {each.lower(): each for each in known}
    near = get_close_matches(name.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[near[0]]!r}?" if near else ""
