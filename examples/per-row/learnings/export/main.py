"""Lists the tickets under their labels."""

import os
import sqlite3
from itertools import groupby
from pathlib import Path

rows = sqlite3.connect(os.environ["DB_PATH"]).execute("SELECT label, id, body FROM tickets ORDER BY label, id")
parts = [
    f"# {label}\n\n" + "".join(f"- {id}: {body}\n" for _, id, body in group)
    for label, group in groupby(rows, key=lambda row: row[0])
]
Path(os.environ["STEP_OUTPUT_DIR"], "queues.md").write_text("\n".join(parts))
print(f"Wrote {len(parts)} queues to queues.md.")
