"""Which files of a folder are documents."""

import os
import re
from contextlib import suppress
from pathlib import Path

from plangate.knowledge.convert import is_document

# The length of the path of the .gitignore's folder, the pattern, and whether a match excludes.
Rule = tuple[int, re.Pattern[str], bool]


def walk(folder: Path, skip: Path) -> tuple[dict[str, str], list[str]]:
    """Each document's path with a stamp that changes when it does, and a line for each thing that can't be listed.

    Links are never followed: a target that may be indexed is found under its own name.
    """
    stamps: dict[str, str] = {}
    problems = []
    root, skipped = _slashed(folder), _slashed(skip)
    todo = [(root, _inherited(folder))]
    while todo:
        here, rules = todo.pop()
        try:
            rules = _rules(Path(here)) + rules
            with os.scandir(here) as entries:
                for entry in entries:
                    path = here + entry.name
                    if entry.name.startswith((".", "~$")):  # "~$" is the hidden lock file of an open Word document
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        if path + "/" != skipped and not _excluded(path + "/", rules):
                            todo.append((path + "/", rules))
                    elif entry.is_file(follow_symlinks=False) and is_document(path) and not _excluded(path, rules):
                        with suppress(FileNotFoundError):  # deleted since it was listed
                            stat = entry.stat()
                            stamps[path[len(root) :]] = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        except (OSError, UnicodeError) as error:
            problems.append(f"{here[len(root) :] or './'}: the folder or its .gitignore can't be read: {error}")
    for source in [source for source in stamps if re.search("[\ud800-\udfff]", source)]:
        del stamps[source]
        problems.append(f"{source!a}: its name is not UTF-8; rename it")
    return stamps, problems


def _slashed(folder: Path) -> str:
    return folder.as_posix().rstrip("/") + "/"


def _inherited(folder: Path) -> list[Rule]:
    """The rules of the folders above, up to the root of the repository if there is one."""
    line = [folder, *folder.parents]
    top = next((n for n, each in enumerate(line) if (each / ".git").exists()), 0)
    return [rule for parent in line[1 : top + 1] for rule in _rules(parent)]


def _rules(folder: Path) -> list[Rule]:
    """A folder's own rules, the one that wins first."""
    file = folder / ".gitignore"
    if not file.is_file():
        return []
    from pathspec import GitIgnoreSpec

    rules: list[Rule] = []
    for line in reversed(file.read_text("utf-8-sig", "surrogateescape").splitlines()):
        with suppress(ValueError, re.error):  # git passes over a malformed line too
            # To git, "a/**" is what is inside a. To pathspec it is a itself too.
            patterns = GitIgnoreSpec.from_lines([re.sub(r"/\*\*(/?)$", r"/**/*\1", line)]).patterns
            rules += [(len(_slashed(folder)), p.regex, bool(p.include)) for p in patterns if p.regex]
    return rules


def _excluded(path: str, rules: list[Rule]) -> bool:
    for start, pattern, excludes in rules:
        # A pattern's group marks a match of a folder. One above this entry was judged on the way down, or asked for.
        if any(not match.lastgroup or start + match.end() == len(path) for match in pattern.finditer(path[start:])):
            return excludes
    return False
