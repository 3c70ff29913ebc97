"""A LangChain retriever in the place of a folder."""

from __future__ import annotations

from typing import TYPE_CHECKING

from plangate.knowledge.base import Passage, Progress, is_named

if TYPE_CHECKING:
    from langchain_core.documents import Document
    from langchain_core.retrievers import BaseRetriever

REMEMBERED = 2_000


class RetrieverKnowledge:
    def __init__(self, retriever: BaseRetriever) -> None:
        self._retriever = retriever
        # A retriever can't be asked for a source, so citations are checked against what it returned lately.
        self._seen: list[Passage] = []

    async def refresh(self, progress: Progress | None = None) -> list[str]:
        return []

    async def search(self, query: str, limit: int = 5) -> list[Passage]:
        found = [_passage(document) for document in (await self._retriever.ainvoke(query))[:limit]]
        self._seen = list(dict.fromkeys(found + self._seen))[:REMEMBERED]
        return found

    async def text(self, source: str) -> str | None:
        return "\n\n".join(f"{p.heading}\n{p.text}" for p in self._seen if is_named(p.source, source)) or None


def _passage(document: Document) -> Passage:
    about = document.metadata
    page = about.get("page")  # LangChain's PDF loaders count from 0
    return Passage(
        source=str(about.get("source") or document.id or "retrieved"),
        heading=str(about.get("heading") or about.get("title") or ""),
        page=page + 1 if isinstance(page, int) else None,
        text=document.page_content,
    )
