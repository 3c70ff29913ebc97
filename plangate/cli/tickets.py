"""What `resume` needs to know of a command. It is stored before the run starts, beside the checkpoints."""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock

from plangate.spec.errors import StorageError

FORMAT = 1
FILE = "checkpoints.sqlite"
SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS plangate_tickets (number INTEGER PRIMARY KEY, id UNIQUE, thread, format, finished, body);
"""


def new_id() -> str:
    return os.urandom(6).hex()


@dataclass
class Ticket:
    """One input to one thread. Its id marks each checkpoint that follows from that input."""

    thread: str
    input: dict[str, Any]
    model: str  # the one that was in force
    options: dict[str, Any]  # settings that the command gave
    needs: list[str]  # settings whose values may hold a password, so only their names are kept
    cwd: str
    team: str | None = None
    docs: str | None = None
    folder: str | None = None
    group: str | None = None
    variables: dict[str, str] = field(default_factory=dict)
    batch: str = field(default_factory=new_id)  # shared by the groups of one `plangate run`
    id: str = field(default_factory=new_id)

    @property
    def config(self) -> Any:
        return {"configurable": {"thread_id": self.thread}, "metadata": {"ticket": self.id}}


@contextmanager
def database(home: Path) -> Iterator[sqlite3.Connection]:
    try:
        home.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(f"Can't make the folder {home}: {error.strerror}. Set PLANGATE_HOME to another.") from None
    try:
        with closing(sqlite3.connect(home / FILE, timeout=60, check_same_thread=False)) as connection:
            with FileLock(home / "checkpoints.lock"):  # a switch to WAL fails at once if another is under way
                connection.executescript(SCHEMA)
            yield connection
    except sqlite3.Error as error:
        raise StorageError(f"Can't use {home / FILE}: {error}. Check the disk, or set PLANGATE_HOME.") from None


def store(home: Path, tickets: list[Ticket]) -> None:
    rows = [(each.id, ascii(each.thread), FORMAT, json.dumps(asdict(each))) for each in tickets]
    with database(home) as connection, connection:
        connection.executemany("INSERT OR REPLACE INTO plangate_tickets VALUES (NULL, ?, ?, ?, 0, ?)", rows)


def finish(home: Path, ticket: Ticket) -> None:
    with database(home) as connection, connection:
        connection.execute("UPDATE plangate_tickets SET finished = 1 WHERE id = ?", [ticket.id])


def withdraw(home: Path, ticket: Ticket) -> None:
    """Its input was refused, so the thread's earlier ticket holds again."""
    with database(home) as connection, connection:
        connection.execute("DELETE FROM plangate_tickets WHERE id = ?", [ticket.id])


def stored(home: Path) -> list[tuple[Ticket, bool]]:
    """Each thread's last ticket, newest first, and whether its run has finished."""
    if not (home / FILE).exists():
        return []
    sql = "SELECT MAX(number), format, body, finished FROM plangate_tickets GROUP BY thread ORDER BY 1 DESC"
    with database(home) as connection:
        rows = connection.execute(sql).fetchall()
    if (newest := max((row[1] for row in rows), default=0)) > FORMAT:
        raise StorageError(f"{home / FILE} has format {newest}, and this plangate reads up to {FORMAT}. Upgrade it.")
    return [(Ticket(**json.loads(body)), bool(finished)) for _, _, body, finished in rows]
