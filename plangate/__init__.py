"""Agent teams on LangGraph that plan before they delegate and validate before they answer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from plangate.graph.events import stream_events
    from plangate.graph.team import build_graph
    from plangate.graph.workflow import build_workflow
    from plangate.record.recorder import Recorder
    from plangate.runtime.calls import ModelCall, ToolCall
    from plangate.spec.errors import (
        BudgetError,
        BusyError,
        InputError,
        PlangateError,
        ProviderError,
        StepError,
        StorageError,
        ToolError,
    )
    from plangate.spec.plan import load_plan
    from plangate.spec.settings import Settings
    from plangate.spec.team import Agent, Team
    from plangate.spec.tool import tool
    from plangate.spec.verdict import Draft, ValidationResult
    from plangate.viewer.run import Run

__all__ = [
    "Agent",
    "BudgetError",
    "BusyError",
    "Draft",
    "InputError",
    "ModelCall",
    "PlangateError",
    "ProviderError",
    "Recorder",
    "Run",
    "Settings",
    "StepError",
    "StorageError",
    "Team",
    "ToolCall",
    "ToolError",
    "ValidationResult",
    "build_graph",
    "build_workflow",
    "load_plan",
    "stream_events",
    "tool",
]

# Names load on first use: LangGraph takes a second to import, and `plangate check` needs none of it.
_HOMES = {
    "Agent": "spec.team",
    "Draft": "spec.verdict",
    "ModelCall": "runtime.calls",
    "Recorder": "record.recorder",
    "Run": "viewer.run",
    "Settings": "spec.settings",
    "Team": "spec.team",
    "ToolCall": "runtime.calls",
    "ValidationResult": "spec.verdict",
    "build_graph": "graph.team",
    "build_workflow": "graph.workflow",
    "load_plan": "spec.plan",
    "stream_events": "graph.events",
    "tool": "spec.tool",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'plangate' has no attribute {name!r}")
    return getattr(import_module(f"plangate.{_HOMES.get(name, 'spec.errors')}"), name)


def __dir__() -> list[str]:
    return __all__
