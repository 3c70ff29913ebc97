"""Keyword search: BM25 in SQLite's FTS5, with English stemming, and character pairs where words have no spaces."""

import re
import sqlite3
import unicodedata

# Thai, Lao, Myanmar, Khmer, kana, Han, and Hangul, whose particles are written onto the word.
UNSPACED = re.compile(
    "[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af"
    "\U00020000-\U000323af]+"
)
# Documents seldom ask questions, so BM25 would take a question's small words for rare and telling ones.
SMALL = re.compile(
    "an?|about|am|and|are|as|at|be|by|can|could|did|do|does|for|from|has|have|how|i|if|in|is|it|its|me|my|of|on|or|our|"
    "s|should|so|t|that|the|their|there|this|to|was|we|what|when|where|which|who|why|will|with|would|you|your"
)
MAX_QUERY = 2_000  # characters
MAX_SCORED = 30_000


def spaced(text: str) -> str:
    """Text as the index takes it: a run without spaces becomes its characters and their pairs."""

    def pairs(run: re.Match[str]) -> str:
        return " " + " ".join([*run[0], *(run[0][n : n + 2] for n in range(len(run[0]) - 1))]) + " "

    return UNSPACED.sub(pairs, unicodedata.normalize("NFKC", text).casefold())


def best(db: sqlite3.Connection, query: str, limit: int) -> dict[int, float]:
    """The scores of the best passages, by id."""
    words = "".join(c if unicodedata.category(c)[0] in "LNM" else " " for c in spaced(query)).split()
    terms = {f'"{word}"' for word in [word for word in words if not SMALL.fullmatch(word)] or words}
    counts = {t: db.execute("SELECT count(*) FROM words WHERE words MATCH ?", [t]).fetchone()[0] for t in terms}
    # Time goes into scoring each passage that has any term, and the commonest terms say the least.
    chosen: list[str] = []
    scored = 0
    for count, term in sorted((count, term) for term, count in counts.items() if count):
        if not chosen or (scored := scored + count) <= MAX_SCORED:
            chosen.append(term)
    if not chosen:
        return {}
    ranked = "SELECT rowid, -bm25(words) AS score FROM words WHERE words MATCH ? ORDER BY score DESC, rowid LIMIT ?"
    return dict(db.execute(ranked, [" OR ".join(chosen), limit]))
