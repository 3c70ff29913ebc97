"""A team whose tools change a SQLite database, with a snapshotter that can undo them."""

import sqlite3
import sys
import uuid
from contextlib import closing
from pathlib import Path

from plangate import Agent, Team, build_graph, stream_events

DATABASE, COPIES = Path("stock.db"), Path("stock-snapshots")


class DatabaseSnapshots:
    def take(self, label: str) -> str:
        COPIES.mkdir(exist_ok=True)
        id = uuid.uuid4().hex[:12]
        copy(DATABASE, COPIES / id)
        return id

    def restore(self, id: str) -> None:
        if id not in {each.name for each in COPIES.glob("*")}:  # the id may come from a model
            raise ValueError(f"There is no snapshot {id!r}.")
        copy(COPIES / id, DATABASE)


def copy(source: Path, target: Path) -> None:
    with closing(sqlite3.connect(source)) as old, closing(sqlite3.connect(target)) as new:
        old.backup(new)


def set_stock(item: str, count: int) -> str:
    """Set how many of an item are in stock."""
    with closing(sqlite3.connect(DATABASE)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS stock (item TEXT PRIMARY KEY, count INTEGER)")
        database.execute("REPLACE INTO stock VALUES (?, ?)", (item, count))
    return f"{item}: {count}"


team = Team(
    orchestrator=Agent(name="clerk", instructions="Keep the stock list.", tools=[set_stock]),
    snapshotter=DatabaseSnapshots(),
)

if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--restore", id]:
            team.snapshotter.restore(id)
        case [request]:
            for event in stream_events(build_graph(team), {"messages": [("user", request)]}):
                if event.type == "progress" and event.kind == "snapshot":
                    print(f"To undo: --restore {event.data['id']}")
                elif event.type == "answer":
                    print(f"[{event.status}] {event.text}")
        case _:
            sys.exit("Usage: snapshotter.py REQUEST | --restore ID")
