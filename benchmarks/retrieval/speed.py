"""Search time at 100,000 passages or more, and the time to re-index an unchanged folder.

    python benchmarks/retrieval/speed.py [PASSAGES]

The folder is copies of Python's documentation, each under its own headings so that no passage repeats. A copy's
vector is the original's plus noise, which spares embedding it. Questions are embedded by the real model.
"""

import asyncio
import re
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import numpy as np
from corpus import cached_embedder, documents, questions

from plangate.knowledge import Embedder, Passage, local_embedder, open_knowledge
from plangate.knowledge.passages import read_passages


def read_copy(folder: Path, source: str) -> list[Passage]:
    copy = source.partition("/")[0]
    return [Passage(p.source, f"{copy} {p.heading}", p.page, p.text) for p in read_passages(folder, source)]


async def milliseconds(work) -> float:
    start = time.perf_counter()
    await work
    return (time.perf_counter() - start) * 1000


async def main(wanted: str = "100000") -> None:
    original, cached, noise = documents(), cached_embedder(), np.random.default_rng(0)
    sources = [file.relative_to(original) for file in original.rglob("*.rst")]
    size = sum(len(read_passages(original, str(source))) for source in sources)
    copies = -(-int(wanted) // size)

    async def noisy(texts: list[str]) -> list[list[float]]:
        vectors = np.array(await cached.embed([re.sub(r"^copy\d+", "", text).strip() for text in texts]))
        return (vectors + noise.normal(0, vectors.std() / 3, vectors.shape)).tolist()

    with tempfile.TemporaryDirectory() as top:
        folder, home = Path(top, "docs"), Path(top, "home")
        for source in sources:
            for n in range(copies):
                (file := folder / f"copy{n}" / source).parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes((original / source).read_bytes())
        print(f"{copies * size:,} passages in {copies * len(sources):,} files")
        keyword, fused = open_knowledge(folder, home), open_knowledge(folder, home, local_embedder())
        with patch("plangate.knowledge.folder.read_passages", read_copy):
            print(f"first indexing, without embeddings: {await milliseconds(keyword.refresh()) / 1000:.1f} s")
        await open_knowledge(folder, home, Embedder(cached.name, noisy)).refresh()
        print(f"index: {sum(file.stat().st_size for file in home.rglob('*.sqlite')) / 1e6:.0f} MB")
        print(f"first fused search, which loads the model and signs: {await milliseconds(fused.search('x')):.0f} ms")
        for name, works in {
            "keyword search": (keyword.search(each["question"]) for each in questions()),
            "fused search": (fused.search(each["question"]) for each in questions()),
            "re-indexing, nothing changed": (
                open_knowledge(folder, home, local_embedder()).refresh() for _ in range(20)
            ),
        }.items():
            median, p95, worst = np.percentile([await milliseconds(work) for work in works], [50, 95, 100])
            print(f"{name}: median {median:.0f} ms, 95th percentile {p95:.0f} ms, slowest {worst:.0f} ms")


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
