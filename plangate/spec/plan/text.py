"""`{{NAME}}` in each kind of text that a plan holds.

Every filler makes one pass, keeps a value from changing the meaning of the text around it,
and raises InputError if the result is not valid for its kind.
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from functools import cache
from inspect import isfunction
from typing import Annotated, Any

from pydantic import BaseModel

from plangate.spec.errors import InputError, did_you_mean
from plangate.spec.plan.matching import compile_pattern, compile_query

Variables = Mapping[str, str]
Filler = Callable[[str, Variables], str]

VARIABLE = re.compile(r"\{\{([^\W\d][\w-]*)\}\}")
_ACTION = re.compile(r'\{\{"\{\{"\}\}|\{\{(?!\{)[^{}]*\}\}')
_LITERAL_BRACES = '{{"{{"}}'
# What a template engine would act on. Other doubled braces, as in {{"key": 1}} or {{color: red}}, are text.
_TEMPLATE = re.compile(r"\{\{-?\s*[.#/$>]?(?:[^\W\d](?![\w-]*\s*:)|(?<=\.)|\*)")
_COLUMN = re.compile(r'\{\{(?:-\s)?\s*(?:\.(\w*)|index\s+\.\s+"([^"]+)")\s*(?:\s-)?\}\}')
_JSONPATH_PARTS = re.compile(r"""('(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*")""")
_SQL_PARTS = re.compile(r"""('[^']*'|"[^"]*"|`[^`]*`|--[^\n]*|/\*.*?(?:\*/|\Z))""", re.DOTALL)


def fill(text: str, variables: Variables) -> str:
    """Put each variable's value in. Values are never expanded again, and an unknown name is an InputError."""
    return _substitute(text, variables, lambda value, _: value)


def no_value(name: str, known: Iterable[str]) -> str:
    advice = f"Set it in variables/variables.json, or with --var {name}=VALUE."
    return f"The variable {{{{{name}}}}} has no value.{did_you_mean(name, known)} {advice}"


def _substitute(text: str, variables: Variables, quote: Callable[[str, re.Match[str]], str]) -> str:
    def replace(found: re.Match[str]) -> str:
        action = found[0]
        if action == _LITERAL_BRACES:
            return "{{"
        if named := VARIABLE.fullmatch(action):
            if named[1] in variables:
                return quote(variables[named[1]], found)
            raise InputError(no_value(named[1], variables))
        if _TEMPLATE.match(action):
            raise InputError(
                f"The template construct {action[:60]} is not supported. Write {{{{NAME}}}} with no spaces for a "
                f"variable, {{{{.column}}}} in a foreach message, or {_LITERAL_BRACES} for literal braces."
            )
        return action

    return _ACTION.sub(replace, text)


def fill_row(text: str, variables: Variables, row: Mapping[str, Any] | None = None) -> str:
    """Fill a foreach message from the variables and the row together. With no row, only check it."""

    def replace(found: re.Match[str]) -> str:
        column = _COLUMN.fullmatch(found[0])
        if not column:
            return fill(found[0], variables)
        name = column[1] or column[2]
        if row is None:
            return found[0]
        if not name:
            return json.dumps(dict(row), ensure_ascii=False, default=printed)
        if name not in row:
            raise InputError(f"The rows have no column {name!r}, only {', '.join(row)}.{did_you_mean(name, row)}")
        return printed(row[name])

    if re.search(r"\{\{-?\s*\.", _ACTION.sub("", text)):
        raise InputError("A {{.column}} placeholder is not closed with }}.")
    trimmed = re.sub(r"(?<!\s)\s+(?=\{\{-\s)|(?<=\s-\}\})\s+", "", text)
    return _ACTION.sub(replace, trimmed)


def printed(value: object) -> str:
    """A JSON or SQL value as text, in which 3, 3.0 and "3" are the same."""
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value) if type(value) in (str, int) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def fill_name(name: str, variables: Variables) -> str:
    """A relative file name that stays inside its folder. A value can't add a folder to it."""

    def quote(value: str, found: re.Match[str]) -> str:
        if "/" in value:
            raise InputError(f"{found[0]} is part of a file name, so its value {value!r} may not hold '/'.")
        return value

    filled = _substitute(name, variables, quote)
    parts = filled.removesuffix("/").split("/")
    if re.search(r"[\x00-\x1f\\]|^[A-Za-z]:", filled) or any(
        part.strip() in ("", ".", "..") or len(part.encode(errors="replace")) > 255 for part in parts
    ):
        advice = "Use a relative name with forward slashes, no '..', and at most 255 bytes in each part."
        raise InputError(f"{filled[:300]!r} is not a safe file name. {advice}")
    return filled


def is_safe_id(name: str) -> bool:
    """Whether an id makes a folder name on every system, and a node's name in a graph."""
    reserved = re.fullmatch(r"(?i)__.*__|(con|prn|aux|nul|com\d|lpt\d)(\..*)?|.*\.", name)
    return bool(re.fullmatch(r"\w[\w.-]*", name)) and len(name.encode()) <= 120 and not reserved


def fill_pattern(pattern: str, variables: Variables) -> str:
    """A pattern in which each value matches itself."""
    # A backslash goes in by its code, so that the repair of doubled backslashes leaves it alone.
    filled = _substitute(pattern, variables, lambda value, _: re.escape(value).replace("\\\\", r"\x5c"))
    compile_pattern(filled)
    return filled


def fill_query(path: str, variables: Variables) -> str:
    """A JSONPath in which each value is one name, number or string."""

    def fill_part(part: str) -> str:
        def quote(value: str, found: re.Match[str]) -> str:
            if part[0] in "'\"":
                escaped = json.dumps(value, ensure_ascii=False)[1:-1]
                return escaped if part[0] == '"' else escaped.replace('\\"', '"').replace("'", "\\'")
            if not re.fullmatch(r"[\w-]+|-?\d+\.\d+", value):
                raise InputError(f"The value of {found[0]} is not one word. Put it in quotes: ['{found[0]}'].")
            return value

        return _substitute(part, variables, quote)

    filled = "".join(map(fill_part, _JSONPATH_PARTS.split(path)))
    compile_query(filled)
    return filled


def fill_sql(sql: str, variables: Variables) -> str:
    """One query in which each value is one string, number or name."""

    def fill_part(part: str) -> str:
        def quote(value: str, found: re.Match[str]) -> str:
            if part[0] in "'\"`":
                return value.replace(part[0], part[0] * 2)
            if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", value):
                return f"({value})" if value[0] == "-" else value
            if re.search(r"(?i)([=<>]|\b(like|glob|is|not|between)|\bin\s*\()$", part[: found.start()].rstrip()[-20:]):
                return "'" + value.replace("'", "''") + "'"
            if not re.fullmatch(r"\w+", value):
                raise InputError(f"The value of {found[0]} is not one word. Put it in quotes: '{found[0]}'.")
            return value

        return part if part.startswith(("--", "/*")) else _substitute(part, variables, quote)

    filled = "".join(map(fill_part, _SQL_PARTS.split(sql)))
    _check_sql(filled)
    return filled


def _check_sql(sql: str) -> None:
    import sqlite3

    if not re.match(r"(?i)\s*(select|with|values|pragma)\b", _SQL_PARTS.sub(" ", sql)):
        raise InputError("The query must be a SELECT: it runs read-only.")
    with closing(sqlite3.connect(":memory:")) as empty:
        # Some pragmas act as soon as they are parsed, even under EXPLAIN.
        empty.set_authorizer(lambda action, *_: sqlite3.SQLITE_IGNORE * (action == sqlite3.SQLITE_PRAGMA))
        try:
            empty.execute(f"EXPLAIN {sql}")
        except (sqlite3.Error, ValueError) as error:
            # Tables may not exist before the run, so only the grammar can be judged now.
            if re.search("syntax error|incomplete input|unrecognized token|one statement|null char", str(error)):
                raise InputError(f"Invalid SQL: {str(error).rstrip('.')}.") from None


# A field's annotation names its filler, for the loader to check it and for a step to fill it.
Text = Annotated[str, fill]
Texts = Annotated[tuple[str, ...], fill]
Name = Annotated[str, fill_name]
Names = Annotated[tuple[str, ...], fill_name]
Pattern = Annotated[str, fill_pattern]
Query = Annotated[str, fill_query]
Sql = Annotated[str, fill_sql]


@cache
def fillers(model: type[BaseModel]) -> dict[str, Filler | None]:
    """Each field of a model, with the filler of its text if it has one."""
    fields = model.model_fields.items()
    return {name: next((each for each in field.metadata if isfunction(each)), None) for name, field in fields}


def fill_all(value: Any, variables: Variables, filler: Filler | None) -> Any:
    """A copy of a model or of JSON with its text filled. What says that it `is_filled` is left as it is."""
    if isinstance(value, BaseModel) and not getattr(value, "is_filled", False):
        fields = fillers(type(value))
        update = {name: fill_all(getattr(value, name), variables, each) for name, each in fields.items()}
        return value.model_copy(update=update | ({"is_filled": True} if "is_filled" in fields else {}))
    if isinstance(value, tuple | list):
        return type(value)(fill_all(each, variables, filler) for each in value)
    if isinstance(value, dict) and filler:
        return {key: fill_all(each, variables, filler) for key, each in value.items()}
    return filler(value, variables) if filler and value and isinstance(value, str) else value
