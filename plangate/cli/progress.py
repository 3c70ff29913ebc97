"""A run's events on stderr: a live tree on a terminal, and a line for each anywhere else."""

import time
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.text import Text
from rich.tree import Tree

from plangate.cli.output import line, note

STYLES = {"running": "cyan", "completed": "green", "waiting": "yellow", "failed": "red"}
AT_WORK = ("running", "waiting", "failed")


@dataclass
class Row:
    parent: str | None
    label: str
    status: str


def remark(event: dict[str, Any]) -> str | None:
    """What an event tells a person, if it is not a change of state."""
    match event:
        case {"type": "handover_refused", "route_id": route, "reason": reason}:
            return f"Refused a handover to {line(route)}: {line(reason, 200)}"
        case {"type": "plan", "steps": steps}:
            return "Plan:" + "".join(f"\n  {_step(each)}" for each in steps)
        case {"type": "verdict", "approved": False, "validated": True, "feedback": feedback}:
            draft = f'Rejected the draft "{line(event["draft"], 200)}"' if event.get("draft") else "Rejected"
            return f"{draft}\n  {line(feedback, 400)}"
        case {"type": "verdict", "approved": True, "repairs": repairs} if repairs:
            return f"Repair {repairs} passed."
        case {"type": "unreadable", "files": files}:
            more = f"\n  and {len(files) - 20} more" if files[20:] else ""
            return "Not read, so not searched:" + "".join(f"\n  {line(each, 300)}" for each in files[:20]) + more
        case {"type": "step_changed", "step_id": step}:
            return f"The finished step {step!r} has changed in the plan. To run it again, resume with --from {step}."
        case {"type": "rows_dropped", "step_id": step, "dropped": dropped, "total": total}:
            return f"The step {step!r} leaves out {dropped} of {total} rows, which are past its max_iterations."
        case {"type": "route_chosen", "step_id": step, "route_id": route}:
            return f"The step {step!r} takes the route {route!r}."
        case {"type": "snapshot", "id": id, "label": label}:
            return f"Snapshot {id}: {line(label)}"
        case {"type": "approval", "agent": agent}:
            return f"{agent} waits for a person."
    return None


def _step(step: dict[str, Any]) -> str:
    each = f", for each of {len(step['for_each'])}" if step.get("for_each") else ""
    after = f", after {', '.join(step['depends_on'])}" if step.get("depends_on") else ""
    return line(f"{step['id']} ({step['specialist']}{each}{after}): {step['task']}", 160)


class Progress:
    def __init__(self) -> None:
        self.rows: dict[str, Row] = {}
        self.console, self.doing, self.told = Console(stderr=True), "Working", 0.0
        self.live: Live | None = None

    def __enter__(self) -> None:
        if self.console.file.isatty() and self.console.is_interactive:
            self.live = Live(console=self.console, get_renderable=self._tree, transient=True, refresh_per_second=8)
            self.live.start()

    def __exit__(self, *_: object) -> None:
        if self.live:
            self.live.stop()
            if self.rows:
                self.doing = "Steps"
                self.console.print(self._tree(), "")
        self.doing = "Working"

    def add(self, event: Any) -> None:
        match event:  # a tool may put anything on the stream
            case {"type": "agent", "execution_id": id, "status": status}:
                self.rows.pop(f"plan {event['task_id'].partition(':')[0]}", None)
                self._set(id, event["run_id"], f"{line(event['task_id'], 40)} ({event['route_id']})", status)
            case {"type": "step_progress_updated", "step_id": step, "status": status}:
                self._set(event["run_id"], None, step, "running" if status == "start" else "completed")
            case {"type": "step_failed"}:
                for id, row in self.rows.items():
                    if (row.parent, row.status) == (None, "running"):
                        self._set(id, None, row.label, "failed")
            case {"type": "plan", "steps": steps}:
                self.rows = {id: row for id, row in self.rows.items() if row.status != "planned"}
                for each in steps:
                    label = f"{line(each['id'], 40)} ({each['specialist']})"
                    if not any(row.label == label for row in self.rows.values()):
                        self.rows[f"plan {each['id']}"] = Row(event["run_id"], label, "planned")
            case {"type": "indexing", "done": done, "total": total}:
                self.doing = f"Indexing documents: {done:,} of {total:,}" if done < total else "Working"
                if not self.live and (done == total or time.monotonic() > self.told + 2):
                    self.told = time.monotonic()
                    note(f"Indexing documents: {done:,} of {total:,}")
        if text := remark(event):
            self.console.print(Text(text)) if self.live else note(text)

    def _set(self, id: str, parent: str | None, label: str, status: str) -> None:
        self.rows[id] = Row(parent, line(label), status)
        if not self.live and status != "queued":
            note(f"{line(label)}: {status}")

    def _tree(self) -> Tree:
        """What is at work comes first when not all fits, and then the newest."""
        rows, room = dict(self.rows), max(self.console.height - 4, 4)
        shown = set(sorted(rows, key=lambda id: rows[id].status in AT_WORK)[-room:])
        root, branches = Tree(Text(self.doing, "bold")), dict[str | None, Tree]()
        for id, row in rows.items():
            if id in shown:
                label = Text.assemble(row.label, " ", (row.status, STYLES.get(row.status, "dim")), no_wrap=True)
                branches[id] = branches.get(row.parent, root).add(label)
        if hidden := len(rows) - len(shown):
            root.add(Text(f"and {hidden} more", "dim"))
        return root
