"""What one execution said and made, arranged for reading."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from difflib import SequenceMatcher
from itertools import islice, zip_longest
from pathlib import Path

from plangate.record.reader import Row
from plangate.viewer.misses import as_sent, keys_of
from plangate.viewer.run import Run
from plangate.viewer.tree import Execution

FILES_SHOWN, BYTES_SHOWN = 100, 20_000
_WORDS_COMPARED = 2000
Marked = list[tuple[str, bool]]


def conversations(run: Run) -> dict[str, list[Row]]:
    """Each execution's messages and calls in order. A message appears once, where it was first sent or made."""
    items: dict[str, list[Row]] = defaultdict(list)
    seen: dict[str, set[int]] = defaultdict(set)
    replies: dict[str, Row] = {}
    results: dict[tuple[str, str], str] = {}
    for number, call in enumerate(run.call_rows):
        own, item = items[call["run_id"]], {"call": call, "number": number}
        if call["kind"] == "tool":
            results[call["run_id"], call["call_id"]] = call["result"]
            own.append(item)
            continue
        name = call["conversation"]
        for key in keys_of(call["request"], run.shared, seen[name]):
            seen[name].add(key)
            message, last = run.shared[key][1], replies.pop(name, None)
            if last and as_sent(last["message"]) == as_sent(message):
                last["message"] = message  # now with its mark, such as "rejected"
            elif results.get((call["run_id"], message.get("tool_call_id"))) != message["content"]:
                own.append({"message": message, "to": call["agent"]})
        if call["reply"]:
            item["message"], replies[name] = run.shared[call["reply"]][1], item
        own.append(item)
    return items


def repairs(own: Execution) -> Iterator[tuple[Row, Marked, Row | None, Marked]]:
    """Each rejected draft and the next one, with their verdicts, and the words marked that differ."""
    verdicts = own.said("verdict")
    for verdict, following in zip_longest(verdicts, verdicts[1:]):
        if not verdict["approved"] and verdict.get("validated", True):
            texts = verdict.get("draft") or "", (following or {}).get("draft") or ""
            old, new = (re.split(r"(?<=\s)(?=\S)", text) for text in texts)
            compared = following and len(old) + len(new) <= _WORDS_COMPARED
            spans = SequenceMatcher(None, old, new).get_opcodes() if compared else [("equal", 0, len(old), 0, len(new))]
            before = [("".join(old[a:b]), how != "equal") for how, a, b, _, _ in spans]
            yield verdict, before, following, [("".join(new[a:b]), how != "equal") for how, _, _, a, b in spans]


def files(folder: str) -> list[Row]:
    """The folder as it is now, with one file more than is shown if there are more. No link is followed."""
    return [_file(Path(folder), path) for path in islice(_paths(folder), FILES_SHOWN + 1)]


def _paths(folder: str) -> Iterator[Path]:
    for parent, folders, names in () if Path(folder).is_symlink() else os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths = (Path(parent, name) for name in sorted(names) if not name.startswith("."))
        yield from (path for path in paths if path.is_file() and not path.is_symlink())


def _file(folder: Path, path: Path) -> Row:
    try:
        with path.open("rb") as file:
            start, size = file.read(BYTES_SHOWN), file.seek(0, os.SEEK_END)
    except OSError as error:
        start, size = f"(It can't be read: {error.strerror}.)".encode(), 0
    text = "(not text)" if b"\0" in start else start.decode("utf-8-sig", "replace")
    return {"name": path.relative_to(folder).as_posix(), "size": size, "text": text, "cut": size > BYTES_SHOWN}
