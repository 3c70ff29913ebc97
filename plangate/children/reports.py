"""Children's results, as their parent's ledger and model get them."""

from collections.abc import Sequence
from typing import Any

import orjson
from langchain_core.messages import HumanMessage

from plangate.children.recall import turn_messages
from plangate.prompts import clip, prompt
from plangate.runtime.messages import mark_of, notice, transcript
from plangate.runtime.scope import Scope
from plangate.runtime.state import Child, State, Update, add_usage

OUTCOME = ("status", "result", "error", "usage", "started", "ended")


def ending(state: State) -> Child:
    """The outcome of a loop that has ended."""
    turn = state["turn"]
    replies = (each for each in reversed(turn_messages(state)) if each.type == "ai")
    outcome: Child = {"status": "completed", "result": next((str(each.text) for each in replies), "")}
    outcome |= {"usage": add_usage(state.get("usage")), "started": turn["started"]}
    return outcome | {"status": "failed", "error": turn["error"]} if "error" in turn else outcome


def progress(state: State) -> str:
    """The latest things that an unfinished agent said and found."""
    found = [each for each in turn_messages(state) if each.type in ("ai", "tool") or mark_of(each) == "batch"]
    lines = [clip(transcript(each), 1500) for each in found[-6:]]
    return prompt("so_far", work="\n".join(lines)) if lines else ""


def outcome(child: Child) -> dict[str, Any]:
    return {key: value for key, value in child.items() if key in OUTCOME}


def report(child: Child, limit: int) -> dict[str, Any]:
    shown = {"execution_id": child["id"], "task_id": child["task_id"], "route_id": child["route"]}
    shown["status"] = child["status"]
    if result := child.get("result"):
        shown["result"] = clip(result, limit) + (prompt("long_report") if len(result) > limit else "")
    return shown | ({"error": clip(child["error"], max(limit, 300))} if "error" in child else {})


def batch(scope: Scope, children: Sequence[Child]) -> HumanMessage:
    limit = max(scope.settings.context_tokens * 3 // 2 // len(children), 100)
    ordered = sorted(children, key=lambda child: (child.get("started", float("inf")), child["number"]))
    return notice(prompt("batch", reports=orjson.dumps([report(each, limit) for each in ordered]).decode()), "batch")


def delivered(scope: Scope, state: State) -> Update:
    """The update that reports all open children, every one of which has ended."""
    ids = state["turn"]["open"]
    children = [scope.nursery.children.get(id) or state["children"][id] for id in ids]
    scope.unbilled += [child["usage"] for child in children if "usage" in child]
    scope.nursery.forget(ids)
    return {"messages": [batch(scope, children)], "children": {child["id"]: outcome(child) for child in children}}
