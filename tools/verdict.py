"""The critic's one way to answer."""

from typing import Annotated, Literal

from pydantic import BeforeValidator

from plangate.runtime.calls import ToolCall
from plangate.spec.tool import tool
from plangate.spec.verdict import ValidationResult, rejected

# Models fill the field with "" or "none" when they approve, and that must not cost the verdict.
Kind = Annotated[
    Literal["omission", "error"] | None, BeforeValidator(lambda kind: kind if kind in ("omission", "error") else None)
]


@tool(effect="read")
async def submit_verdict(call: ToolCall, approved: bool, feedback: str | None = "", failure_kind: Kind = None) -> str:
    """Approve or reject the reply."""
    passed = ValidationResult(approved=True, feedback=feedback or "")
    call.artifact = passed if approved else rejected(feedback or "No reason was given.", failure_kind or "error")
    return "Recorded."
