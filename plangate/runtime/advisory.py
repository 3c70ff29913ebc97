"""Thread locks in Postgres. One connection holds all of a process's, so they never starve the checkpointer's pool."""

import asyncio
import hashlib
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict, make_conninfo

from plangate.runtime import threads
from plangate.spec.errors import BusyError, StorageError

KEY = "hashtextextended(concat('plangate', current_schema(), %s::text), 0)"
# A machine that vanishes closes nothing. With these, both ends give up on the other after about 25 seconds.
OURS = {"connect_timeout": 10, "keepalives_idle": 10, "keepalives_interval": 5, "tcp_user_timeout": 25_000}
THEIRS = "SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_user_timeout = 25000"


async def locks_beside(source: Any) -> "Locks":
    """The locks in the database of a checkpointer's connection or pool."""
    if hasattr(source, "info"):
        return _locks(make_conninfo(source.info.dsn, password=source.info.password or None))
    url, options = [await threads.call(each) if callable(each) else each for each in (source.conninfo, source.kwargs)]
    known = {each.keyword.decode() for each in psycopg.pq.Conninfo.get_defaults()}
    return _locks(make_conninfo(url or "", **{name: options[name] for name in known.intersection(options or ())}))


class Locks:
    def __init__(self, url: str) -> None:
        self._options: dict[str, Any] = OURS | conninfo_to_dict(url)
        self._worker = ThreadPoolExecutor(1)  # in order, so a release follows even a take whose caller was cancelled
        self._connection: Any = None
        self._held: dict[str, Any] = {}  # the connection that took each

    @asynccontextmanager
    async def hold(self, key: str, busy: BusyError) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        key = hashlib.sha256(key.encode(errors="replace")).hexdigest()

        async def check() -> None:
            await self._run("was lost", lambda: self._held[key].execute("SELECT 1"))

        try:
            if not await self._run("can't be taken", lambda: self._take(key)):
                raise busy
            yield check
        finally:
            await asyncio.shield(asyncio.wrap_future(self._worker.submit(self._release, key)))

    async def _run(self, failure: str, work: Callable[[], Any]) -> Any:
        try:
            return await asyncio.wrap_future(self._worker.submit(work))
        except psycopg.Error as error:
            raise StorageError(f"The thread's lock in Postgres {failure}: {error}\nCheck it, then resume.") from None

    def _take(self, key: str) -> bool:
        try:
            self._connection.execute("SELECT 1")
        except (AttributeError, psycopg.Error):
            self._connection = psycopg.connect(autocommit=True, prepare_threshold=None, **self._options)
            self._connection.execute(THEIRS)
        if self._connection.execute(f"SELECT pg_try_advisory_lock({KEY})", [key]).fetchone()[0]:
            self._held[key] = self._connection
        return key in self._held

    def _release(self, key: str) -> None:
        if connection := self._held.pop(key, None):
            with suppress(psycopg.Error):  # it went with the connection
                connection.execute(f"SELECT pg_advisory_unlock({KEY})", [key])
        if self._connection and not self._held:
            self._connection.close()


_locks = cache(Locks)
