"""Any checkpointer, as the loop needs it: async, and with errors that a person can act on."""

import asyncio
import copy
import sqlite3
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from langgraph.checkpoint.base import BaseCheckpointSaver, CheckpointTuple

from plangate.runtime.state import plain
from plangate.runtime.threads import background_loop
from plangate.spec.errors import StorageError

MODELLED = ("validation", "structured_response")  # stored as plain data, in pending writes too


def storable(writes: Any) -> list[tuple[str, Any]]:
    return [(key, plain(value) if key in MODELLED else value) for key, value in writes]


@contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except (sqlite3.Error, OSError, getattr(sys.modules.get("psycopg"), "Error", OSError)) as error:
        raise StorageError(
            f"The checkpoints can't be used: {error}. Check the disk or database and its permissions, then resume."
        ) from error


class Saver(BaseCheckpointSaver[Any]):
    def __init__(
        self, inner: BaseCheckpointSaver[Any], still_held: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        super().__init__(serde=inner.serde)
        self.inner, self.still_held, self.sync_only = inner, still_held, False

    async def _call(self, name: str, *args: Any, **keywords: Any) -> Any:
        if self.still_held and name.startswith("put"):
            await self.still_held()
        with storage_errors():
            if not self.sync_only:
                try:
                    return await getattr(self.inner, f"a{name}")(*args, **keywords)
                except NotImplementedError:
                    self.sync_only = True
            return await asyncio.to_thread(getattr(self.inner, name), *args, **keywords)

    async def flush(self) -> None:
        """Return once all writes are stored."""

    async def aget_tuple(self, config: Any) -> Any:
        return await self._call("get_tuple", config)

    async def aput(self, config: Any, checkpoint: Any, metadata: Any, new_versions: Any) -> Any:
        return await self._call("put", config, checkpoint, metadata, new_versions)

    async def aput_writes(self, config: Any, writes: Any, task_id: str, task_path: str = "") -> None:
        await self._call("put_writes", config, storable(writes), task_id, task_path)

    async def aget_delta_channel_history(self, *, config: Any, channels: Any) -> Any:
        return await self._call("get_delta_channel_history", config=config, channels=channels)

    async def alist(self, config: Any, **keywords: Any) -> AsyncIterator[CheckpointTuple]:
        if self.sync_only:
            found = await asyncio.to_thread(lambda: list(self.inner.list(config, **keywords)))
        else:  # all at once, since a saver holds its lock while it lists
            found = [each async for each in self.inner.alist(config, **keywords)]
        for each in found:
            yield each

    def get_next_version(self, current: Any, channel: None) -> Any:
        return current + 1 if isinstance(current, int) else self.inner.get_next_version(current, channel)


def for_sync_call(saver: Any) -> tuple[Any, asyncio.AbstractEventLoop]:
    """The checkpointer to use in a blocking call, and the event loop on which to run it."""
    loop = getattr(saver, "loop", None)
    if loop is None:
        return saver, background_loop()
    if loop.is_running() and loop is not asyncio._get_running_loop():
        return saver, loop
    # Its own loop has ended, or is the one that this call blocks, as in a notebook. Only its lock is tied to that.
    if "twin" not in vars(saver):
        twin = copy.copy(saver)
        twin.lock, twin.loop, saver.twin = asyncio.Lock(), background_loop(), twin
    return saver.twin, background_loop()
