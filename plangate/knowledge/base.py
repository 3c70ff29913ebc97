"""The types that the rest of the product sees."""

import unicodedata
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

Embed = Callable[[list[str]], Awaitable[Sequence[Sequence[float]]]]
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Passage:
    source: str  # the file's path inside the folder, with forward slashes
    heading: str  # the headings above the text, outermost first, joined by " > "
    page: int | None  # counted from 1
    text: str


@dataclass
class Embedder:
    name: str  # vectors made under another name are made again
    embed: Embed


class Knowledge(Protocol):
    async def refresh(self, progress: Progress | None = None) -> list[str]:
        """Catch up with the files, calling `progress(done, total)` if there is work. Names each unreadable file."""

    async def search(self, query: str, limit: int = 5) -> list[Passage]:
        """The best passages for any text, best first."""

    async def text(self, source: str) -> str | None:
        """All that is known of a source's text, or None. The end of a path, in any letter case, names it too."""


def is_named(source: str, name: str) -> bool:
    """Whether `name` is the source's path or the end of it, since models often cite a bare file name."""
    whole, end = (unicodedata.normalize("NFC", f"/{path}").replace("\\", "/").casefold() for path in (source, name))
    return whole.endswith(end)
