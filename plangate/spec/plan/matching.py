"""Patterns, JSONPath and JSON Schema, read alike by the plan's check and by the run. Each library loads on use."""

import re
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from plangate.spec.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from jsonpath_rfc9535 import JSONPathEnvironment, JSONPathQuery

MAX_QUERY_CHARS = 500


@lru_cache(maxsize=1024)
def compile_pattern(pattern: str) -> Callable[[str], bool]:
    """An unanchored search. RE2 is the format's dialect, and takes linear time whatever the pattern."""
    import re2  # type: ignore[import-untyped]

    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    # Authors often escape twice, and `\\d` can't be told from a backslash and a "d", so both readings match.
    undoubled = re.sub(r"\\\\(?=[dDwWsSbB.()\[\]{}+*?^$|/-])", r"\\", pattern)
    readings, reason = [], ""
    for reading in dict.fromkeys([undoubled, pattern]):
        try:
            readings.append(re2.compile(reading.encode(), options))
        except re2.error as error:
            reason = error.args[0].decode(errors="replace")
    if not readings:
        hint = " Patterns are RE2, with no lookaround or backreferences." if re.search(r"\(\?|\\\d", reason) else ""
        raise InputError(f"Invalid pattern {pattern!r}: {reason}.{hint}")
    return lambda text: any(each.search(text.encode(errors="replace")) for each in readings)


@lru_cache(maxsize=1024)
def compile_query(path: str) -> "JSONPathQuery":
    """An RFC 9535 query, in which a name after a dot may also hold hyphens."""
    from jsonpath_rfc9535 import JSONPathError

    if len(path) > MAX_QUERY_CHARS:
        raise InputError(f"A JSONPath may have at most {MAX_QUERY_CHARS} characters.")
    standard = re.sub(
        r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|(?:(\.\.)|\.)([^\W\d]\w*-[\w-]+)""",
        lambda found: f"{found[1] or ''}['{found[2]}']" if found[2] else found[0],
        path.strip(),
    )
    try:
        return _environment().compile(standard)
    except (JSONPathError, ValueError, OverflowError, RecursionError) as error:
        reason = str(error).split("\n")[0]
        raise InputError(
            f"Invalid JSONPath {path!r}: {reason}. Write it like $.items[0].name, $.items[*] or $['odd name']."
        ) from None


@cache
def _environment() -> "JSONPathEnvironment":
    from jsonpath_rfc9535 import JSONPathEnvironment
    from jsonpath_rfc9535.function_extensions import Search

    class LinearSearch(Search):
        """The library's `match` and `search` filters backtrack, and so could hang a run."""

        def __init__(self, frame: str) -> None:
            self.frame = frame

        def __call__(self, string: Any, pattern: object) -> bool:
            if not isinstance(string, str) or not isinstance(pattern, str):
                return False
            return compile_pattern(self.frame.format(pattern))(string)

    environment = JSONPathEnvironment()
    environment.function_extensions |= {"search": LinearSearch("{}"), "match": LinearSearch("^(?:{})$")}
    return environment


def schema_problem(schema: dict[str, Any]) -> str:
    """Why this is no JSON Schema, or nothing."""
    from jsonschema import Draft202012Validator, SchemaError

    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        return f"Not a valid JSON Schema, at {error.json_path}: {error.message[:200]}."
    return ""


def parameter_problems(schema: dict[str, Any], values: dict[str, Any]) -> list[str]:
    """All that is wrong with the values."""
    if not values and schema.keys() <= {"additionalProperties"}:
        return []
    from jsonschema import Draft202012Validator, ValidationError, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    def pattern(_validator: object, wanted: str, value: object, _schema: object) -> Iterator[ValidationError]:
        if isinstance(value, str) and not compile_pattern(wanted)(value):
            yield ValidationError(f"{value!r} does not match {wanted!r}")

    # The stock `pattern` backtracks, and without a registry of our own a `$ref` would be fetched from the network.
    linear = validators.extend(Draft202012Validator, {"pattern": pattern})  # type: ignore[no-untyped-call]
    try:
        errors = list(linear(schema, registry=Registry()).iter_errors(values))
    except (Unresolvable, RecursionError) as error:
        raise InputError(f"A $ref in script_parameters_schema can't be followed: {error}") from None
    problems = []
    for each in errors[:20]:
        where = f"{each.json_path.removeprefix('$.')}: " if each.path else ""
        if each.validator == "additionalProperties" and not where:
            known = schema.get("properties", {})
            problems += [f"Unknown parameter {name!r}.{did_you_mean(name, known)}" for name in values.keys() - known]
        else:
            problems.append(f"{where}{each.message[:300]}.")
    return problems
