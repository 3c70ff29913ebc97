"""Opens a turn, and puts its next item before the model."""

import time
from typing import Any

from langchain_core.messages import BaseMessage, HumanMessage

from plangate.children.leftovers import close_last_turn
from plangate.prompts import prompt
from plangate.runtime.messages import is_request, notice
from plangate.runtime.scope import Scope
from plangate.runtime.state import NO_USAGE, ORIGIN, State, Turn, Update


async def next_item(scope: Scope, state: State) -> Update:
    turn, update = state.get("turn", {}), Update(messages=[])
    count, after = len(state["messages"]), turn.get("cursor")
    if turn.get("id") != scope.id:
        update, count = await open_turn(scope, state)
        turn, after = update["turn"], None
    elif "error" in turn:  # a failed step is resumed at the item that failed
        after = turn["previous"]
    scope.state = state | {"turn": turn}
    kept: Any = {key: turn[key] for key in ("id", "start", "started", "specialist") if key in turn}
    if (item := await scope.job.item(scope, scope.state, after)) is None:
        return update | {"turn": kept | {"ask": False, "checked": False, "last": True}}
    scope.restart_clock()
    if item.note is not None:
        update["messages"].append(notice(item.note))
    if item.message is not None:
        update["messages"].append(HumanMessage(item.message))
    ask = item.message is not None or scope.kind == "turn"
    place = {"cursor": item.cursor, "previous": after, "item_start": count}
    return update | {"turn": kept | place | {"ask": ask, "checked": item.checked, "last": item.last}}


async def open_turn(scope: Scope, state: State) -> tuple[Update, int]:
    """What starts a turn afresh, and how many messages there are then."""
    update, messages = await close_last_turn(scope, state)
    start = len(messages)
    if scope.kind == "turn":
        start = next((n for n in reversed(range(start)) if is_request(messages[n])), 0)
        if page := state.get("page"):
            update["messages"].append(_with_page(messages[start], page))
            update["page"] = None
    if not state["origin"]:
        update["origin"] = ORIGIN
    turn: Turn = {"id": scope.id, "start": start, "item_start": len(messages), "started": time.time()}
    update["turn"] = turn | ({"specialist": True} if scope.depth else {})
    if scope.kind == "turn" or "turn" in state:
        fresh: Update = {
            "plan": None,
            "validation": None,
            "unplanned_handovers": 0,
            "suggestions": [],
            "usage": NO_USAGE,
        }
        update |= {key: value for key, value in fresh.items() if state.get(key, ...) != value}
    if state.get("structured_response") is not None:
        update["structured_response"] = None
    return update, len(messages)


def _with_page(message: BaseMessage, page: str) -> BaseMessage:
    note, content = prompt("page", page=page), message.content
    if message.text.endswith(note):
        return message
    added = f"{content}\n\n{note}" if isinstance(content, str) else [*content, {"type": "text", "text": note}]
    return message.model_copy(update={"content": added})
