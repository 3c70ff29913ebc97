"""Taking snapshots of folders, and bringing them back."""

import json
import os
import sqlite3
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal, NamedTuple

from plangate.spec.errors import InputError
from plangate.workspace import disk
from plangate.workspace.snapshot_store import open_store

CHUNK, DIGEST = 256 * 1024, 32
BUSY_SECONDS = 30.0
MAX_FILE_BYTES = 10_000_000_000


class Entry(NamedTuple):
    kind: str  # folder, link, file or database
    mode: int
    content: bytes


State = dict[str, Entry]
Found = dict[str, tuple[int, str | None]]


@dataclass(frozen=True)
class Change:
    """One thing that a restore would do."""

    action: Literal["create", "revert", "delete"]
    path: Path

    def __str__(self) -> str:
        return f"{self.action} {self.path}"


class Snapshots:
    """Snapshots of `folders`, without `exclude` and `home`. The methods block; many callers may use them at once."""

    def __init__(self, home: Path, folders: Sequence[Path], exclude: Sequence[Path] = ()) -> None:
        self.home, self.folders, self.exclude = home, tuple(folders), tuple(exclude)

    def take(self, label: str) -> str:
        """Store the folders as they are now, and return the snapshot's id."""
        id, now = os.urandom(6).hex(), datetime.now(UTC).isoformat()
        with open_store(self.home, "take a snapshot") as store:
            folders, exclude = _real(self.folders), _real(self.exclude)
            found = self._scan()  # before the lock, so that takers wait only for each other's changes
            store.execute("BEGIN IMMEDIATE")
            store.execute("INSERT OR IGNORE INTO scopes (folders) VALUES (?)", [json.dumps(folders)])
            (scope,) = store.execute("SELECT scope FROM scopes WHERE folders = ?", [json.dumps(folders)]).fetchone()
            row = id, label.encode(errors="replace").decode(), now, scope, json.dumps(exclude)
            number = store.execute("INSERT INTO snapshots VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid
            latest = "scope = ? AND until IS NULL AND path = ?"
            for path, old, new in list(self._differences(store, scope, found, keep=True)):
                key = scope, os.fsencode(path)
                if new == old:
                    store.execute(f"UPDATE entries SET stamp = ? WHERE {latest}", (found[path][1], *key))
                    continue
                store.execute(f"UPDATE entries SET until = ? WHERE {latest}", (number, *key))
                if new:
                    values = *key, *new, found[path][1], number
                    store.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, NULL)", values)
            store.execute("COMMIT")
        return id

    def changes(self, id: str) -> list[Change]:
        """What `restore` would do. Stores nothing."""
        with open_store(self.home, f"compare with snapshot {id}") as store:
            found = self._scan()
            store.execute("BEGIN")
            scope, number, exclude = self._find(store, id)
            now = _state(store, scope, 2**62)
            for path, _, new in self._differences(store, scope, found, keep=False):
                now.pop(path, None)
                now.update({path: new} if new else {})
            return self._changes(now, _state(store, scope, number), exclude)

    def restore(self, id: str) -> str:
        """Bring the folders back to a snapshot. Takes one first and returns its id, which undoes the restore."""
        with open_store(self.home, f"read snapshot {id}") as store:
            scope, number, exclude = self._find(store, id)
        undo = self.take(f"before restoring {id}")
        with open_store(self.home, f"finish restoring {id} (snapshot {undo} has the files as they were)") as store:
            now, wanted = _state(store, scope, self._find(store, undo)[1]), _state(store, scope, number)
            paths = [str(change.path) for change in self._changes(now, wanted, exclude)]
            # A read-only folder has to be opened for the work in it, and gets its mode back last.
            folders = {each for path in paths for each in (path, str(Path(path).parent))}
            for path in sorted(folders):
                if path in now and now[path].kind == "folder" and ~now[path].mode & 0o700:
                    Path(path).chmod(now[path].mode | 0o700)
            for path in reversed(paths):
                if path in now and (path not in wanted or wanted[path].kind != now[path].kind):
                    _remove(Path(path), now[path])
            for path in paths:
                if path in wanted:
                    self._put(store, Path(path), wanted[path], now.get(path))
            for path in sorted(folders & wanted.keys(), reverse=True):
                if wanted[path].kind == "folder" and stat.S_IMODE(os.lstat(path).st_mode) != wanted[path].mode:
                    Path(path).chmod(wanted[path].mode)
        return undo

    def _find(self, store: sqlite3.Connection, id: str) -> tuple[int, int, list[str]]:
        sql = "SELECT scope, number, exclude FROM snapshots JOIN scopes USING (scope) WHERE id = ? AND folders = ?"
        if not (row := store.execute(sql, (id, json.dumps(_real(self.folders)))).fetchone()):
            raise InputError(f"There is no snapshot {id!r} of {', '.join(map(str, self.folders))}.")
        return row[0], row[1], json.loads(row[2])

    def _scan(self) -> Found:
        """Each path's mode, and a stamp that changes whenever it does, or None where that can't be relied on."""
        found: Found = {}
        closed = {*_real([*self.exclude, self.home, self.home / "snapshots"])}
        pending, started = _real(self.folders), time.time_ns()
        while pending:
            path = pending.pop()
            if path in closed or f"/{disk.UNFINISHED}" in path or disk.is_sidecar(path):
                continue
            with suppress(FileNotFoundError, NotADirectoryError):
                info = os.lstat(path)
                if stat.S_ISDIR(info.st_mode):
                    pending += [entry.path for entry in os.scandir(path)]
                elif info.st_size > MAX_FILE_BYTES:
                    raise OSError(f"{path} is over {MAX_FILE_BYTES:,} bytes; move it out of the workspace")
                elif not info.st_size % 512:  # perhaps a database, which in WAL mode changes while its file does not
                    if os.access(f"{path}-wal", os.F_OK):
                        found[path] = info.st_mode, None
                        continue
                    info = os.lstat(path)  # again, since the WAL may have just been folded in
                # A second write within the same tick of the disk's clock would leave the same times.
                tick = 50_000_000 if info.st_ctime_ns % 10**9 else 2 * 10**9
                stamp = f"{info.st_ino} {info.st_size} {info.st_mtime_ns} {info.st_ctime_ns}"
                found[path] = info.st_mode, stamp if started - info.st_ctime_ns > tick else None
        return found

    def _differences(
        self, store: sqlite3.Connection, scope: int, found: Found, *, keep: bool
    ) -> Iterator[tuple[str, Entry | None, Entry | None]]:
        """The paths that may differ from the latest snapshot, as they were and as they are."""
        sql = "SELECT path, stamp, kind, mode, content FROM entries WHERE scope = ? AND until IS NULL"
        rows = {os.fsdecode(row[0]): row for row in store.execute(sql, [scope])}
        for path, (mode, stamp) in found.items():
            row = rows.pop(path, None)
            if not (row and stamp and stamp == row[1]):
                old, new = Entry(*row[2:]) if row else None, None
                with suppress(FileNotFoundError, NotADirectoryError):
                    new = self._read(store if keep else None, Path(path), mode)
                yield path, old, new
        yield from ((path, Entry(*row[2:]), None) for path, row in rows.items())

    def _read(self, store: sqlite3.Connection | None, path: Path, mode: int) -> Entry | None:
        if stat.S_ISDIR(mode):
            return Entry("folder", stat.S_IMODE(mode), b"")
        if stat.S_ISLNK(mode):
            return Entry("link", 0, os.readlink(bytes(path)))  # noqa: PTH115 (Path would tidy the target)
        if not stat.S_ISREG(mode):
            return None
        if disk.is_database(path):
            with self._scratch() as copy:
                if _copy_database(path, copy):
                    return Entry("database", stat.S_IMODE(mode), _digests(store, copy))
        return Entry("file", stat.S_IMODE(mode), _digests(store, path))

    def _changes(self, now: State, wanted: State, excluded_then: list[str]) -> list[Change]:
        """What either snapshot left out stays as it is, and so do the folders that lead to it."""
        closed = [Path(path) for path in (*excluded_then, *_real([*self.exclude, self.home]))]
        closed = [path for path in closed if any(path.is_relative_to(folder) for folder in _real(self.folders))]
        paths = sorted(Path(path) for path in now.keys() | wanted.keys() if now.get(path) != wanted.get(path))
        return [
            Change("create" if str(path) not in now else "revert" if str(path) in wanted else "delete", path)
            for path in paths
            if not any(path.is_relative_to(each) for each in closed)
            and (str(path) in wanted or not any(path in each.parents and each.exists() for each in closed))
        ]

    def _put(self, store: sqlite3.Connection, path: Path, entry: Entry, old: Entry | None) -> None:
        with disk.open_folder(path.parent, make=True) as folder:
            if entry.kind == "folder":
                return path.mkdir(exist_ok=True)
            if entry.kind == "link":
                path.unlink(missing_ok=True)
                return os.symlink(entry.content, path.name, dir_fd=folder)
            if old and old.kind == entry.kind == "database":
                with self._scratch() as copy:  # through SQLite, so that open connections see it and stay sound
                    disk.replace_in(None, copy, _chunks(store, entry))
                    if _copy_database(copy, path):
                        return path.chmod(entry.mode)
            if entry.kind == "database":
                _remove(path, entry)
            return disk.replace_in(folder, Path(path.name), _chunks(store, entry), entry.mode)

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        with TemporaryDirectory(dir=disk.real(self.home / "snapshots")) as folder:
            yield Path(folder, "copy")


def _real(paths: Sequence[Path]) -> list[str]:
    return sorted({os.path.realpath(path) for path in paths})


def _state(store: sqlite3.Connection, scope: int, number: int) -> State:
    sql = "SELECT path, kind, mode, content FROM entries WHERE scope = ? AND since <= ? AND ifnull(until > ?, 1)"
    return {os.fsdecode(row[0]): Entry(*row[1:]) for row in store.execute(sql, (scope, number, number))}


def _digests(store: sqlite3.Connection | None, path: Path) -> bytes:
    digests = []
    with disk.open_file(path) as file:
        while chunk := file.read(CHUNK):
            digests.append(sha256(chunk).digest())
            if store:
                store.execute("INSERT OR IGNORE INTO chunks VALUES (?, ?)", (digests[-1], chunk))
    return b"".join(digests)


def _chunks(store: sqlite3.Connection, entry: Entry) -> Iterator[bytes]:
    for start in range(0, len(entry.content), DIGEST):
        digest = entry.content[start : start + DIGEST]
        row = store.execute("SELECT data FROM chunks WHERE digest = ?", [digest]).fetchone()
        if not row or sha256(row[0]).digest() != digest:
            raise OSError("the stored copy of a file is damaged")
        yield row[0]


def _copy_database(source: Path, target: Path) -> bool:
    """Copy one committed state. False if SQLite can't, as with a damaged file, which is then treated as bytes."""
    deadline = time.monotonic() + BUSY_SECONDS

    def give_up(status: int, *_: int) -> None:  # left alone, a backup waits for a lock for ever
        if status != sqlite3.SQLITE_DONE and time.monotonic() > deadline:
            raise TimeoutError(f"a writer kept {source} or {target} locked for {BUSY_SECONDS:g} s")

    try:
        with closing(disk.connect(source, "mode=rw", 1)) as old, closing(disk.connect(target, "mode=rwc", 1)) as new:
            old.backup(new, progress=give_up, sleep=0.01)
    except sqlite3.DatabaseError as error:
        unfit = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_READONLY
        if error.sqlite_errorcode & 0xFF not in unfit and source.exists():
            raise
        return False
    return True


def _remove(path: Path, entry: Entry) -> None:
    if entry.kind == "folder":
        for leftover in path.iterdir():  # pipes, sockets and unfinished writes, which no snapshot holds
            leftover.unlink()
        return path.rmdir()
    for suffix in ("", *disk.SIDECARS) if entry.kind == "database" else ("",):
        Path(f"{path}{suffix}").unlink(missing_ok=True)
    return None
