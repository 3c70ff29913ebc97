"""What is wrong with a plan, and where."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from plangate.spec.errors import InputError, did_you_mean

MAX_PROBLEMS = 1000


class Problem(NamedTuple):
    """`file` is relative to the workflow's root, and `path` is a JSONPath in it."""

    file: str
    path: str
    message: str

    def __str__(self) -> str:
        return f"{self.file}: {self.path}: {self.message}"


class PlanError(InputError):
    """Every problem that a plan has."""

    def __init__(self, problems: Iterable[Problem]) -> None:
        self.problems = list(problems)
        super().__init__(self.problems)

    def __str__(self) -> str:
        count = f"{len(self.problems)} problem{'s' * (len(self.problems) != 1)}"
        return "\n  ".join([f"The plan has {count}:", *map(str, self.problems)])


@dataclass(frozen=True, slots=True)
class Place:
    """A place in a file, which `/` goes down from. All places of one load report to the same `found`."""

    found: dict[Problem, None]
    file: str
    path: str = "$"

    def __truediv__(self, key: str | int) -> "Place":
        part = f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{json.dumps(key)}]"
        return Place(self.found, self.file, self.path + part)

    def report(self, message: str) -> None:
        if len(self.found) < MAX_PROBLEMS:
            self.found[Problem(self.file, self.path, message)] = None
        else:
            self.found[Problem(self.file, "$", f"Only the first {MAX_PROBLEMS} problems are listed.")] = None

    def unknown(self, what: str, name: str, known: Iterable[str], advice: str = "") -> None:
        # A suggestion costs a comparison with every known name, which adds up in a large and badly broken plan.
        near = did_you_mean(name[:200], known) if len(self.found) < 100 else ""
        self.report(f"Unknown {what} {name[:200]!r}.{near} {advice}".rstrip())
