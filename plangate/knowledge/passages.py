"""A file, cut into passages."""

import re
from collections.abc import Iterator
from pathlib import Path

from plangate.knowledge.base import Passage
from plangate.knowledge.convert import sections

SIZE = 1200  # characters: about what a small embedding model reads
# Strongest first. An indented paragraph belongs to the one before it, and a table's row is a line.
BREAKS = [re.compile(f"(?s).*{mark}") for mark in (r"\n\n(?=\S)", r"\n\n", r"[.!?。]\n", r"\n", r"(\. |。)", " ")]


def read_passages(folder: Path, source: str) -> list[Passage]:
    passages = []
    for heading, page, text in sections(folder / source):
        # PDFs yield half surrogate pairs, which can't be stored.
        heading, text = (part.encode(errors="replace").decode() for part in (heading, text))
        if len(heading) > 300:  # it is repeated with every passage
            heading, text = heading[:300], f"{heading}\n\n{text}"
        passages += [Passage(source, heading, page, piece) for piece in _cut(text) if piece]
    return passages


def _cut(text: str) -> Iterator[str]:
    """Pieces that end at the strongest break in the second half of their room."""
    start = 0
    while len(text) - start > SIZE:
        found = (mark.match(text, start + SIZE // 2, start + SIZE) for mark in BREAKS)
        end = next((match.end() for match in found if match), start + SIZE)
        yield text[start:end].strip()
        start = end
    yield text[start:].strip()
