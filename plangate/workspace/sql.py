"""One SQL statement on one SQLite file, limited in time and size, and unable to reach another file."""

import json
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

from plangate.spec.errors import ToolError
from plangate.workspace.disk import connect
from plangate.workspace.files import MAX_FILE_BYTES, MAX_SHOWN, fit

SQL_SECONDS = 30.0
MAX_ROWS = 100_000
MAX_RESULT_BYTES = 100_000_000
# Some other pragmas name folders, or change the whole process.
PRAGMAS = {
    *("table_info", "table_xinfo", "table_list", "index_list", "index_info", "index_xinfo", "foreign_key_list"),
    *("foreign_key_check", "integrity_check", "quick_check", "user_version", "data_version", "page_size", "page_count"),
}


def read_rows(database: Path, sql: str) -> list[dict[str, Any]]:
    """Every row of a read-only query, or a ToolError: never a part. Blocks, and asks no guard."""
    with _execute(database, sql, False, Event()) as cursor:
        if cursor.description is None:
            raise ToolError("That statement gives no rows. Use SELECT.")
        names = [column[0] for column in cursor.description]
        if len(set(names)) < len(names):
            raise ToolError(f"Two columns have the same name ({', '.join(names)}). Rename one with AS.")
        rows, size = [], 0
        for row in cursor:
            rows.append(dict(zip(names, row, strict=True)))
            size += sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)
            if len(rows) > MAX_ROWS or size > MAX_RESULT_BYTES:
                raise ToolError(f"The query gives over {MAX_ROWS:,} rows or {MAX_RESULT_BYTES:,} bytes. Narrow it.")
        return rows


def query(database: Path, sql: str, write: bool, stop: Event) -> str:
    if write:
        database.parent.mkdir(parents=True, exist_ok=True)
    with _execute(database, sql, write, stop) as cursor:
        if cursor.description is None:
            return f"Done. Rows changed: {cursor.connection.total_changes}."
        shown, more = fit(map(_line, cursor))
        if more:
            shown.append(f"[Only the first {len(shown)} rows are shown. Use LIMIT and OFFSET, or aggregate.]")
        return "\n".join([_line(tuple(column[0] for column in cursor.description)), *(shown or ["[No rows.]"])])


def _line(row: tuple[Any, ...]) -> str:
    line = json.dumps(row, ensure_ascii=False, default=lambda blob: f"<{len(blob)} bytes>")
    return line if len(line) <= MAX_SHOWN else f"{line[:MAX_SHOWN]} [Cut. Select fewer columns, or use substr().]"


def _authorize(write: bool, action: int, name: str | None, value: str | None, *_: str | None) -> int:
    if action == sqlite3.SQLITE_PRAGMA:
        allowed = str(name).lower() in PRAGMAS or (str(name).lower() == "journal_mode" and (write or not value))
    else:  # VACUUM attaches its target too: a nameless temporary file, or with INTO a named one
        allowed = action != sqlite3.SQLITE_ATTACH or name == ""
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def _start(connection: sqlite3.Connection, sql: str, is_over: Callable[[], bool]) -> sqlite3.Cursor:
    """Wait for a lock in short turns, since SQLite's own wait can't be cancelled."""
    while True:
        try:
            return connection.execute(sql)
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or is_over():
                raise
            time.sleep(0.01)


@contextmanager
def _execute(database: Path, sql: str, write: bool, stop: Event) -> Iterator[sqlite3.Cursor]:
    if not database.is_file() and (database.exists() or not write):
        raise ToolError(f"There is no database at {database}. Create a table in it first.")
    deadline = time.monotonic() + SQL_SECONDS

    def is_over() -> bool:
        return time.monotonic() > deadline or stop.is_set()

    try:
        # Not mode=ro, which can't recover from a writer's crash and leaves the WAL files behind.
        with closing(connect(database, "mode=rwc" if write else "mode=rw", 0.25)) as connection:
            connection.execute(f"PRAGMA query_only = {not write}")
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_FILE_BYTES)
            connection.set_authorizer(partial(_authorize, write))
            connection.set_progress_handler(is_over, 1000)
            with closing(_start(connection, sql, is_over)) as cursor:
                if connection.in_transaction:
                    raise ToolError("Each statement is a transaction of its own. Leave out BEGIN and SAVEPOINT.")
                yield cursor
                if write:
                    for _ in cursor:  # a statement with RETURNING commits, or fails to, after its last row
                        pass
    except (sqlite3.Error, ValueError) as error:
        advice = {
            "SQLITE_INTERRUPT": f"It ran for over {SQL_SECONDS:g} s and changed nothing. Make it cheaper.",
            "SQLITE_AUTH": "ATTACH, VACUUM INTO and most pragmas are closed. Work in this database alone.",
            "SQLITE_READONLY": "The database is open only to read here. Use SELECT.",
            "SQLITE_BUSY": "Another writer holds it. Try again later.",
            "SQLITE_FULL": "Nothing was changed. Report that the disk is full.",
        }.get(getattr(error, "sqlite_errorname", ""), "Send one valid statement; sqlite_master lists the tables.")
        raise ToolError(f"SQL on {database.name} failed: {str(error)[:500].rstrip('.')}. {advice}") from None
