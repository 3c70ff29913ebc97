"""The critic's one way to answer."""

from typing import Literal

from plangate.runtime.calls import ToolCall
from plangate.spec.tool import tool
from plangate.spec.verdict import ValidationResult, rejected


@tool(effect="read")
async def submit_verdict(
    call: ToolCall, approved: bool, feedback: str | None = "", failure_kind: Literal["omission", "error"] | None = None
) -> str:
    """Approve or reject the reply."""
    passed = ValidationResult(approved=True, feedback=feedback or "")
    call.artifact = passed if approved else rejected(feedback or "No reason was given.", failure_kind or "error")
    return "Recorded."
