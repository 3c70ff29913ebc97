"""One run at a time on a thread or a run folder. The system, or Postgres, frees the lock of a process that dies."""

import asyncio
import hashlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import filelock
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from plangate.spec.errors import BusyError, StorageError
from plangate.spec.settings import Settings

CLEAN_UP_SECONDS = 2
_holders: dict[str, Callable[[], bool]] = {}


def _busy(what: str) -> BusyError:
    return BusyError(f"Another run is using {what}. Wait for it to end, or stop it.")


@asynccontextmanager
async def hold(key: str, folder: Path | None, what: str, maybe_abandoned: Callable[[], bool]) -> AsyncIterator[None]:
    """Hold `key` in this process and, given a folder for lock files, among all processes."""
    busy = _busy(what)
    key, deadline = f"{folder}:{key}", time.monotonic() + CLEAN_UP_SECONDS
    # A stream that was left with `break` is closed a moment later, when it is collected.
    while (holder := _holders.setdefault(key, maybe_abandoned)) is not maybe_abandoned:
        if not holder() or time.monotonic() > deadline:
            raise busy
        await asyncio.sleep(0.01)
    try:
        if folder is None:
            yield
            return
        name = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32]
        lock = filelock.FileLock(folder / name, blocking=False, thread_local=False)
        try:
            await asyncio.to_thread(lock.acquire)
        except filelock.Timeout:
            raise busy from None
        except OSError as error:
            raise StorageError(f"Can't write to {folder}: {error.strerror}. Free it, or set PLANGATE_HOME.") from None
        try:
            yield
        finally:
            await asyncio.shield(asyncio.to_thread(lock.release))
    finally:
        del _holders[key]


@asynccontextmanager
async def hold_thread(
    saver: Any, id: str, ns: str, settings: Settings, maybe_abandoned: Callable[[], bool]
) -> AsyncIterator[Callable[[], Awaitable[None]] | None]:
    """Gives a check that the lock still holds, if it is of a kind that can be lost."""
    what, key = f"the thread {id!r}", f"{id}\0{ns}" if ns else id
    if any(kind.__module__.startswith("langgraph.checkpoint.postgres") for kind in type(saver).__mro__):
        from plangate.runtime.advisory import locks_beside

        locks = await locks_beside(saver.conn)
        async with hold(f"{locks}:{key}", None, what, maybe_abandoned), locks.hold(key, _busy(what)) as check:
            yield check
        return
    store, folder = await _place_of(saver, settings.home)
    async with hold(f"{store}:{key}", folder, what, maybe_abandoned):
        yield None


async def _place_of(saver: Any, home: Path) -> tuple[str, Path | None]:
    """What tells this checkpointer's threads from another's, and where their lock files go."""
    if isinstance(saver, AsyncSqliteSaver):
        file = next(iter(await saver.conn.execute_fetchall("PRAGMA database_list")))[2]
    elif isinstance(saver, SqliteSaver):
        file = await asyncio.to_thread(lambda: saver.conn.execute("PRAGMA database_list").fetchone()[2])
    elif isinstance(saver, InMemorySaver):
        return str(id(saver.storage)), None
    else:
        return "", home / "locks"
    return ("", Path(f"{file}-locks")) if file else (str(id(saver.conn)), None)
