"""Reads what a run recorded."""

import builtins
from collections import defaultdict
from functools import cached_property
from pathlib import Path
from typing import Any

from plangate.record.database import Place, describe
from plangate.record.reader import Reader, Row
from plangate.spec.errors import InputError
from plangate.spec.settings import Settings
from plangate.viewer.misses import keys_of, misses
from plangate.viewer.tree import Execution, fold, usage_of

Rows = builtins.list[Row]  # inside Run, `list` is its method
_LISTED = ("id", "kind", "agent", "thread_id", "task", "status", "result", "started", "ended", "details")
_TOKENS = ("input_tokens", "cached_tokens", "output_tokens")
_CALL_COLUMNS = (
    *("run_id", "agent", "kind", "name", "purpose", "outcome", "started", "ended", "seconds", "critical"),
    *(*_TOKENS, "args", "result", "error"),
)


def place_of(home: str | Path | None, database_url: str | None) -> Place:
    """An argument wins over the settings, and a database over a home."""
    if database_url or home is not None:
        return database_url or Path(home or ".").expanduser().absolute()
    settings = Settings()
    return settings.postgres or settings.home


def listed(reader: Reader, ids: list[str]) -> Rows:
    roots = [fold(id, entries) for id, entries in reader.entries(ids, outline=True).items()]
    return [{name: getattr(root, name) for name in _LISTED} for root in roots]


def find(reader: Reader, id: str | None) -> str:
    ids, where = reader.roots(), describe(reader.place)
    if not ids:
        raise InputError(f"No run is recorded in {where}.")
    if id is None or id in ids:
        return id or ids[0]
    found = [each for each in ids if each.lower().startswith(id.strip().lower())] if id.strip() else []
    if not found:
        raise InputError(f"No run in {where} begins with {id!r}. `plangate runs` lists them.")
    if len(found) > 1:
        raise InputError(
            f"{len(found)} runs begin with {id!r}, such as {found[0]} and {found[1]}. Give more of the id."
        )
    return found[0]


class Run:
    """A turn or a workflow run, as it was when it was opened. docs/runs.md describes the fields."""

    def __init__(self, reader: Reader, id: str) -> None:
        self.id, self._reader = id, reader
        self.root = fold(id, reader.entries([id])[id])
        self.status, self.task, self.result = self.root.status, self.root.task, self.root.result
        self.executions = list(self.root.walk())
        self.call_rows = sorted((call for own in self.executions for call in own.calls), key=lambda c: c["started"])
        self.usage = usage_of(self.call_rows)
        self.verdict = next(reversed(self.root.said("verdict")), None)

    @classmethod
    def open(cls, id: str | None = None, home: str | Path | None = None, database_url: str | None = None) -> "Run":
        """The run with this id or this beginning of one, or else the latest."""
        reader = Reader(place_of(home, database_url))
        return cls(reader, find(reader, id))

    @staticmethod
    def list(
        home: str | Path | None = None,
        database_url: str | None = None,
        *,
        thread: str | None = None,
        limit: int | None = None,
    ) -> Rows:
        """One dict for each run, newest first."""
        if limit is not None and limit < 0:
            raise InputError(f"The limit is a number of runs, so it can't be {limit}.")
        reader = Reader(place_of(home, database_url))
        return listed(reader, reader.roots(thread)[:limit])

    @property
    def usage_by_agent(self) -> dict[str, Row]:
        calls = defaultdict(list)
        for call in self.call_rows:
            calls[call["agent"]].append(call)
        return {agent: usage_of(own) for agent, own in calls.items()}

    @cached_property
    def shared(self) -> dict[int, Any]:
        """What model calls refer to by key: tool lists, and messages as [the key before it, the message]."""
        return self._shared_by(self.call_rows)

    def _shared_by(self, calls: Rows) -> dict[int, Any]:
        calls = [call for call in calls if call["kind"] == "model"]
        messages = self._reader.chains(call["reply"] or call["request"] for call in calls)
        return messages | self._reader.values({call["tools"] for call in calls})

    def request(self, number: int) -> Row:
        """The system prompt, tools, messages and reply of the model call in this row of `calls`."""
        call, shared = self.call_rows[number], self.shared
        if call["kind"] != "model":
            raise InputError(f"Call {number} is of the tool {call['name']!r}, and only a model call has a request.")
        return {
            "system": call["system"],
            "tools": shared[call["tools"]],
            "messages": [shared[key][1] for key in keys_of(call["request"], shared)],
            "reply": call["reply"] and shared[call["reply"]][1],
        }

    @cached_property
    def cache_misses(self) -> Rows:
        """The model calls that missed the prompt cache, each with the first place where its prompt changed."""
        # Runs with no thread may be different people's, so none is shown another's prompt.
        turns = self._reader.roots(self.root.thread_id) if self.root.thread_id else []
        before = turns[turns.index(self.id) + 1 :][:1] if self.id in turns else []
        earlier = [call for id in before for call in _answered(Run(self._reader, id).call_rows)]
        numbers = {id(call): number for number, call in enumerate(self.call_rows)}
        return [
            {"call": numbers[id(call)], **{name: call[name] for name in ("run_id", "agent", *_TOKENS)}, **reason}
            for call, reason in misses(earlier, _answered(self.call_rows), self.shared | self._shared_by(earlier))
        ]

    def to_dict(self) -> Row:
        """The run as JSON data, without prompts."""
        return {name: getattr(self.root, name) for name in _LISTED} | {
            "seconds": self.root.seconds,
            "verdict": self.verdict,
            "usage": self.usage,
            "usage_by_agent": self.usage_by_agent,
            "steps": [each.to_dict() for each in self.executions],
            "calls": [{name: call.get(name) for name in _CALL_COLUMNS} for call in self.call_rows],
            "events": sorted((event for each in self.executions for event in each.events), key=lambda e: e["at"]),
        }

    @property
    def calls(self) -> Any:
        """A pandas data frame with a row for each model call and tool call."""
        return _frame(self.call_rows, _CALL_COLUMNS)

    @property
    def steps(self) -> Any:
        """A pandas data frame with a row for each execution: the run itself, its steps and its children."""
        return _frame([each.to_dict() for each in self.executions], tuple(Execution("").to_dict()))

    def __repr__(self) -> str:
        return f"<Run {self.id} of {self.root.agent}: {self.status}, {len(self.call_rows)} calls>"

    def _repr_html_(self) -> str:
        from plangate.viewer.page import Page

        return Page(self).inline()


def _answered(calls: Rows) -> Rows:
    return [call for call in calls if call["kind"] == "model" and not call["error"]]


def _frame(rows: Rows, columns: tuple[str, ...]) -> Any:
    try:
        import pandas  # type: ignore[import-untyped]
    except ImportError:
        raise InputError("Data frames need pandas: pip install 'plangate[notebooks]'") from None
    frame = pandas.DataFrame(rows, columns=columns).astype(dict.fromkeys(_TOKENS, "Int64"))
    for name in "started", "ended":
        frame[name] = pandas.to_datetime(frame[name], unit="s", utc=True)
    return frame
