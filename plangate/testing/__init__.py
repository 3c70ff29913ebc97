"""Scripted stand-ins for a model: an OpenAI-compatible server, and a LangChain chat model."""

from typing import TYPE_CHECKING

from plangate.testing.request import Request
from plangate.testing.script import Script, ScriptError
from plangate.testing.server import ScriptedServer
from plangate.testing.steps import Call, Fault, Reply, Step, call, verdict

if TYPE_CHECKING:
    from plangate.testing.model import ScriptedModel

__all__ = [
    "Call",
    "Fault",
    "Reply",
    "Request",
    "Script",
    "ScriptError",
    "ScriptedModel",
    "ScriptedServer",
    "Step",
    "call",
    "verdict",
]


def __getattr__(name: str) -> object:
    if name == "ScriptedModel":  # LangChain is slow to import, and a process that only serves doesn't need it
        from plangate.testing.model import ScriptedModel

        return ScriptedModel
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
