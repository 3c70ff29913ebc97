"""The team that every contender runs, and the work that a seed gives it. Standard library only."""

import random
import re
from dataclasses import dataclass
from functools import cache

VOCABULARY = """account balance contract customer delivery estimate forecast growth invoice ledger margin order payment
quarter region renewal revenue shipment supplier total usage volume the of and in for with was rose fell since"""
WORDS = VOCABULARY.split()
# In tokens of four bytes.
INSTRUCTIONS, QUESTION, TASK, RECORD, REPORT, ANSWER = 400, 30, 25, 100, 400, 100
LAST_WAVE = 2


def prose(seed: str, tokens: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=tokens))[: tokens * 4].strip()


async def lookup(key: str) -> str:
    """Look one record up by its key."""
    return prose(key, RECORD)


def instructions(name: str) -> str:
    return f"Your name is <{name}>. {prose(name, INSTRUCTIONS)}"


def description(name: str) -> str:
    return prose(f"about {name}", 12)


def specialists(kind: str) -> list[str]:
    return [f"expert{n}" for n in range({"fan": 8, "turns": 2, "thread": 2}.get(kind, 3))]


@dataclass(frozen=True)
class Task:
    id: str
    specialist: str
    text: str
    calls: int
    wave: int = 0
    after: str | None = None


def question(kind: str, seed: int, conversation: int, turn: int) -> str:
    key = f"{kind}-{seed}-{conversation}-{turn}"
    return f"[{key}] {prose(key, QUESTION)}"


def key_in(text: str) -> str:
    return re.search(r"\[([\w-]+)", text)[1]


@cache
def tasks(key: str) -> dict[str, Task]:
    """What the lead must hand over to answer a question. With none, it looks one record up itself."""
    kind, turn, dice = key.partition("-")[0], int(key.rpartition("-")[2]), random.Random(key)
    found = []
    if kind in ("pipeline", "unlike", "ordered"):
        dice.seed(key.replace(kind, "pipeline"))  # the three differ only in what is said
        for wave, name in enumerate(specialists(kind)):
            for item in "abcd":
                words = prose(f"{key}{wave}" + ("" if kind == "pipeline" else item), TASK)
                after = f"{wave - 1}{item}" if wave else None
                found.append(
                    Task(f"{wave}{item}", name, f"[{key} {wave}{item}] {words}", dice.randint(1, 12), wave, after)
                )
    elif kind != "thread" or turn % 4 == 3:
        for n, name in enumerate(specialists(kind)):
            found.append(Task(f"{n}a", name, f"[{key} {n}a] {prose(f'{key}{n}', TASK)}", dice.randint(1, 6)))
    return {task.id: task for task in found}


def report(key: str, task_id: str) -> str:
    return f"Report {task_id}: {prose(key + task_id, REPORT)}"


def answer(key: str) -> str:
    return prose(f"answer {key}", ANSWER)
