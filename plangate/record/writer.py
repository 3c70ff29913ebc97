"""The built-in recorder. Reports are queued, and one thread for the whole process stores them in batches."""

import asyncio
import atexit
import threading
from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import cache
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from plangate.record.chunks import Packer, digest
from plangate.record.database import Database, Place, describe
from plangate.record.reader import spent
from plangate.record.recorder import Event, ModelCalled, RunCompleted, RunStarted, ToolCalled
from plangate.spec.errors import PlangateError, StorageError

_BATCH_SECONDS = 0.25
_IDLE_SECONDS = 20
_HELD_AT_MOST = 10_000
Report = tuple[str, Any]


class StoredRecorder:
    def __init__(self, place: Place, writer: "_Writer") -> None:
        self.place = place
        self._writer = writer
        self.held: list[Report] = []  # not stored yet; tried again with the next batch
        self.lost: StorageError | None = None  # for the next flush to raise

    def run_started(self, run: RunStarted) -> None:
        self._writer.put(self, "start", run)

    def run_completed(self, run: RunCompleted) -> None:
        self._writer.put(self, "end", run)

    def model_call(self, call: ModelCalled) -> None:
        # The caller may go on to append to its list.
        self._writer.put(self, "model", replace(call, messages=list(call.messages)))

    def tool_call(self, call: ToolCalled) -> None:
        self._writer.put(self, "tool", call)

    def event(self, event: Event) -> None:
        self._writer.put(self, "event", event)

    async def flush(self) -> None:
        await asyncio.wrap_future(self._writer.flush(self))

    async def spent(self, root_id: str) -> Mapping[str, tuple[int, int, int]]:
        await self.flush()
        return await asyncio.to_thread(spent, self.place, root_id)


class _Writer:
    """Keeps one connection, the last used, and gives up that and its thread when idle."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[StoredRecorder, str, Any]] = SimpleQueue()
        self._urgent = threading.Event()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._database: Database | None = None
        self._packer = Packer()
        self._last: StoredRecorder | None = None
        atexit.register(self._finish)

    def put(self, recorder: StoredRecorder, kind: str, report: Any) -> None:
        with self._lock:
            self._last = recorder
            self._queue.put((recorder, kind, report))
            if self._thread is None or not self._thread.is_alive():  # no thread survives a fork
                self._thread = threading.Thread(target=self._work, name="plangate-record", daemon=True)
                self._thread.start()

    def flush(self, recorder: StoredRecorder) -> Future[None]:
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()  # so that a waiter who is cancelled can't cancel it under the thread
        self.put(recorder, "flush", done)
        self._urgent.set()
        return done

    def _finish(self) -> None:
        if self._last and self._thread and self._thread.is_alive():
            wait([self.flush(self._last)], timeout=5)

    def _work(self) -> None:
        self._database = None
        while True:
            try:
                items = [self._queue.get(timeout=_IDLE_SECONDS)]
            except Empty:
                self._reset()
                with self._lock:
                    if self._queue.empty():
                        self._thread = None
                        return
                continue
            self._urgent.wait(_BATCH_SECONDS)
            self._urgent.clear()
            items += [self._queue.get() for _ in range(self._queue.qsize())]
            for recorder, kind, report in items:
                if kind != "flush":
                    recorder.held.append((kind, report))
            errors = {recorder: self._store_held(recorder) for recorder in {item[0] for item in items}}
            for recorder, kind, done in items:
                if kind != "flush":
                    continue
                if error := errors[recorder] or recorder.lost:
                    recorder.lost = None
                    done.set_exception(error)
                else:
                    done.set_result(None)

    def _store_held(self, recorder: StoredRecorder) -> PlangateError | None:
        while recorder.held:
            reused = self._database is not None
            try:
                self._store(recorder.place, recorder.held)
            except PlangateError as error:
                self._reset()
                if reused:  # its file may have been deleted since, or its server restarted
                    continue
                if len(recorder.held) <= _HELD_AT_MOST:
                    return error
                recorder.lost = StorageError(f"Part of the record was lost. {error}")
            except Exception as error:  # a report that can't be encoded must not end the thread, or block later ones
                self._reset()
                recorder.lost = StorageError(f"Part of the record in {describe(recorder.place)} was lost: {error!r}")
            recorder.held = []
        return None

    def _store(self, place: Place, reports: list[Report]) -> None:
        place = place.absolute() if isinstance(place, Path) else place
        if self._database and self._database.place != place:
            self._disconnect()
        database = self._database = self._database or Database(place, create=True)
        by_root = defaultdict(list)
        for kind, report in reports:
            by_root[report.root_id].append((kind, report))
        stored_in: dict[int, int] = {}
        database.begin()
        for root, own in by_root.items():
            shared = self._packer.shared = {}
            entries = [self._packer.entry(database.identity, kind, report) for kind, report in own]
            known = database.run_many("SELECT key FROM plangate_keys WHERE key IN ({})", [(key,) for key in shared])
            for (key,) in known:
                del shared[key]
            new = {key: value for key, value in shared.items() if key not in stored_in}
            [(seq,)] = database.run(
                "INSERT INTO plangate_chunks (root, thread, starts_or_ends, body) VALUES (?, ?, ?, ?) RETURNING seq",
                root,
                next((digest(report.thread_id) for kind, report in own if kind == "start" and report.id == root), None),
                int(any(entry.get("id") == root for entry in entries)),
                self._packer.pack(entries, new),
            )
            stored_in |= dict.fromkeys(new, seq)
        # In order, so that two machines which add the same keys can't deadlock.
        database.run_many("INSERT INTO plangate_keys VALUES {} ON CONFLICT DO NOTHING", sorted(stored_in.items()))
        database.run("COMMIT")

    def _disconnect(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def _reset(self) -> None:
        self._disconnect()
        self._packer = Packer()  # the old one takes what it has seen for stored


_the_writer = cache(_Writer)


@cache
def recorder_for(place: Place) -> StoredRecorder:
    return StoredRecorder(place, _the_writer())
