"""The record's tables, in SQLite or Postgres.

A chunk is what one root run reported in one moment, compressed. Long texts and messages are shared between
chunks: each is in the first chunk that needed it, and `plangate_keys` says which chunk that is.
"""

import sqlite3
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from plangate.spec.errors import InputError, StorageError

Place = Path | str  # a home folder, or a Postgres URL
VERSION = 1
FILE = "record.sqlite"
_ROWS_AT_ONCE = 400
_SCHEMA = (
    "CREATE TABLE plangate_record (version INTEGER, identity TEXT)",
    "CREATE TABLE plangate_chunks (seq {serial} PRIMARY KEY, root TEXT, thread {int64}, starts_or_ends INTEGER,"
    " body {bytes})",
    "CREATE INDEX plangate_chunks_thread ON plangate_chunks (thread) WHERE thread IS NOT NULL",
    "CREATE INDEX plangate_chunks_root ON plangate_chunks (root)",
    "CREATE TABLE plangate_keys (key {int64} PRIMARY KEY, seq {int64})",
)
_SQLITE = {
    "serial": "INTEGER",
    "int64": "INTEGER",
    "bytes": "BLOB",
    "begin": "BEGIN IMMEDIATE",
    "lock": "SELECT 1",
    "exists": "SELECT 1 FROM sqlite_master WHERE name = 'plangate_record'",
}
_POSTGRES = {
    "serial": "BIGSERIAL",
    "int64": "BIGINT",
    "bytes": "BYTEA",
    "begin": "BEGIN",
    "lock": "SELECT pg_advisory_xact_lock(hashtext('plangate_record'))",
    "exists": "SELECT 1 FROM pg_tables WHERE tablename = 'plangate_record' AND schemaname = current_schema()",
}


def describe(place: Place) -> str:
    """A name for messages. A URL may hold a password, so it is never shown."""
    return str(place / FILE) if isinstance(place, Path) else "the Postgres database"


class Database:
    """One connection. Every failure is a StorageError that names the place."""

    def __init__(self, place: Place, *, create: bool = False) -> None:
        self.place = place
        self._dialect = _SQLITE if isinstance(place, Path) else _POSTGRES
        with self._explained():
            self._connection = _sqlite(place, create) if isinstance(place, Path) else _postgres(place)
        try:
            self.identity = self._identify(create)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._connection.close()

    def run(self, sql: str, *values: Any) -> list[Any]:
        with self._explained():
            cursor = self._connection.execute(sql if self._dialect is _SQLITE else sql.replace("?", "%s"), values)
            return list(cursor.fetchall()) if cursor.description else []

    def run_many(self, sql: str, rows: Sequence[tuple[Any, ...]]) -> list[Any]:
        """Fill `{}` with many rows at once: a statement each would cost a round trip, or a wait for the GIL."""
        found = []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = rows[start : start + _ROWS_AT_ONCE]
            marks = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
            found += self.run(sql.format(marks), *(value for row in some for value in row))
        return found

    def begin(self) -> None:
        """Start writing. After a failure, closing the connection is what rolls back."""
        self.run(self._dialect["begin"])

    def _identify(self, create: bool) -> str | None:
        """What tells this record from one made later in the same place, or None if there is no record yet."""
        if not self.run(self._dialect["exists"]):
            if not create:
                return None
            self.begin()
            self.run(self._dialect["lock"])
            if not self.run(self._dialect["exists"]):
                for statement in _SCHEMA:
                    self.run(statement.format(**self._dialect))
                self.run("INSERT INTO plangate_record VALUES (?, ?)", VERSION, uuid.uuid4().hex)
            self.run("COMMIT")
        [(version, identity)] = self.run("SELECT version, identity FROM plangate_record")
        if version > VERSION:
            raise StorageError(
                f"The record in {describe(self.place)} has format {version}, and this plangate knows {VERSION}. "
                "Upgrade plangate."
            )
        return str(identity)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # the drivers' errors have no common base, and psycopg may not be installed
            raise StorageError(f"The record in {describe(self.place)} can't be used: {error}") from error


@contextmanager
def reading(place: Place) -> Iterator[Database | None]:
    """The record, or None where nothing was recorded yet. It creates nothing."""
    if isinstance(place, Path) and not (place / FILE).exists():
        yield None
        return
    with closing(Database(place)) as database:
        yield database if database.identity else None


def _sqlite(home: Path, create: bool) -> Any:
    if create:
        home.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (home / FILE).touch(0o600, exist_ok=False)
    # Not WAL: a rollback journal lets the record open on a full or read-only disk, and notices a deleted file.
    connection = sqlite3.connect(home / FILE, timeout=30, isolation_level=None)
    if create:
        connection.executescript("PRAGMA page_size = 1024; PRAGMA synchronous = NORMAL")
    return connection


def _postgres(url: str) -> Any:
    try:
        import psycopg
    except ImportError:
        raise InputError("A database URL is set, which needs: pip install 'plangate[postgres]'") from None
    try:
        options: dict[str, Any] = {"connect_timeout": 10, **psycopg.conninfo.conninfo_to_dict(url)}
    except psycopg.ProgrammingError:  # its message quotes the URL, password included
        raise InputError("The database URL should look like postgresql://user:password@host/name.") from None
    return psycopg.connect(autocommit=True, prepare_threshold=None, **options)
