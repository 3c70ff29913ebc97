"""LangGraph's SQLite checkpointers, driven at less cost. The tables and the code that fills them stay LangGraph's.

A step's writes and its checkpoint go to the database's thread together, as one transaction.
"""

import asyncio
import copy
import sqlite3
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from plangate.runtime.pregel import on_database_thread
from plangate.runtime.saver import Saver, storable, storage_errors
from plangate.runtime.sqlite_history import read_history

LINGER = 0.005  # seconds that a task's writes wait for their step's checkpoint


def is_stock(saver: Any) -> bool:
    """A subclass, or an instance with a method replaced, must see each call."""
    return type(saver) in (SqliteSaver, AsyncSqliteSaver) and not any(
        hasattr(type(saver), name) and callable(value) for name, value in vars(saver).items() if name != "serde"
    )


def counting(saver: Any) -> Any:
    """The checkpointer with numbers for versions. Its own have 50 characters, and are half of each checkpoint.

    A thread that has those keeps them, since the two kinds can't be compared.
    """
    twin = copy.copy(saver)
    twin.get_next_version = lambda now, _: saver.get_next_version(now, None) if isinstance(now, str) else (now or 0) + 1
    return twin


class _Tables(SqliteSaver):
    """Its caller holds the lock, and ends the transaction."""

    @contextmanager
    def cursor(self, transaction: bool = True) -> Iterator[sqlite3.Cursor]:
        yield self.conn.cursor()


class BatchedSaver(Saver):
    """For one run. After a failure it stores nothing more, as a checkpoint without its writes would be a hole."""

    def __init__(self, inner: Any, versions: Any) -> None:
        super().__init__(inner)
        self.get_next_version = versions.get_next_version  # type: ignore[method-assign]
        self._queue: deque[Callable[[_Tables], Any]] = deque()
        self._queued = self._stored = 0
        self._error: Exception | None = None
        self._lingering: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None

    async def aput(self, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        self._add(lambda tables: tables.put(config, checkpoint, metadata, new_versions))
        # What follows these only puts the input into the state, so they can wait for the next.
        if metadata["source"] == "input" or checkpoint["versions_seen"].keys() <= {"__input__", "__start__"}:
            self._linger()
        else:
            await self.flush()
        place = {key: config["configurable"][key] for key in ("thread_id", "checkpoint_ns")}
        return {"configurable": place | {"checkpoint_id": checkpoint["id"]}}

    async def aput_writes(self, config: Any, writes: Any, task_id: str, task_path: str = "") -> None:
        writes = storable(writes)
        self._add(lambda tables: tables.put_writes(config, writes, task_id, task_path))
        self._linger()

    def _linger(self) -> None:
        self._timer = self._timer or asyncio.get_running_loop().call_later(LINGER, self._stop_lingering)

    def _add(self, work: Callable[[_Tables], Any]) -> None:
        self._queue.append(work)
        self._queued += 1

    def _stop_lingering(self) -> None:
        async def flush() -> None:
            with suppress(Exception):  # the next flush raises it
                await self.flush()

        self._lingering.add(task := asyncio.create_task(flush()))
        task.add_done_callback(self._lingering.discard)

    async def close(self) -> None:
        try:
            await self.flush()
        finally:
            await asyncio.gather(*self._lingering)

    async def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
        await self._in_database(lambda tables: None, unless_stored=self._queued)

    async def aget_tuple(self, config: Any) -> Any:
        return await self._in_database(lambda tables: tables.get_tuple(config))

    async def alist(self, config: Any, **keywords: Any) -> Any:
        for each in await self._in_database(lambda tables: list(tables.list(config, **keywords))):
            yield each

    async def aget_delta_channel_history(self, *, config: Any, channels: Any) -> Any:
        return await self._in_database(lambda tables: read_history(self.inner, tables, config, channels))

    async def _in_database(self, read: Callable[[_Tables], Any], unless_stored: float = float("inf")) -> Any:
        """Store what is queued, and then read."""
        inner: Any = self.inner

        def work(connection: sqlite3.Connection) -> Any:
            if self._error:
                raise self._error
            tables, count = _Tables(connection, serde=inner.serde), len(self._queue)
            tables._has_task_path = inner._has_task_path
            try:
                with connection:
                    for _ in range(count):
                        self._queue.popleft()(tables)
            except Exception as error:
                self._error = error
                raise
            self._stored += count
            return read(tables)

        def locked() -> Any:
            with inner.cursor(transaction=False):
                return work(inner.conn)

        with storage_errors():
            if self._stored >= unless_stored:
                return None
            if isinstance(inner, SqliteSaver):
                return await asyncio.to_thread(locked)
            if not inner.is_setup:
                await inner.setup()
            async with inner.lock:
                return None if self._stored >= unless_stored else await on_database_thread(inner.conn, work)
