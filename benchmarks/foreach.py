"""Bytes stored and time taken by a foreach, against a scripted model over HTTP, with SQLite checkpoints.

Each row is one turn: a tool call that updates the row, and a reply. Usage: python benchmarks/foreach.py [ROWS ...]
Every request carries the conversation so far, up to PLANGATE_CONTEXT_TOKENS, so that setting decides how time grows.
"""

import asyncio
import json
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from plangate import build_workflow, load_plan
from plangate.testing import Request, ScriptedServer, call

ITEM = {"type": "foreach", "source_sql": "SELECT id, body FROM tickets", "message": "Label {{.id}} {{.body}}"}
STEP = {"type": "message_sequence", "id": "label", "description": "You get tickets.", "items": [ITEM | {"kind": "db"}]}


def model(request: Request) -> object:
    if request.last.startswith("Label "):
        return call("update_store", sql=f"UPDATE tickets SET label = 'bug' WHERE id = {request.last.split()[1]}")
    return "Done."


def size(folder: Path, pattern: str) -> int:
    return sum(path.stat().st_size for path in folder.glob(pattern) if path.is_file())


async def measure(rows: int, root: Path) -> dict[str, float]:
    for name in "planning", "db":
        (root / name).mkdir()
    (root / "planning/plan.json").write_text(json.dumps({"steps": [STEP]}))
    with closing(sqlite3.connect(root / "db/db.sqlite")) as db, ScriptedServer(model, keep_bodies=False) as server:
        db.execute("CREATE TABLE tickets (id INTEGER PRIMARY KEY, body, label)")
        db.executemany("INSERT INTO tickets (body) VALUES (?)", [(f"Export {n} is empty.",) for n in range(rows)])
        db.commit()
        async with AsyncSqliteSaver.from_conn_string(str(root / "checkpoints.sqlite")) as saver:
            graph = build_workflow(load_plan(root), server.settings(home=root / "home"), saver)
            started, cpu = time.perf_counter(), time.thread_time()
            await graph.ainvoke({}, {"configurable": {"thread_id": "t"}})
            seconds, cpu = time.perf_counter() - started, time.thread_time() - cpu
        assert db.execute("SELECT count(label) FROM tickets").fetchone() == (rows,)
    stored = {"checkpoints": "checkpoints.sqlite*", "record": "home/**/*", "logs": "runs/**/*"}
    figures = {f"{name}, MB": size(root, pattern) / 1e6 for name, pattern in stored.items()}
    figures["all stored, MB"] = sum(figures.values())
    sent = sum(request.prompt_tokens for request in server.requests)
    return figures | {"seconds": seconds, "event loop CPU, s": cpu, "prompt tokens, millions": sent / 1e6}


if __name__ == "__main__":
    counts, columns = [int(each) for each in sys.argv[1:]] or [100, 1000], []
    for count in counts:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(asyncio.run(measure(count, Path(folder))))
    print("| rows |", " | ".join(f"{count:,}" for count in counts), "| ratio |")
    for name in columns[0]:
        cells = " | ".join(f"{column[name]:.2f}" for column in columns)
        print(f"| {name} | {cells} | {columns[-1][name] / columns[0][name]:.1f} |")
