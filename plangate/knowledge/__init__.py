"""What agents and the critic can look things up in: a folder of documents, or a LangChain retriever."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from plangate.knowledge.base import Embed, Embedder, Knowledge, Passage
from plangate.knowledge.folder import FolderKnowledge
from plangate.knowledge.local import local_embedder
from plangate.knowledge.retriever import RetrieverKnowledge

if TYPE_CHECKING:
    from langchain_core.retrievers import BaseRetriever

__all__ = ["Embed", "Embedder", "Knowledge", "Passage", "local_embedder", "open_knowledge"]


def open_knowledge(source: str | Path | BaseRetriever, home: Path, embedder: Embedder | None = None) -> Knowledge:
    """Knowledge over a folder, indexed under `home/indexes`, or over a retriever. Nothing is read until it is used."""
    if isinstance(source, str | Path):
        return FolderKnowledge(Path(source), home, embedder)
    return RetrieverKnowledge(source)
