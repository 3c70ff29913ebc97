"""A run's entries, folded into a tree of executions."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from plangate.record.process import is_gone
from plangate.record.reader import Row

LIVE = ("queued", "running", "waiting")


@dataclass(eq=False)
class Execution:
    """A turn, a workflow, a step or a child. Times are seconds since the epoch."""

    id: str
    parent_id: str | None = None
    kind: str = "child"
    agent: str = ""
    thread_id: str = ""
    task: str = ""
    status: str = "queued"
    result: str = ""
    started: float | None = None  # None if it was skipped, or is still queued
    ended: float | None = None
    seconds: float = 0  # until its end, or else until the run's latest entry
    depth: int = 0
    critical: bool = False
    details: Row = field(default_factory=dict)
    calls: list[Row] = field(default_factory=list, repr=False)
    events: list[Row] = field(default_factory=list, repr=False)
    children: list["Execution"] = field(default_factory=list, repr=False)

    @property
    def label(self) -> str:
        return str(self.details.get("task_id") or self.agent)

    @property
    def usage(self) -> Row:
        """Its own calls and its critic's, without its children's."""
        return usage_of(self.calls)

    def said(self, type: str) -> list[Row]:
        """The data of its events of one type."""
        return [event["data"] for event in self.events if event["type"] == type]

    def walk(self) -> Iterator["Execution"]:
        yield self
        for child in self.children:
            yield from child.walk()

    def to_dict(self) -> Row:
        own = {name: value for name, value in vars(self).items() if name not in ("calls", "events", "children")}
        return own | {"label": self.label} | self.usage


def usage_of(calls: Iterable[Row]) -> Row:
    """The cached share is of the calls that reported one, and None if none did."""
    every = list(calls)
    model = [call for call in every if call["kind"] == "model"]
    sums = {name: sum(call[name] or 0 for call in model) for name in ("input_tokens", "cached_tokens", "output_tokens")}
    known = sum(call["input_tokens"] or 0 for call in model if call["cached_tokens"] is not None)
    return {
        "model_calls": len(model),
        "tool_calls": len(every) - len(model),
        **sums,
        "cached_share": sums["cached_tokens"] / known if known else None,
        "unreported_calls": sum(call["input_tokens"] is None and not call["error"] for call in model),
    }


def fold(root_id: str, entries: list[Row]) -> Execution:
    root, latest = Execution(root_id), 0.0
    found = {root_id: root}

    def execution(id: str, parent_id: str | None = None) -> Execution:
        if id not in found:
            parent = found.get(parent_id or root_id, root)
            found[id] = Execution(id, parent.id, thread_id=root.thread_id, depth=parent.depth + 1)
            parent.children.append(found[id])
        return found[id]

    for entry in entries:
        kind = entry.pop("is")
        latest = max(latest, entry.get("at") or entry.get("ended", 0))
        own = execution(entry.get("run_id") or entry["id"], entry.get("parent_id"))
        if kind == "start":
            own.kind, own.agent, own.thread_id = entry["kind"], entry["agent"], entry["thread_id"]
            own.task, own.details = own.task or entry["task"], own.details | entry["details"]
            own.status, own.result, own.ended = "running", "", None
            own.started = entry["at"] if own.started is None else own.started
        elif kind == "end":
            own.status, own.result, own.ended = entry["outcome"], entry["result"], entry["at"]
        elif kind != "event":
            own.calls.append(_call(kind, entry))
        elif entry["type"] == "agent":
            _announce(execution(entry["data"]["execution_id"], own.id), entry["data"])
        else:
            own.events.append(entry)
    process = next((entry["process"] for entry in reversed(entries) if "process" in entry), None)
    if root.status == "running" and process and is_gone(*process):
        root.status = "killed"
    for own in found.values():
        own.calls.sort(key=lambda call: call["started"])
        if own.status in LIVE and root.status not in LIVE:
            own.status = "killed" if root.status == "killed" else "cancelled"
        if own.started is not None:
            own.seconds = max((own.ended or latest) - own.started, 0)
    _mark_critical(root)
    return root


def _call(kind: str, entry: Row) -> Row:
    if kind == "model":
        entry |= {"name": entry["model"], "outcome": "error" if entry["error"] else "ok"}
    return {"kind": kind, **entry, "seconds": max(entry["ended"] - entry["started"], 0), "critical": False}


def _announce(child: Execution, data: Row) -> None:
    child.agent, child.status = child.agent or data["route_id"], data["status"]
    child.details |= {name: data[name] for name in ("task_id", "after") if name in data}


def _mark_critical(own: Execution) -> None:
    """Walk back from the end. What held a thing up is what it waited for, or else what ended last before it began."""
    own.critical = True
    spans: list[tuple[float, float, Any]] = [(call["ended"], call["started"], call) for call in own.calls]
    spans += [(each.started + each.seconds, each.started, each) for each in own.children if each.started is not None]
    spans.sort(key=lambda span: span[:2])
    ends = [round(span[0], 4) for span in spans]
    places = {span[2].id: place for place, span in enumerate(spans) if isinstance(span[2], Execution)}
    place = len(spans) - 1
    while place >= 0:
        _, started, item = spans[place]
        place = bisect_right(ends, started, hi=place) - 1
        if isinstance(item, Execution):
            _mark_critical(item)
            awaited = max((places.get(id, -1) for id in item.details.get("after", ())), default=-1)
            # Times are too coarse to order the ends of one moment. A longer gap was a wait for a free slot.
            if 0 <= awaited <= place and ends[place] - ends[awaited] < 0.05:
                place = awaited
        else:
            item["critical"] = True
