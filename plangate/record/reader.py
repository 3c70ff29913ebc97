"""Reads the record back as plain data."""

from collections.abc import Iterable
from typing import Any

import zstandard

from plangate.record.chunks import REFERENCE, digest, unpack
from plangate.record.database import Database, Place, describe, reading
from plangate.spec.errors import StorageError

Row = dict[str, Any]


class Reader:
    """Remembers the shared texts that it has met, and holds no connection between calls."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self._shared: dict[int, Any] = {}

    def roots(self, thread: str | None = None) -> list[str]:
        """The ids of the root runs, newest first. Only a chunk in which one starts has a thread."""
        test, values = ("IS NOT NULL", ()) if thread is None else ("= ?", (digest(thread),))
        sql = f"SELECT root FROM plangate_chunks WHERE thread {test} GROUP BY root ORDER BY MIN(seq) DESC"
        with reading(self.place) as database:
            return [root for (root,) in database.run(sql, *values)] if database else []

    def revision(self, root: str) -> int:
        """A number that grows whenever the run does."""
        with reading(self.place) as database:
            return database.run("SELECT COUNT(*) FROM plangate_chunks WHERE root = ?", root)[0][0] if database else 0

    def entries(self, roots: Iterable[str], *, outline: bool = False) -> dict[str, list[Row]]:
        """What each run reported, in order. An outline has only the root's own starts and ends."""
        found: dict[str, list[Row]] = {root: [] for root in roots}
        sql = f"SELECT root, body FROM plangate_chunks WHERE starts_or_ends >= {outline:d} AND root IN ({{}})"
        with reading(self.place) as database:
            if database:
                for root, body in database.run_many(f"{sql} ORDER BY seq", [(root,) for root in found]):
                    found[root] += [each for each in self._take(body) if not outline or each.get("id") == root]
                found = self._expand(database, found)
        return found

    def values(self, keys: Iterable[int]) -> dict[int, Any]:
        """Shared values by key: a tool list, or a message as [the key before it, the message]."""
        with reading(self.place) as database:
            return {key: self._expand(database, self._value(database, key)) for key in keys}

    def chains(self, heads: Iterable[int]) -> dict[int, Any]:
        """Every message of the requests that end at `heads`, as `values` gives them."""
        found: dict[int, Any] = {}
        with reading(self.place) as database:
            for key in heads:
                while key and key not in found:
                    found[key] = self._expand(database, self._value(database, key))
                    key = found[key][0]
        return found

    def _take(self, body: bytes) -> list[Row]:
        try:
            chunk = unpack(body)
        except (zstandard.ZstdError, ValueError) as error:
            raise StorageError(f"The record in {describe(self.place)} is damaged: {error}") from error
        self._shared.update((int(key), value) for key, value in chunk["shared"].items())
        return list(chunk["entries"])

    def _value(self, database: Database | None, key: int) -> Any:
        if key not in self._shared and database:
            for (body,) in database.run(
                "SELECT body FROM plangate_keys JOIN plangate_chunks USING (seq) WHERE key = ?", key
            ):
                self._take(body)
        if key not in self._shared:
            raise StorageError(f"The record in {describe(self.place)} lacks a text that this run refers to.")
        return self._shared[key]

    def _expand(self, database: Database | None, value: Any) -> Any:
        if isinstance(value, str):
            return self._value(database, int(value[1:])) if value.startswith(REFERENCE) else value
        if isinstance(value, dict):
            return {name: self._expand(database, each) for name, each in value.items()}
        return [self._expand(database, each) for each in value] if isinstance(value, list) else value


def spent(place: Place, root: str) -> dict[str, tuple[int, int, int]]:
    totals: dict[str, tuple[int, int, int]] = {}
    for call in Reader(place).entries([root])[root]:
        if call["is"] == "model":
            sent, cached, made = totals.get(call["model"], (0, 0, 0))
            totals[call["model"]] = (
                sent + (call["input_tokens"] or 0),
                cached + (call["cached_tokens"] or 0),
                made + (call["output_tokens"] or 0),
            )
    return totals
