"""A folder of documents as knowledge: keeps its index up to date and searches it, off the event loop."""

import asyncio
import hashlib
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from anyio import to_thread

from plangate.knowledge.base import Embedder, Passage, Progress
from plangate.knowledge.index import Index
from plangate.knowledge.keywords import MAX_QUERY
from plangate.knowledge.passages import read_passages
from plangate.knowledge.walk import walk
from plangate.spec.errors import InputError, ProviderError

BATCH = 32  # texts in one call of the embedder
BATCH_SECONDS = 0.1  # of reading, in one transaction
T = TypeVar("T")


async def _off_loop(work: Callable[[], T]) -> T:
    # Unlike asyncio's threads, these don't hold up a cancelled caller's loop while one long file is converted.
    return await to_thread.run_sync(work, abandon_on_cancel=True)


def check_folder(given: str | Path) -> None:
    if not (folder := Path(given).expanduser()).is_dir():
        wrong = "is a file; give the folder that holds it" if folder.exists() else "does not exist"
        raise InputError(f"The knowledge folder {folder.absolute()} {wrong}.")


class FolderKnowledge:
    def __init__(self, folder: Path, home: Path, embedder: Embedder | None) -> None:
        self._given, self._home, self._embedder = folder, home, embedder

    @cached_property
    def _folder(self) -> Path:
        return self._given.expanduser().resolve()

    @cached_property
    def _index(self) -> Index:
        name = hashlib.sha256(bytes(self._folder)).hexdigest()[:32]
        return Index(self._home.resolve() / "indexes" / f"{name}.sqlite")

    async def refresh(self, progress: Progress | None = None) -> list[str]:
        import filelock  # its names load on first use, which touches the disk

        stale, problems = await _off_loop(self._survey)
        if stale or await self._unembedded():
            # Whoever comes second waits, and then finds the work done.
            async with await _off_loop(lambda: filelock.AsyncFileLock(self._index.path.with_suffix(".lock"))):
                report = progress or (lambda done, total: None)
                await self._embed_all(report, await self._read_all(report))
            _, problems = await _off_loop(self._survey)
        return problems

    def _survey(self) -> tuple[list[tuple[str, str | None]], list[str]]:
        """The files that changed, each with its stamp or, if it is gone, None; and what can't be read."""
        check_folder(self._folder)
        now, unlisted = walk(self._folder, skip=self._home.resolve())
        held, unread = self._index.files()
        stale: list[tuple[str, str | None]] = [(source, None) for source in held if source not in now]
        # The list is worked from its end, so a moved file's vectors are claimed before its old name lets them go.
        stale += sorted((item for item in now.items() if held.get(item[0]) != item[1]), reverse=True)
        return stale, sorted(unlisted + unread)

    async def _read_all(self, report: Progress) -> int:
        stale, _ = await _off_loop(self._survey)
        if total := len(stale):
            report(0, total)
        while stale:
            await _off_loop(lambda: self._read_some(stale))
            report(total - len(stale), total)
        return total

    def _read_some(self, stale: list[tuple[str, str | None]]) -> None:
        """Take files off the list for a moment and store them, so that a cancelled refresh loses little."""
        files: list[tuple[str, str | None, str | None, list[Passage]]] = []
        until = time.monotonic() + BATCH_SECONDS
        while stale and (not files or time.monotonic() < until):
            source, stamp = stale.pop()
            passages, problem = [], None
            try:
                passages = read_passages(self._folder, source) if stamp else []
            except UnicodeDecodeError as error:
                problem = f"it is not UTF-8 text (byte {error.start}); save it as UTF-8"
            except Exception as error:  # converters raise all kinds, and one bad file must not stop the rest
                problem = " ".join(str(error).split())[:200] or type(error).__name__
                if isinstance(error, OSError | ImportError):
                    stamp = ""  # not the file's fault, so it is tried again
            files.append((source, stamp, problem, passages))
        self._index.store(files)

    async def _unembedded(self) -> list[bytes]:
        embedder = self._embedder
        return await _off_loop(lambda: self._index.unembedded(embedder.name)) if embedder else []

    async def _embed_all(self, report: Progress, done: int) -> None:
        todo = await self._unembedded()
        for start in range(0, len(todo) if self._embedder else 0, BATCH):
            assert self._embedder
            report(done + start, done + len(todo))
            texts = await asyncio.to_thread(self._index.texts, todo[start : start + BATCH])
            made = dict(zip(texts, await _embed(self._embedder, list(texts.values())), strict=True))
            await asyncio.to_thread(self._index.store_vectors, self._embedder.name, made)
        if todo:
            report(done + len(todo), done + len(todo))

    async def search(self, query: str, limit: int = 5) -> list[Passage]:
        query = query[:MAX_QUERY].encode(errors="replace").decode().strip()
        if not query or limit < 1:
            return []
        name, [vector] = (
            (self._embedder.name, await _embed(self._embedder, [query])) if self._embedder else (None, [()])
        )
        return await _off_loop(lambda: self._index.search(query, limit, name, vector))

    async def text(self, source: str) -> str | None:
        return await _off_loop(lambda: self._index.text(source, self._folder.as_posix()))


async def _embed(embedder: Embedder, texts: list[str]) -> Sequence[Sequence[float]]:
    vectors = await embedder.embed(texts)
    if len(vectors) != len(texts) or {len(vector) for vector in vectors} != {len(vectors[0]) or None}:
        raise ProviderError(f"The embedder {embedder.name} did not return {len(texts)} vectors of one length.")
    return vectors
