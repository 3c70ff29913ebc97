"""Marks on messages, and questions about a history.

An app shows the messages that have no mark, and a last message that is marked "unapproved" or "partial".
"""

from collections.abc import Iterator, Sequence
from typing import Literal, TypeVar

from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, ToolCall, ToolMessage

M = TypeVar("M", bound=BaseMessage)
Mark = Literal[
    "notice", "batch", "repair", "summary",  # the runtime speaks, in the user's role
    "interim", "cut", "rejected", "unapproved", "partial",  # replies that are not an approved answer
    "write", "declined",  # results of a write that started, and of a call that a person rejected
]  # fmt: skip
ROLES = {"human": "user", "ai": "assistant", "tool": "tool_result"}  # as the plan format names them


def mark_of(message: BaseMessage) -> Mark | None:
    return message.additional_kwargs.get("plangate")


def marked(message: M, mark: Mark) -> M:
    return message.model_copy(update={"additional_kwargs": {**message.additional_kwargs, "plangate": mark}})


def notice(text: str, mark: Mark = "notice") -> HumanMessage:
    return HumanMessage(text, additional_kwargs={"plangate": mark})


def is_request(message: BaseMessage) -> bool:
    """Whether these are the words of the user, or of whoever gave the agent its task."""
    return message.type == "human" and mark_of(message) is None


def is_reply(message: BaseMessage) -> bool:
    return isinstance(message, AIMessage) and not message.tool_calls


def open_calls(messages: Sequence[BaseMessage]) -> list[ToolCall]:
    """The calls at the end of the history that have no result yet."""
    answered = set()
    for message in reversed(messages):
        if not isinstance(message, ToolMessage):
            return [call for call in getattr(message, "tool_calls", ()) if call["id"] not in answered]
        answered.add(message.tool_call_id)
    return []


def exchanges(messages: Sequence[BaseMessage]) -> Iterator[tuple[ToolCall, ToolMessage]]:
    calls: dict[str | None, ToolCall] = {}
    for message in messages:
        if isinstance(message, AIMessage):
            calls |= {call["id"]: call for call in message.tool_calls}
        elif isinstance(message, ToolMessage) and message.tool_call_id in calls:
            yield calls[message.tool_call_id], message


def whole_text(message: BaseMessage) -> str:
    """A message's text, with the part of a long tool result that the model was not shown."""
    artifact = getattr(message, "artifact", None)
    return str(artifact["whole"] if isinstance(artifact, dict) and "whole" in artifact else message.text)


def transcript(message: BaseMessage) -> str:
    calls = [f"{call['name']}({call['args']})" for call in getattr(message, "tool_calls", ())]
    return "\n".join(filter(None, [message.text, *calls]))
