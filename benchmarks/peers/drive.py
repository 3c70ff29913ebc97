"""Runs one job on one contender, in a process of its own, and prints what it cost as JSON."""

import asyncio
import importlib
import json
import sys
import tempfile
import time
from pathlib import Path

import jobs


async def main(contender: str, kind: str, seed: int, conversations: int, turns: int, urls: list[str], **options):
    module = importlib.import_module(f"contenders.on_{contender}")

    async def converse(ask, number: int, turns: int, marks: list[float]) -> None:
        for turn in range(turns):
            question = jobs.question(kind, seed, number, turn)
            assert await ask(f"thread-{seed}-{number}", question) == jobs.answer(jobs.key_in(question))
            marks.append(time.process_time())

    # The first pass, on an endpoint and a store of its own, pays for lazy imports.
    for url, (conversations, turns) in zip(urls, [(1, 4), (conversations, turns)], strict=True):  # noqa: B020
        with tempfile.TemporaryDirectory() as folder:
            async with module.team(url, jobs.specialists(kind), Path(folder), **options) as ask:
                marks, started = [time.process_time()], time.perf_counter()
                await asyncio.gather(*(converse(ask, n, turns, marks) for n in range(conversations)))
                wall, cpu = time.perf_counter() - started, time.process_time() - marks[0]
            # A write-ahead log is a buffer of bounded size, which closing empties into its database.
            stored = sum(each.stat().st_size for each in Path(folder).rglob("*") if each.is_file())
    print(json.dumps({"wall": wall, "cpu": cpu, "stored": stored, "marks": marks}))


if __name__ == "__main__":
    asyncio.run(main(**json.loads(sys.argv[1])))
