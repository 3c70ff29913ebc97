"""Recall at 5 on Python's documentation, beside LangChain's in-memory vector store.

python benchmarks/retrieval/recall.py [dev|test]
"""

import asyncio
import re
import sys
import tempfile
from math import comb
from pathlib import Path
from unittest.mock import patch

from corpus import cached_embedder, documents, questions
from langchain_core.documents import Document
from langchain_core.embeddings import Embeddings
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_text_splitters import RecursiveCharacterTextSplitter

from plangate.knowledge import open_knowledge


def plain(text: str) -> str:
    """Letters and digits alone, so that a label matches with or without reST's markup."""
    return re.sub(r":[\w:]+:(?=`)|~[\w.]+\.|[\W_]", "", text).lower()


class SameModel(Embeddings):
    """plangate's embedder, for LangChain's store."""

    embed = staticmethod(cached_embedder().embed)

    def embed_documents(self, texts):
        return [vector for n in range(0, len(texts), 32) for vector in asyncio.run(self.embed(texts[n : n + 32]))]

    def embed_query(self, text):
        return self.embed_documents([text])[0]


async def langchain(folder: Path, **splitting):
    files = [
        Document(file.read_text(), metadata={"source": file.relative_to(folder).as_posix()})
        for file in sorted(folder.rglob("*.rst"))
    ]
    store = InMemoryVectorStore(SameModel())
    await store.aadd_documents(RecursiveCharacterTextSplitter(**splitting).split_documents(files))
    return open_knowledge(store.as_retriever(search_kwargs={"k": 5}), Path())


async def score(name: str, knowledge, asked: list[dict], fused: list[bool] | None = None) -> list[bool]:
    hits, files, size = [], 0, 0
    for each in asked:
        found = await knowledge.search(each["question"], 5)
        right = [passage for passage in found if passage.source in each["sources"]]
        hits.append(any(plain(answer) in plain(passage.text) for passage in right for answer in each["answers"]))
        files += bool(right)
        size += sum(len(passage.text) for passage in found)
    versus = ""
    if fused:
        won, lost = (sum(pair == kind for pair in zip(fused, hits, strict=True)) for kind in [(1, 0), (0, 1)])
        p = min(1, 2 * sum(comb(won + lost, k) for k in range(min(won, lost) + 1)) / 2 ** (won + lost))
        versus = f"{won} : {lost}, p = {p:.2g}"
    n = len(asked)
    print(f"| {name} | {sum(hits) / n:.1%} ({sum(hits)}) | {files / n:.1%} | {size // n:,} | {versus} |", flush=True)
    return hits


async def main(split: str = "test") -> None:
    folder, asked = documents(), questions(split)
    for each in questions():
        text = plain("".join((folder / source).read_text() for source in each["sources"]))
        assert all(plain(answer) in text for answer in each["answers"]), f"not in the corpus: {each}"
    print(f"{len(asked)} {split} questions")
    print(
        "| search | recall at 5 | right file in 5 | characters returned | fused wins : loses |\n|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as home:
        both = open_knowledge(folder, Path(home), cached_embedder())
        assert not await both.refresh()
        fused = await score("plangate, fused", both, asked)
        await score("plangate, keyword", open_knowledge(folder, Path(home)), asked, fused)
        with patch("plangate.knowledge.index.KEYWORD_SHARE", 0):
            await score("plangate, embedding", both, asked, fused)
    await score("LangChain, default splitter", await langchain(folder), asked, fused)
    await score("LangChain, 1,200 characters", await langchain(folder, chunk_size=1200), asked, fused)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
