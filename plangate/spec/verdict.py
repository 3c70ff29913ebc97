"""What validators are given, and what they say."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import BaseModel


class ValidationResult(BaseModel, frozen=True):
    """`validated` is false when no verdict could be had, which is never approval."""

    approved: bool
    feedback: str = ""
    failure_kind: Literal["omission", "error"] | None = None
    validated: bool = True


@dataclass(frozen=True)
class Draft:
    """A reply that a user's validator is to judge."""

    question: str
    reply: str
    messages: Sequence[Any]
    context: Any


def rejected(feedback: str, kind: Literal["omission", "error"] = "error") -> ValidationResult:
    return ValidationResult(approved=False, feedback=feedback, failure_kind=kind)


def not_validated(reason: str) -> ValidationResult:
    return ValidationResult(approved=False, validated=False, feedback=f"Not validated: {reason}")
