"""Embedding search: the signs of all vectors pick a shortlist, which the full vectors then rank.

Only the signs are held in memory, a thirty-second of the vectors' size, so that many folders fit in one process.
"""

import sqlite3
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

SHORTLIST = 1_000


def pack(vector: Sequence[float]) -> tuple[bytes, bytes]:
    """A vector's signs, and the vector at length one."""
    unit = _unit(vector)
    return np.packbits(unit > 0).tobytes(), unit.astype("<f2").tobytes()


def _unit(vector: Sequence[float]) -> NDArray[np.float32]:
    array = np.nan_to_num(np.asarray(vector, np.float32))
    return array / np.float32(np.linalg.norm(array) or 1)


@lru_cache(maxsize=16)
def _signs(revision: str) -> list[tuple[NDArray[np.int64], NDArray[np.uint8]]]:
    """A slot for the ids and signs of one state of one index."""
    return []


def best(db: sqlite3.Connection, revision: str, vector: Sequence[float], limit: int) -> dict[int, float]:
    """The cosines of the nearest passages, by id."""
    query = _unit(vector)
    weights = np.pad(query, (0, -len(query) % 8)).reshape(-1, 8)
    if not (slot := _signs(revision)):
        rows = db.execute("SELECT id, signs FROM vectors INDEXED BY by_signs WHERE signs IS NOT NULL").fetchall()
        signs = np.frombuffer(b"".join([row[1] for row in rows]), np.uint8).reshape(-1, len(weights))
        slot[:] = [(np.array([row[0] for row in rows], np.int64), signs.T.copy())]
    ids, columns = slot[0]
    if len(ids) > SHORTLIST:
        # For each byte of a vector's signs, what each of its 256 values adds to the product with the query.
        tables = weights @ np.unpackbits(np.arange(256, dtype=np.uint8)[None], axis=0)
        rough = sum(table.take(column) for table, column in zip(tables, columns, strict=True))
        ids = ids[np.argpartition(rough, -SHORTLIST)[-SHORTLIST:]]
    rows = db.execute(
        "SELECT p.id, vector FROM vectors v JOIN passages p USING (digest)"
        f" WHERE v.id IN ({','.join(map(str, ids.tolist()))}) ORDER BY p.id"
    ).fetchall()
    cosines = np.frombuffer(b"".join([row[1] for row in rows]), "<f2").reshape(-1, len(query)) @ query
    return {rows[n][0]: float(cosines[n]) for n in np.argsort(-cosines, kind="stable")[:limit]}
