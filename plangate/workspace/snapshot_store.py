"""Where snapshots are kept: one SQLite file, so that a snapshot is stored whole or not at all.

A row of `entries` is one state of one path, and holds from the snapshot `since` up to `until`. So a snapshot adds rows
only for what changed. Content is the digests of a file's chunks, and each chunk is stored once.
"""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from plangate.spec.errors import StorageError
from plangate.workspace.disk import connect

VERSION = 1
WAIT_SECONDS = 600
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS scopes (scope INTEGER PRIMARY KEY, folders TEXT UNIQUE);
CREATE TABLE IF NOT EXISTS snapshots (number INTEGER PRIMARY KEY, id TEXT UNIQUE, label, time, scope, exclude);
CREATE TABLE IF NOT EXISTS entries (scope, path, kind, mode, content, stamp, since, until);
CREATE INDEX IF NOT EXISTS by_path ON entries (scope, until, path);
CREATE TABLE IF NOT EXISTS chunks (digest BLOB PRIMARY KEY, data BLOB);
PRAGMA user_version = {VERSION};
COMMIT;
"""


@dataclass(frozen=True)
class SnapshotInfo:
    id: str
    label: str
    time: datetime
    folders: tuple[Path, ...]
    exclude: tuple[Path, ...]


def list_snapshots(home: Path) -> list[SnapshotInfo]:
    """Every snapshot kept under `home`, newest first. Blocks."""
    if not _file(home).exists():
        return []
    with open_store(home, "list the snapshots") as store:
        rows = store.execute(
            "SELECT id, label, time, folders, exclude FROM snapshots JOIN scopes USING (scope) ORDER BY number DESC"
        )
        return [
            SnapshotInfo(id, label, datetime.fromisoformat(time), _paths(folders), _paths(exclude))
            for id, label, time, folders, exclude in rows
        ]


@contextmanager
def open_store(home: Path, purpose: str) -> Iterator[sqlite3.Connection]:
    """The store, made if need be. Whatever fails meanwhile is a StorageError, and an open transaction is undone."""
    file = _file(home)
    try:
        file.parent.mkdir(0o700, parents=True, exist_ok=True)  # it holds copies of private files
        with closing(connect(file, "mode=rwc", WAIT_SECONDS)) as store:
            (version,) = store.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise StorageError(f"{file} is in format {version}, and this plangate reads {VERSION}. Upgrade it.")
            if not version:
                store.executescript(SCHEMA)
            yield store
    except (OSError, sqlite3.Error) as error:
        raise StorageError(f"Could not {purpose}: {error}. Snapshots are kept in {file}.") from error


def _file(home: Path) -> Path:
    return home / "snapshots" / "store.sqlite"


def _paths(text: str) -> tuple[Path, ...]:
    return tuple(map(Path, json.loads(text)))
