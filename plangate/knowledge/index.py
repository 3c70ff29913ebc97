"""One folder's index in SQLite. Every method blocks, and holds a connection only while it runs."""

import hashlib
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import groupby
from pathlib import Path

from plangate.knowledge import keywords
from plangate.knowledge.base import Passage, is_named
from plangate.spec.errors import StorageError

VERSION = 1
SCHEMA = f"""
PRAGMA journal_mode = WAL;
BEGIN IMMEDIATE;
CREATE TABLE files (source TEXT PRIMARY KEY, stamp TEXT, problem TEXT);
CREATE TABLE passages (id INTEGER PRIMARY KEY, source TEXT, heading TEXT, page INT, digest BLOB, text TEXT);
CREATE INDEX by_source ON passages (source);
CREATE INDEX by_digest ON passages (digest);
CREATE VIRTUAL TABLE words USING fts5 (
    title, text, tokenize = "porter unicode61 remove_diacritics 2 categories 'L* N* M*'"
);
-- Keyed by what was embedded, so that an edit or a move costs only the passages that it changed.
CREATE TABLE vectors (id INTEGER PRIMARY KEY, digest BLOB UNIQUE, signs BLOB, vector BLOB);
CREATE INDEX by_signs ON vectors (signs);
CREATE TABLE embedder (name TEXT, width INT, revision TEXT);
INSERT INTO embedder VALUES (NULL, NULL, NULL);
PRAGMA user_version = {VERSION};
COMMIT;
"""
REVISE = "UPDATE embedder SET revision = hex(randomblob(16))"
CANDIDATES = 50
KEYWORD_SHARE = 0.5


class Index:
    def __init__(self, path: Path) -> None:
        self.path = path

    @contextmanager
    def _open(self, begin: str = "BEGIN") -> Iterator[sqlite3.Connection]:
        try:
            if not self.path.exists():
                self._create()
            with closing(sqlite3.connect(self.path, timeout=60)) as db, db:
                if db.execute("PRAGMA user_version").fetchone()[0] > VERSION:
                    raise StorageError(f"The index {self.path} is from a newer plangate. Upgrade, or delete the index.")
                db.execute("PRAGMA synchronous = NORMAL")
                db.execute(begin)
                yield db
        except (sqlite3.Error, OSError) as error:
            raise StorageError(f"The index {self.path} can't be used: {error}. If it is damaged, delete it.") from error

    def _create(self) -> None:
        from filelock import FileLock

        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds the documents' text
        draft = self.path.with_suffix(".new")
        with FileLock(f"{draft}.lock"):
            if not self.path.exists():
                draft.unlink(missing_ok=True)
                with closing(sqlite3.connect(draft)) as db:
                    db.executescript(SCHEMA)
                draft.rename(self.path)

    def files(self) -> tuple[dict[str, str], list[str]]:
        """Each file's stamp, and the problems."""
        with self._open() as db:
            rows = db.execute("SELECT source, stamp, problem FROM files").fetchall()
        return {row[0]: row[1] for row in rows}, [f"{row[0]}: {row[2]}" for row in rows if row[2]]

    def store(self, files: list[tuple[str, str | None, str | None, list[Passage]]]) -> None:
        """Replace what is held of each (source, stamp, problem, passages). With no stamp, the file is forgotten."""
        with self._open("BEGIN IMMEDIATE") as db:
            before = []
            for source, stamp, problem, passages in files:
                before += db.execute("SELECT digest FROM passages WHERE source = ?", [source]).fetchall()
                db.execute("DELETE FROM words WHERE rowid IN (SELECT id FROM passages WHERE source = ?)", [source])
                db.execute("DELETE FROM passages WHERE source = ?", [source])
                db.execute("DELETE FROM files WHERE source = ?", [source])
                if stamp is not None:
                    db.execute("INSERT INTO files VALUES (?, ?, ?)", [source, stamp, problem])
                for p in passages:
                    digest = hashlib.sha256(f"{p.heading}\n{p.text}".encode()).digest()[:16]
                    row = [source, p.heading, p.page, digest, p.text]
                    at = db.execute("INSERT INTO passages VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid
                    words = map(keywords.spaced, [f"{source.rpartition('.')[0]} {p.heading}", p.text])
                    db.execute("INSERT INTO words (rowid, title, text) VALUES (?, ?, ?)", [at, *words])
                    db.execute("INSERT OR IGNORE INTO vectors (digest) VALUES (?)", [digest])
            unused = "NOT EXISTS (SELECT 1 FROM passages WHERE digest = vectors.digest)"
            db.executemany(f"DELETE FROM vectors WHERE digest = ? AND {unused}", before)
            db.execute(REVISE)

    def unembedded(self, name: str) -> list[bytes]:
        with self._open() as db:
            same = db.execute("SELECT name FROM embedder").fetchone()[0] == name
            return [
                row[0] for row in db.execute(f"SELECT digest FROM vectors {'WHERE signs IS NULL' * same} ORDER BY id")
            ]

    def texts(self, digests: list[bytes]) -> dict[bytes, str]:
        with self._open() as db:
            marks = ",".join("?" * len(digests))
            rows = db.execute(f"SELECT digest, heading, text FROM passages WHERE digest IN ({marks})", digests)
            return {digest: f"{heading}\n{text}".strip() for digest, heading, text in rows}

    def store_vectors(self, name: str, made: dict[bytes, Sequence[float]]) -> None:
        from plangate.knowledge.vectors import pack

        with self._open("BEGIN IMMEDIATE") as db:
            for digest, vector in made.items():
                if db.execute("SELECT name, width FROM embedder").fetchone() != (name, len(vector)):
                    db.execute("UPDATE vectors SET signs = NULL, vector = NULL WHERE signs IS NOT NULL")
                    db.execute("UPDATE embedder SET name = ?, width = ?", [name, len(vector)])
                db.execute("UPDATE vectors SET signs = ?, vector = ? WHERE digest = ?", [*pack(vector), digest])
            db.execute(REVISE)

    def search(self, query: str, limit: int, name: str | None, vector: Sequence[float]) -> list[Passage]:
        with self._open() as db:
            scores = keywords.best(db, query, max(limit, CANDIDATES))
            held, width, revision = db.execute("SELECT name, width, revision FROM embedder").fetchone()
            if (held, width) == (name, len(vector)):
                from plangate.knowledge import vectors

                scores = _fuse(scores, vectors.best(db, revision, vector, max(limit, CANDIDATES)))
            read = "SELECT source, heading, page, text FROM passages WHERE id = ?"
            top = sorted(scores, key=lambda at: -scores[at])[:limit]
            return [Passage(*db.execute(read, [at]).fetchone()) for at in top]

    def text(self, name: str, folder: str) -> str | None:
        with self._open() as db:
            known = [row[0] for row in db.execute("SELECT source FROM files")]
            sources = [name] if name in known else [each for each in known if is_named(f"{folder}/{each}", name)]
            parts = []
            for source in sources:
                rows = db.execute("SELECT heading, text FROM passages WHERE source = ? ORDER BY id", [source])
                for heading, group in groupby(rows, lambda row: row[0]):
                    parts += [heading, *(text for _, text in group)]
        return "\n\n".join(filter(None, parts)) if sources else None


def _fuse(by_keyword: dict[int, float], by_embedding: dict[int, float]) -> dict[int, float]:
    """The weighted sum of both scores, each scaled to run from 0 to 1."""
    fused: dict[int, float] = {}
    for share, scores in (KEYWORD_SHARE, by_keyword), (1 - KEYWORD_SHARE, by_embedding):
        low, high = min(scores.values(), default=0), max(scores.values(), default=0)
        for at, score in scores.items():
            fused[at] = fused.get(at, 0) + share * ((score - low) / (high - low) if high > low else 1)
    return fused
