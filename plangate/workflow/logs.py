"""The logs of the plan format. A turn's files hold that turn alone, so they grow in step with the conversation."""

import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import orjson

from plangate.runtime.calls import ModelCall, Proceed, ToolCall
from plangate.runtime.messages import ROLES, exchanges, is_reply, is_request, mark_of
from plangate.runtime.state import State
from plangate.spec.errors import StorageError
from plangate.workflow.site import SESSION, Site
from plangate.workspace.disk import replace_file, replace_in


def save(path: Path, value: Any, folder: int | None = None) -> None:
    """Where agents can write, give the file's `folder`, opened."""
    raw = orjson.dumps(value, default=str, option=orjson.OPT_INDENT_2)
    try:
        replace_file(path, raw) if folder is None else replace_in(folder, Path(path.name), [raw])
    except OSError as error:
        raise StorageError(f"Can't write {path}: {error.strerror}. Make room or allow it, then resume.") from None


def load(path: Path) -> Any:
    return orjson.loads(path.read_bytes()) if path.is_file() else None


def when(seconds: float | None = None) -> str:
    return datetime.fromtimestamp(seconds or time.time(), UTC).isoformat()


async def timed(call: ModelCall | ToolCall, proceed: Proceed) -> Any:
    """A decorator that notes each call for the turn's timing log."""
    started = time.time()
    try:
        return await proceed(call)
    finally:
        name = {"model": call.model_name} if isinstance(call, ModelCall) else {"tool_name": call.name}
        span = name | {"started_at": when(started), "duration_ms": round((time.time() - started) * 1000)}
        call.scope.memo.setdefault("spans", []).append(span)


class TurnLog:
    """Writes the turns of one execution. A turn is an item's message or a repair, with all that answers it."""

    def __init__(self, site: Site, first_number: int) -> None:
        self.site, self.number, self.position = site, first_number, 0

    def write(self, state: State, spans: list[dict[str, Any]]) -> None:
        """Those that are not on disk yet. Blocks."""
        messages = state["messages"]
        self.position = max(self.position, state["turn"]["start"])
        opens = [
            n
            for n in range(self.position, len(messages))
            if is_request(messages[n]) or mark_of(messages[n]) == "repair"
        ]
        for start, end in zip(opens, [*opens[1:], len(messages)], strict=False):
            stem = self.site.logs / "execution" / f"execution-attempt-1-iteration-{self.number}"
            if not Path(f"{stem}.json").exists():
                self._write(stem, state, messages[start:end], spans if end == len(messages) else [])
            self.number += 1
        self.position = len(messages)

    def _write(self, stem: Path, state: State, messages: Sequence[Any], spans: list[dict[str, Any]]) -> None:
        labels, now = self.site.labels, when()
        asked, ran = ([span for span in spans if key in span] for key in ("model", "tool_name"))
        usage = [each.usage_metadata or {} for each in messages if each.type == "ai"]
        calls = [
            {"tool_name": call["name"], "tool_args": call["args"], "status": result.status}
            for call, result in exchanges(messages)
        ]
        started = min((span["started_at"] for span in spans), default=now)
        duration = round((datetime.fromisoformat(now) - datetime.fromisoformat(started)).total_seconds() * 1000)
        timing = {"started_at": started, "completed_at": now, "duration_ms": duration}
        timing |= {"llm_duration_ms": sum(each["duration_ms"] for each in asked)}
        timing |= {"tool_duration_ms": sum(each["duration_ms"] for each in ran)}
        common = labels | {
            "llm_call_count": len(usage),
            "tool_call_count": len(calls),
            "timing": timing,
            "timestamp": now,
        }
        common["sub_agent_calls"] = _call_records(state, messages)
        detail = {"schema_version": 2, "agent": timing, "llm": asked, "tools": ran, "breakdown": timing}
        save(Path(f"{stem}-timing.json"), labels | detail | {"trace_spans": asked + ran})
        said = {"conversation_history": history(messages), "llm_calls": asked, "tool_calls": calls}
        save(Path(f"{stem}-conversation.json"), common | {"retry_attempt": 1, "loop_iteration": self.number} | said)
        summary = {
            "attempt": 1,
            "iteration": self.number,
            "model": asked[0]["model"] if asked else None,
            "execution_result": next((each.text for each in reversed(messages) if is_reply(each)), ""),
            "message_count": len(messages),
            "total_input_tokens": sum(each.get("input_tokens", 0) for each in usage),
            "total_output_tokens": sum(each.get("output_tokens", 0) for each in usage),
            "total_tokens": sum(each.get("total_tokens", 0) for each in usage),
        }
        save(Path(f"{stem}.json"), common | timing | summary)


def _call_records(state: State, messages: Sequence[Any]) -> list[Mapping[str, Any]]:
    batches = [orjson.loads(each.text.partition("\n")[2]) for each in messages if mark_of(each) == "batch"]
    children = [state["children"][report["execution_id"]] for batch in batches for report in batch]
    return [
        {
            "index": child["number"],
            "execution_id": child["id"],
            "task_id": child["task_id"],
            "route_id": child["route"],
            "agent_type": "generic" if child["route"] == "generic" else "predefined",
            "instructions": child["instructions"],
            "called_at": when(child.get("started")),
            "execution_time": max(child.get("ended", 0) - child.get("started", float("inf")), 0),
            "success": child["status"] == "completed",
            "result": child.get("result", ""),
            "error": child.get("error"),
        }
        for child in children
    ]


def history(messages: Sequence[Any]) -> list[dict[str, Any]]:
    entries: list[dict[str, Any]] = []
    for message in messages:
        entries += [{"role": ROLES.get(message.type, "user"), "content": message.text}] if message.text else []
        for call in getattr(message, "tool_calls", ()):
            entries.append({"role": "tool_call", "tool_name": call["name"], "tool_args": call["args"]})
    return [{"index": index, **entry} for index, entry in enumerate(entries)]


def save_session(site: Site, id: str, status: str, messages: Sequence[Any]) -> None:
    """A route's calls share one session. Agents can write where it is shown, so the one in logs/ is the original."""
    kept = site.logs.parent.parent if site.parent else site.logs
    earlier = load(kept / SESSION)
    if earlier and earlier["session_id"] != id:
        save(kept / "archive" / f"session-{earlier['session_id']}.json", earlier)
        earlier = None
    session = {"session_id": id, **site.labels, "status": status, "updated_at": when()}
    session["created_at"] = earlier["created_at"] if earlier else when()
    session |= {"execution_turn_count": sum(map(is_request, messages)), "conversation_history": history(messages)}
    save(kept / SESSION, session)
    if (shown := site.session) and not shown.is_dir():
        with site.opened(shown.parent) as folder:
            save(shown, session, folder)
