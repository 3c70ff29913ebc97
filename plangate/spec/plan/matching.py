"""JSONPath queries and patterns, compiled alike for the plan's check and for its gates."""

import re
from collections.abc import Callable
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any

from plangate.spec.errors import InputError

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
