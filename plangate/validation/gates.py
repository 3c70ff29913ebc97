"""A validation_schema, checked in code: files, the JSON in them, and queries on the store."""

import json
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from difflib import get_close_matches
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from jsonpath_rfc9535 import JSONPathError, JSONPathNode
from jsonpath_rfc9535.segments import JSONPathChildSegment, JSONPathSegment
from jsonpath_rfc9535.selectors import IndexSelector, NameSelector, SliceSelector, WildcardSelector

from plangate.spec.errors import InputError, ToolError
from plangate.spec.plan.matching import compile_pattern, compile_query
from plangate.spec.plan.models import Check, DbRule, FileRule, Schema
from plangate.spec.plan.text import printed
from plangate.workspace.disk import open_file

MAX_JSON_BYTES = 10 * 2**20
MAX_PLACES = 10  # of one check's failures; the rest are counted

Location = tuple[str | int, ...]
Match = tuple[Location, Any]
_MISSING = object()
_TYPES = {"string": (str,), "number": (int, float), "boolean": (bool,), "array": (list,), "object": (dict,)}
_ONE = (NameSelector, IndexSelector)
_PLAIN = (*_ONE, WildcardSelector, SliceSelector)


class GateResult(NamedTuple):
    """One problem for each failed check, so `total_checks - len(problems)` passed."""

    problems: list[str]
    total_checks: int
    files_checked: list[str]


def check_gate(
    schema: Schema,
    locate: Callable[[str], Path],
    rows: Callable[[str], list[dict[str, Any]]],
    is_fresh: Callable[[Path], bool],
) -> GateResult:
    """Run every check of a schema whose variables are filled in. Blocks.

    `locate` and `rows` may raise ToolError, which fails that rule. A file that is not fresh counts as absent.
    """
    results = [(rule.name, each) for rule in schema.files for each in _file(rule, locate, is_fresh)]
    results += [(f"The query {rule.name or rule.sql!r}", each) for rule in schema.db for each in _query(rule, rows)]
    # JSON can spell half a surrogate pair, which no request or log could carry.
    problems = [f"{subject}: {each}".encode(errors="replace").decode() for subject, each in results if each]
    return GateResult(problems, len(results), list(dict.fromkeys(rule.name for rule in schema.files)))


def _file(rule: FileRule, locate: Callable[[str], Path], is_fresh: Callable[[Path], bool]) -> list[str]:
    """A problem, or "", for each check that could be made."""
    try:
        path = locate(rule.name)
        if not path.exists():
            near = get_close_matches(path.name, [each.name for each in islice(path.parent.glob("*"), 500)], 1, 0.75)
            hint = f" There is a {near[0]!r}." if near else ""
            return [f"does not exist. Write it under exactly that name.{hint}" if rule.must_exist else ""]
        if not is_fresh(path):
            return ["was left by an earlier run, and does not count. Write it again." if rule.must_exist else ""]
        if path.is_dir() and not rule.checks and (rule.name.endswith("/") or not path.suffix):
            return ["is an empty folder. Write its files." if rule.must_exist and not any(path.iterdir()) else ""]
        if not path.is_file():
            return ["must be a plain file. Remove what has that name, and write the file."]
        if not rule.checks:
            return [""]
        if (size := path.stat().st_size) > MAX_JSON_BYTES:
            return [f"has {size:,} bytes, and a gate reads at most {MAX_JSON_BYTES:,}. Make it smaller."]
        with open_file(path) as file:
            document = json.loads(file.read(size).decode("utf-8-sig"), parse_constant=_refuse)
    except (ToolError, OSError) as error:
        return [f"can't be checked. {error}"]
    except (ValueError, RecursionError) as error:
        return [f"is not valid JSON in UTF-8: {error}. Write one JSON value, with no code fence or comment."]
    return ["", *(_check(check, document) for check in rule.checks)]


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is no JSON number")


def _query(rule: DbRule, rows: Callable[[str], list[dict[str, Any]]]) -> list[str]:
    try:
        found = rows(rule.sql)
    except ToolError as error:
        return [f"can't be checked. {error}"]
    least = 1 if rule.checks and rule.min_rows is None and rule.max_rows != 0 else rule.min_rows
    wanted = _outside(len(found), least, rule.max_rows)
    results = [wanted and f"its row count is {len(found)}, and must be {wanted}."]
    if found:
        first = {name: printed(value) if isinstance(value, bytes) else value for name, value in found[0].items()}
        results += [_check(check, first) for check in rule.checks]
    return results


def _outside(value: float, low: float | None, high: float | None) -> str:
    if low is not None and value < low:
        return f"at least {low}"
    return f"at most {high}" if high is not None and value > high else ""


def _check(check: Check, document: Any) -> str:
    try:
        faults = _faults(check, document)
        shown = [f"{_path(where)} {fault}" for where, fault in islice(faults, MAX_PLACES)]
        more = sum(1 for _ in faults)
    except (JSONPathError, InputError, RecursionError) as error:
        return f"{check.path} can't be checked. Is the JSON nested too deep? {str(error).splitlines()[0]}"
    return " ".join(shown) + (f" The check of {check.path} fails {more:,} more times." if more else "")


def _faults(check: Check, document: Any) -> Iterator[tuple[Location | str, str]]:
    segments = compile_query(check.path).segments
    compare = _comparison(check, document) if check.consistency else None
    matches = compile_pattern(check.pattern) if check.pattern else None
    has_length = check.min_length is not None or check.max_length is not None
    has_bounds = check.min_value is not None or check.max_value is not None
    is_empty = True
    for where, value in _find(segments, document):
        is_empty = False
        if value is _MISSING:
            if check.must_exist:
                yield where, "is missing." if len(where) == len(segments) else f"is missing, for {check.path}."
            continue
        if check.value_type and not _is(value, check.value_type):
            yield where, f"must be of type {check.value_type}, not {_shown(value)}."
            continue
        if has_length and not isinstance(value, str | list | dict):
            yield where, f"must be a string or an array, not {_shown(value)}."
        elif has_length and (wanted := _outside(len(value), check.min_length, check.max_length)):
            yield where, f"has length {len(value)}, which must be {wanted}."
        if has_bounds and (
            wanted := _outside(value, check.min_value, check.max_value) if _is(value, "number") else "a number"
        ):
            yield where, f"must be {wanted}, not {_shown(value)}."
        if matches and not (isinstance(value, str) and matches(value)):
            yield where, f"must be a string that matches /{check.pattern}/, not {_shown(value)}."
        if compare and (fault := compare(where, value)):
            yield where, fault
    # `[*]` passes on an empty array, but a filter or `..` that must exist has to find something.
    if is_empty and check.must_exist and not all(_selects(each, _PLAIN) for each in segments):
        yield check.path, "matches nothing, and must match something."


def _selects(segment: JSONPathSegment, kinds: tuple[type, ...]) -> bool:
    return type(segment) is JSONPathChildSegment and len(segment.selectors) == 1 and type(segment.selectors[0]) in kinds


def _find(segments: Iterable[JSONPathSegment], document: Any) -> Iterable[Match]:
    """The matches, and _MISSING wherever the path breaks off: JSONPath alone skips an element that lacks a key."""
    matches: Iterable[Match] = [((), document)]
    for segment in segments:
        matches = _descend(segment, matches, document)
    return matches


def _descend(segment: JSONPathSegment, matches: Iterable[Match], document: Any) -> Iterator[Match]:
    selector: Any = segment.selectors[0]
    by_name, by_index = _selects(segment, (NameSelector,)), _selects(segment, (IndexSelector,))
    every = _selects(segment, (WildcardSelector,))
    for where, value in matches:
        if value is _MISSING:
            yield where, value
        elif by_name:
            yield (*where, selector.name), value.get(selector.name, _MISSING) if type(value) is dict else _MISSING
        elif every and type(value) is list:
            yield from (((*where, index), each) for index, each in enumerate(value))
        elif by_index and not (type(value) is list and -len(value) <= selector.index < len(value)):
            yield (*where, selector.index), _MISSING
        elif type(value) not in (list, dict) and _selects(segment, _PLAIN):
            yield (*where, 0), _MISSING
        else:
            node = JSONPathNode(value=value, location=where, parent=None, root=document)
            yield from ((each.location, each.value) for each in segment.resolve([node]))


def _comparison(check: Check, document: Any) -> Callable[[Location, Any], str]:
    """Paths that begin alike are compared within each element, as `$.rows[*].count` is with `$.rows[*].tags`."""
    kind, other = check.consistency, check.compare_with_path
    mine, theirs = compile_query(check.path).segments, compile_query(other).segments
    pairs = takewhile(lambda pair: type(pair[0]) is JSONPathChildSegment, zip(mine, theirs, strict=False))
    shared = len(list(takewhile(lambda pair: str(pair[0]) == str(pair[1]), pairs)))
    found = list(_find(theirs, document))
    if kind == "in_array" and not any(type(value) is list for _, value in found):
        shared = 0  # `$.rows[*].parent` is among all of `$.rows[*].id`
    is_single = all(_selects(each, _ONE) for each in theirs[shared:])
    groups: dict[Location, list[Match]] = defaultdict(list)
    for where, value in found:
        if value is not _MISSING:
            groups[where[:shared]].append((where, value))
    members: dict[Location, set[str]] = {}
    turns: dict[Location, int] = defaultdict(int)

    def compare(where: Location, value: Any) -> str:
        key = where[:shared]
        group = groups[key]
        if not group and (is_single or kind not in ("in_array", "array_length")):
            return f"can't be compared with {other}, which is missing."
        if kind == "in_array":
            if is_single and type(group[0][1]) is not list:
                return f"must be in {_path(group[0][0])}, which must be an array, not {_shown(group[0][1])}."
            if key not in members:
                members[key] = {printed(one) for _, each in group for one in (each if type(each) is list else [each])}
            return "" if printed(value) in members[key] else f"is {_shown(value)}, which is not in {other}."
        if is_single:
            return _compare(kind, value, *group[0])
        if kind == "array_length":
            return _compare(kind, value, other, group)
        if all(_selects(each, _ONE) for each in mine[shared:]):
            return next(filter(None, (_compare(kind, value, *each) for each in group)), "")
        turns[key] += 1  # two lists go side by side
        if turns[key] > len(group):
            return f"has no counterpart in {other}, which has {len(group)} values."
        return _compare(kind, value, *group[turns[key] - 1])

    return compare


def _compare(kind: str, value: Any, where: Location | str, other: Any) -> str:
    if kind == "equals":
        wanted = "equal" if printed(value) != printed(other) else ""
    elif kind == "array_length":
        count, array = (other, value) if type(value) is list else (value, other)
        agree = type(array) is list and _is(count, "number") and len(array) == count
        wanted = "" if agree else "agree, as an array and its length, with"
    else:
        holds = operator.gt if kind == "greater_than" else operator.lt
        agree = _is(value, "number") and _is(other, "number") and holds(value, other)
        wanted = "" if agree else f"be a number {kind.replace('_', ' ')}"
    return wanted and f"is {_shown(value)}, and must {wanted} {_path(where)}, which is {_shown(other)}."


def _is(value: Any, kind: str) -> bool:
    return _is(value, "number") and value % 1 == 0 if kind == "integer" else type(value) in _TYPES[kind]


def _shown(value: Any) -> str:
    if isinstance(value, list | dict):
        return f"an array of {len(value)}" if isinstance(value, list) else "an object"
    return json.dumps(f"{value[:80]}…" if isinstance(value, str) and len(value) > 80 else value, ensure_ascii=False)


def _path(where: Location | str) -> str:
    if isinstance(where, str):
        return where
    return "$" + "".join(f".{key!s:.80}" if str(key).isidentifier() else f"[{_shown(key)}]" for key in where)
