"""Reads a thread's history only as far back as this process has not read it before."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.messages import BaseMessage
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.sqlite import SqliteSaver

THREADS_KEPT = 128
WHERE = "WHERE thread_id = ?1 AND checkpoint_ns = ?2 AND checkpoint_id"
ROWS_BEFORE = f"SELECT (SELECT count(*) FROM checkpoints {WHERE} < ?3) + (SELECT count(*) FROM writes {WHERE} < ?3)"


@dataclass
class Known:
    """The history up to one checkpoint, and what shows that it still holds."""

    id: str = ""
    rows: Any = None  # fewer, if something was deleted
    history: dict[str, Any] = field(default_factory=dict)
    values: list[Any] = field(default_factory=list)  # callers get these in the end, and may change them
    copies: list[Any] = field(default_factory=list)

    def is_changed(self) -> bool:
        try:
            return self.values != self.copies
        except (ValueError, TypeError):  # an array in a tool's artifact can't say whether it equals another
            return True


_known: WeakKeyDictionary[Any, dict[tuple[str, str], Known]] = WeakKeyDictionary()


def read_history(owner: Any, tables: SqliteSaver, config: Any, channels: Any) -> dict[str, Any]:
    conf, threads = config["configurable"], _known.setdefault(owner, {})
    place, id = (str(conf["thread_id"]), conf.get("checkpoint_ns", "")), conf["checkpoint_id"]
    known = threads.pop(place, Known())
    recent = known.history.keys() >= set(channels) and _since(tables, known, place, config, channels)
    if not recent:
        known, recent = Known(), dict(tables.get_delta_channel_history(config=config, channels=channels))
    for name, each in recent.items():
        earlier = {"writes": []} if "seed" in each else known.history.get(name, {"writes": []})
        known.history[name] = earlier | each | {"writes": earlier["writes"] + each["writes"]}
        new = [*_changeable(each.get("seed")), *(value for write in each["writes"] for value in _changeable(write[2]))]
        known.values += new
        known.copies += map(deepcopy, new)
    known.history = {name: known.history[name] for name in recent}
    known.id, known.rows = id, tables.conn.execute(ROWS_BEFORE, (*place, id)).fetchall()
    threads[place] = known
    if len(threads) > THREADS_KEPT:
        del threads[next(iter(threads))]
    return known.history


def _since(tables: SqliteSaver, known: Known, place: tuple[str, str], config: Any, channels: Any) -> Any:
    """What followed the known checkpoint. Nothing, for a fork that doesn't descend from it, or if it is out of date."""
    if known.is_changed() or known.rows != tables.conn.execute(ROWS_BEFORE, (*place, known.id)).fetchall():
        return None
    walked = []

    def get_tuple(config: Any) -> Any:
        if (saved := tables.get_tuple(config)) is None or saved.checkpoint["id"] < known.id:
            return None
        walked.append(saved.checkpoint["id"])
        return saved

    reader: Any = SimpleNamespace(get_tuple=get_tuple)
    recent = BaseCheckpointSaver.get_delta_channel_history(reader, config=config, channels=channels)
    return recent if walked[-1:] == [known.id] else None


def _changeable(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _changeable(each)
    else:
        yield vars(value) if isinstance(value, BaseMessage) else value
