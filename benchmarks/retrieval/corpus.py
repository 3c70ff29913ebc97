"""What both benchmarks read: Python 3.11's documentation, the questions, and a cache of embeddings."""

import hashlib
import json
import os
import shutil
import sqlite3
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np

from plangate.knowledge import Embedder, local_embedder

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "plangate-ci" / "retrieval"


def documents() -> Path:
    """The reST sources in Debian's python3.11-doc, under their own names. The package is unpacked, not installed."""
    folder = CACHE / "python3.11-doc"
    if not folder.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            subprocess.run(["apt-get", "download", "python3.11-doc"], cwd=scratch, check=True)
            subprocess.run(["dpkg-deb", "-x", next(Path(scratch).glob("*.deb")), scratch], check=True)
            sources = Path(scratch, "usr/share/doc/python3.11/html/_sources")
            for file in list(sources.rglob("*.rst.txt")):
                file.rename(file.with_suffix(""))
            shutil.move(sources, folder)
    return folder


def questions(split: str | None = None) -> list[dict]:
    lines = Path(__file__).with_name("questions.jsonl").read_text().splitlines()
    return [each for each in map(json.loads, lines) if split in (None, each["split"])]


def cached_embedder() -> Embedder:
    """The default local model. Each text is embedded once, whichever run or system asks for it."""
    model = local_embedder()

    async def embed(texts: list[str]) -> list[list[float]]:
        vectors = []
        with closing(sqlite3.connect(CACHE / "embeddings.sqlite", timeout=60)) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS vectors (key BLOB PRIMARY KEY, vector BLOB)")
            for text in texts:
                key = hashlib.sha256(f"{model.name}\n{text}".encode()).digest()
                if not (row := db.execute("SELECT vector FROM vectors WHERE key = ?", [key]).fetchone()):
                    row = [np.array((await model.embed([text]))[0], np.float32).tobytes()]
                    db.execute("INSERT OR IGNORE INTO vectors VALUES (?, ?)", [key, *row])
                vectors.append(np.frombuffer(row[0], np.float32).tolist())
        return vectors

    return Embedder(model.name, embed)
