"""Reading, writing, listing and searching text files, at paths that the guard has passed. All of it blocks."""

import math
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from plangate.spec.errors import ToolError
from plangate.workspace.disk import UNFINISHED, is_database, is_sidecar, open_file, open_folder, replace_in
from plangate.workspace.guard import Guard

MAX_FILE_BYTES = 20_000_000
MAX_SHOWN = 20_000
PIECE = 2_000
SEARCH_SECONDS = 5.0
NOT_ENTERED = {".git", ".venv", "node_modules", "__pycache__"}


def fit(lines: Iterable[str]) -> tuple[list[str], bool]:
    """The first lines that a model may be shown at once, and whether any were left."""
    shown: list[str] = []
    size = 0
    for line in lines:
        size += len(line) + 1
        if size > MAX_SHOWN and shown:
            return shown, True
        shown.append(line)
    return shown, False


def read(path: Path, offset: int, limit: int | None) -> str:
    if offset < 0 or (limit is not None and limit < 1):
        raise ToolError("Give an offset of 0 or more (the lines to skip), and a limit of 1 or more.")
    text = _text(path).removeprefix("\ufeff").replace("\r\n", "\n")
    # A long line counts as several, so that paging reaches every part of a minified file.
    lines = (match[0] for match in re.finditer(rf".{{0,{PIECE}}}\n|.{{1,{PIECE}}}", text))
    rest = islice(lines, min(offset, len(text)), None)
    shown, more = fit(islice(rest, limit and min(limit, MAX_SHOWN)))
    if not shown:
        return f"[The file ends before offset {offset}.]" if text else "[The file is empty.]"
    if more or next(rest, None):
        shown.append(f"\n[There is more. Read on with offset={offset + len(shown)}.]")
    return "".join(shown)


def write(path: Path, content: str) -> None:
    with _locked(path, make=True) as folder:
        _store(folder, path, content)


def edit(path: Path, old: str, new: str) -> None:
    if not old:
        raise ToolError("`old` is empty. Give the text to replace, or use write_file for a whole file.")
    with _locked(path) as folder:
        text = _text(path)
        # The model is shown "\n" whatever the file has, so match either ending and write the file's own.
        shown, old, new = (each.replace("\r\n", "\n") for each in (text, old, new))
        if (start := shown.find(old)) < 0:
            raise ToolError(f"`old` is not in {path.name}, which may have changed. Read it again and copy the text.")
        if shown.find(old, start + 1) >= 0:
            raise ToolError(f"`old` is in {path.name} more than once. Add the text around it until it is unique.")

        def in_text(at: int) -> int:
            line_start = len(text) - len(text.split("\n", shown.count("\n", 0, at))[-1])
            return line_start + at - shown.rfind("\n", 0, at) - 1

        if text.count("\r\n") * 2 > text.count("\n"):
            new = new.replace("\n", "\r\n")
        _store(folder, path, text[: in_text(start)] + new + text[in_text(start + len(old)) :])


def listing(guard: Guard, top: Path, label: str) -> str:
    def line(path: Path, info: os.stat_result) -> str:
        name = _name(path, top, label)
        if stat.S_ISREG(info.st_mode):
            return f"{name} ({info.st_size} bytes)"
        return f"{name}/" if stat.S_ISDIR(info.st_mode) else f"{name} (link or special file)"

    shown, more = fit(line(*entry) for entry in _walk(guard, top))
    if more:
        shown.append("[There is more. List one of the folders.]")
    return "\n".join(shown) or "[The folder is empty.]"


def search(guard: Guard, pattern: str, top: Path, label: str) -> str:
    import regex  # type: ignore[import-untyped]  # unlike `re`, it takes a time limit and lets other threads run

    # Compiling unrolls repeats, those of nested groups many times over, and has no time limit.
    tight = "".join(pattern[:1000].split())
    groups = math.prod(int(count or 1) + 1 for count in re.findall(r"\)(?:\{(\d+)|\+)", tight))
    if len(pattern) > 1000 or groups * (len(tight) + sum(map(int, re.findall(r"\{(\d+)", tight)))) > 500_000:
        raise ToolError("The pattern is too large. Use at most 1,000 characters, and fewer or smaller repeats.")
    try:
        compiled = regex.compile(pattern, regex.MULTILINE)
    except (regex.error, RecursionError, OverflowError, ValueError) as error:
        raise ToolError(f"The pattern is no regular expression: {error}. Put \\ before a literal symbol.") from None
    deadline = time.monotonic() + SEARCH_SECONDS
    notes: list[str] = []

    def matches() -> Iterator[str]:
        skipped = 0
        for path, info in _walk(guard, top):
            if time.monotonic() > deadline:
                raise TimeoutError
            try:
                text = _text(path).removeprefix("\ufeff").replace("\r\n", "\n") if stat.S_ISREG(info.st_mode) else ""
            except (ToolError, OSError):
                skipped += 1
                continue
            number, start = 1, 0
            while start < len(text):
                left = max(deadline - time.monotonic(), 0)
                match = compiled.search(text, start, concurrent=True, timeout=left)
                if not match or ((at := match.start()) == len(text) and text.endswith("\n")):
                    break
                number += text.count("\n", start, at)
                begin, end = text.rfind("\n", 0, at) + 1, text.find("\n", at) + 1 or len(text)
                yield f"{_name(path, top, label)}:{number}: {text[max(begin, at - 150) : min(end, at + 250)].rstrip()}"
                number, start = number + 1, end
        if skipped:
            notes.append(f"[Not searched: {skipped} binary, huge or unreadable files.]")

    try:
        shown, more = fit(matches())
    except (TimeoutError, MemoryError):
        raise ToolError(
            f"The search took over {SEARCH_SECONDS:g} s. Simplify the pattern or narrow the path."
        ) from None
    if more:
        notes.append("[There are more matches. Narrow the pattern or the path.]")
    return "\n".join((shown or ["No matches."]) + notes)


def _check_plain(path: Path) -> int:
    mode = path.lstat().st_mode
    if stat.S_ISDIR(mode):
        raise ToolError(f"{path.name} is a folder. Use list_files, or name a file in it.")
    if not stat.S_ISREG(mode):
        raise ToolError(f"{path.name} is a pipe, socket, device or looping link. Name an ordinary file.")
    if is_database(path) or is_sidecar(str(path)):
        raise ToolError(f"{path.name} belongs to a SQLite database. Use SQL on it.")
    return mode


def _text(path: Path) -> str:
    _check_plain(path)
    with open_file(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > MAX_FILE_BYTES:
            raise ToolError(f"{path.name} is over {MAX_FILE_BYTES:,} bytes. Use a command such as head or grep on it.")
        data = file.read(size)
    if b"\0" not in data:
        with suppress(UnicodeDecodeError):
            return data.decode()
    raise ToolError(f"{path.name} is binary, or text that is not UTF-8. Inspect or convert it with a command.")


def _store(folder: int, path: Path, text: str) -> None:
    with suppress(FileNotFoundError):
        if not _check_plain(path) & 0o222:  # replacing it would work, but someone meant it to stay
            raise ToolError(f"{path.name} is marked read-only. Write to another file.")
    if len(data := text.encode()) > MAX_FILE_BYTES:
        raise ToolError(f"{path.name} would be over {MAX_FILE_BYTES:,} bytes. Split it into several files.")
    replace_in(folder, Path(path.name), [data])


@contextmanager
def _locked(path: Path, *, make: bool = False) -> Iterator[int]:
    """Lock the file's folder against other threads and processes. A lock on the file would go when it is replaced."""
    import fcntl

    with open_folder(path.parent, make=make) as folder:
        fcntl.flock(folder, fcntl.LOCK_EX)
        try:
            yield folder
        finally:
            fcntl.flock(folder, fcntl.LOCK_UN)  # closing is not enough if the process forked meanwhile


def _walk(guard: Guard, top: Path) -> Iterator[tuple[Path, os.stat_result]]:
    """What is under `top`, nearest first, so that a cut listing still shows the outline. Follows no link."""
    if not stat.S_ISDIR((info := top.lstat()).st_mode):
        yield top, info
        return
    folders = [top]
    for parent in folders:
        with suppress(*([] if parent == top else [OSError])), open_folder(parent) as folder:
            for name in sorted(os.listdir(folder)):  # noqa: PTH208
                if name.startswith(UNFINISHED) or guard.hides(parent / name):
                    continue
                with suppress(FileNotFoundError):
                    info = os.stat(name, dir_fd=folder, follow_symlinks=False)
                    yield parent / name, info
                    if stat.S_ISDIR(info.st_mode) and name not in NOT_ENTERED:
                        folders.append(parent / name)


def _name(path: Path, top: Path, label: str) -> str:
    """The path as the model would ask for it."""
    return str(label / path.relative_to(top))
