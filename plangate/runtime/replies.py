"""What enters the history for a model's reply. Nothing broken does, and nothing broken passes for an answer."""

import re
import uuid
from collections.abc import Sequence
from itertools import takewhile

from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage

from plangate.models.providers import CALL_MARKUP
from plangate.prompts import prompt
from plangate.runtime.messages import mark_of, marked, notice
from plangate.runtime.scope import Scope

CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)


def is_cut(reply: AIMessage) -> bool:
    metadata = reply.response_metadata
    return metadata.get("finish_reason") in ("length", "content_filter") or metadata.get("stop_reason") == "max_tokens"


def mended(scope: Scope, reply: AIMessage, history: Sequence[BaseMessage]) -> tuple[list[BaseMessage], bool]:
    """The messages to add, and whether the model stumbled and is to be asked again."""
    if (used := scope.memo.get("ids")) is None:
        used = scope.memo["ids"] = {each.tool_call_id if isinstance(each, ToolMessage) else each.id for each in history}
    if not reply.id or reply.id in used:  # as from a cache: it would replace the earlier message
        reply = reply.model_copy(update={"id": str(uuid.uuid4())})
    used.add(reply.id)
    if reply.tool_calls or reply.invalid_tool_calls:
        added = with_sound_calls(reply, used)
        return added, len(added) > len(reply.tool_calls + reply.invalid_tool_calls)
    text = str(reply.text)
    if not text.strip():
        return [notice(prompt("empty_reply"))], True
    if CALL_MARKUP.search(text) and CALL_MARKUP.search(CODE.sub("", text)):
        return [notice(prompt("markup_reply"))], True
    if is_cut(reply):
        return [marked(reply, "cut"), notice(prompt("cut_reply"))], True
    recent = takewhile(lambda each: mark_of(each) in ("cut", "notice", "summary"), reversed(history))
    if parts := [each.text for each in recent if mark_of(each) == "cut"]:
        reply = reply.model_copy(update={"content": "".join(reversed(parts)) + text})
    return [reply], False


def with_sound_calls(reply: AIMessage, used: set[str]) -> list[BaseMessage]:
    """The reply with an id of its own for each call, and an error result for each call that must not run."""
    calls, errors = list[ToolCall](), list[BaseMessage]()
    for call in (*reply.tool_calls, *reply.invalid_tool_calls):
        id = call["id"] if call["id"] and call["id"] not in used else f"call_{uuid.uuid4().hex[:12]}"
        used.add(id)
        # Providers refuse a history that holds any other name.
        name, args = re.sub(r"[^A-Za-z0-9_-]", "_", call["name"] or "unnamed")[:64], call["args"]
        if is_cut(reply) or not isinstance(args, dict):
            errors.append(ToolMessage(prompt("broken_call"), tool_call_id=id, name=name, status="error"))
            args = {}
        calls.append(ToolCall(name=name, args=args, id=id, type="tool_call"))
    extra = {key: value for key, value in reply.additional_kwargs.items() if key not in ("tool_calls", "plangate")}
    return [
        reply.model_copy(update={"tool_calls": calls, "invalid_tool_calls": [], "additional_kwargs": extra}),
        *errors,
    ]
