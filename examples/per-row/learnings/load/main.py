"""Adds the tickets that the table doesn't have yet."""

import csv
import os
import sqlite3
import sys
from pathlib import Path

with Path(sys.argv[1]).open(encoding="utf-8-sig", newline="") as file, sqlite3.connect(os.environ["DB_PATH"]) as db:
    db.execute(
        "CREATE TABLE IF NOT EXISTS tickets"
        " (id INTEGER PRIMARY KEY, body TEXT, label TEXT CHECK (label IN ('bug', 'billing', 'question')))"
    )
    rows = (row for row in csv.DictReader(file) if any(row.values()))
    added = db.executemany("INSERT OR IGNORE INTO tickets (id, body) VALUES (:id, :body)", rows).rowcount
print(f"New tickets: {added}")
