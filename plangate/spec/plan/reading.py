"""JSON files into models, noting each problem and going on, so that one load finds them all."""

import json
import math
import re
from collections import Counter
from difflib import get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ModelWrapValidatorHandler, PrivateAttr, ValidationError, model_validator
from pydantic_core import ErrorDetails

from plangate.spec.errors import did_you_mean
from plangate.spec.plan.problems import Place

MAX_BYTES = 5 * 2**20
MAX_DEPTH = 40
_WANTED = {
    "string_type": "text",
    "bool_type": "true or false",
    "int_type": "a whole number",
    "float_type": "a number",
    "list_type": "an array",
    "dict_type": "an object",
    "model_type": "an object",
}


class _Object(dict[str, Any]):
    """A JSON object that knows its place, and the model that was made of it."""

    at: Place
    model: Any = None

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        self.repeated = [key for key, n in Counter(key for key, _ in pairs).items() if n > 1 and key != "//"]


class Written(BaseModel):
    """An object as its author wrote it. A wrong field is reported and takes its default; null and "" mean absent."""

    model_config = ConfigDict(strict=True, defer_build=True)
    needs: ClassVar[tuple[str, ...]] = ()
    # Unknown fields that would change the meaning: a pattern for their names, and what to say.
    refused: ClassVar[dict[str, str]] = {}
    _raw: _Object = PrivateAttr()

    @property
    def at(self) -> Place:
        return self._raw.at

    @property
    def plain(self) -> Any:
        """The object as plain JSON, unknown fields included."""
        return json.loads(json.dumps(self._raw))

    def has(self, name: str) -> bool:
        """Whether the field was written, rightly or not."""
        return self._raw.get(name) not in (None, "", [], {})

    def need(self, *names: str) -> None:
        """Report unless one of these fields was written."""
        if not any(self.has(name) and not str(self._raw[name]).isspace() for name in names):
            (self.at / names[0]).report(f"{' or '.join(map(repr, names))} is required, and may not be empty.")

    def adopt(self, inner: Self) -> None:
        """Take from `inner` the fields that this object lacks."""
        for name in inner._raw.keys() & type(self).model_fields.keys():
            if inner.has(name) and not self.has(name):
                # Kept out of `model_fields_set`, so that their text is checked only where it was written.
                self._raw[name], vars(self)[name] = inner._raw[name], getattr(inner, name)

    @model_validator(mode="wrap")
    @classmethod
    def _go_on(cls, raw: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(raw, _Object):
            return handler(raw)
        if not isinstance(raw.model, cls):
            raw.model = cls._read(raw, handler)
        return raw.model

    @classmethod
    def _read(cls, raw: _Object, handler: ModelWrapValidatorHandler[Self]) -> Self:
        fields = cls.model_fields
        data = {}
        for key, value in raw.items():
            if key in fields and value is not None and (value != "" or fields[key].annotation is Any):
                data[key] = value
            elif key not in fields and value not in (None, "", [], {}, False):
                advice, near = _judge(cls, key[:100])
                # `description_hash` beside `description` is a field of its own.
                if advice and not (near in raw and key.startswith(f"{near}_")):
                    (raw.at / key).report(advice)
        try:
            model = handler(data)
        except ValidationError as failure:
            model = handler(_without(data, failure.errors(), raw.at))
        model._raw = raw
        for name in cls.needs:
            model.need(name)
        return model


def _without(data: dict[str, Any], errors: list[ErrorDetails], at: Place) -> dict[str, Any]:
    """Report the errors and drop what they are about: one element where that is enough, or else the field."""
    bad: dict[Any, set[Any]] = {}
    for error in errors:
        field, *inner = error["loc"]
        (at / field / inner[0] if inner else at / field).report(_worded(error, at.file == "mcp.json"))
        bad.setdefault(field, set()).update(inner[:1])
    for field, elements in bad.items():
        value = data.pop(field)
        if elements and isinstance(value, list):
            data[field] = [each for index, each in enumerate(value) if index not in elements]
    return data


def _worded(error: ErrorDetails, is_secret: bool) -> str:
    given = json.dumps(error["input"], ensure_ascii=False)
    given = given if len(given) < 60 else f"{given[:60]}…"
    if error["type"] == "literal_error":
        expected = error["ctx"]["expected"]
        return f"Must be {expected}, not {given}.{did_you_mean(given.strip(chr(34)), expected.split(chr(39))[1::2])}"
    wanted = _WANTED.get(error["type"]) or error["msg"].removeprefix("Input should be ").removeprefix("Value error, ")
    return f"Must be {wanted}." if is_secret else f"Must be {wanted}, not {given}."


@lru_cache(maxsize=4096)
def _judge(model: type[Written], key: str) -> tuple[str, str]:
    """What to say of an unknown field, if anything, and the field that it is near to."""
    plain = re.sub(r"(?<=[a-z])(?=[A-Z])|[ -]", "_", key.strip()).lower()
    if plain.startswith(("_", "$", "x_", "//")) or plain.endswith(("_reason", "_note", "_notes", "_comment")):
        return "", ""
    near = next(iter(get_close_matches(plain, model.model_fields, n=1, cutoff=0.8)), "")
    near = near or next((name for name in model.model_fields if sorted(name) == sorted(plain)), "")
    advice = next((advice for names, advice in model.refused.items() if re.fullmatch(names, plain)), "")
    advice = advice or (near and f"Did you mean {near!r}? If it is a note, start its name with '_'.")
    return advice and f"The field {key!r} would be ignored. {advice}", near


W = TypeVar("W", bound=Written)


def read(model: type[W], path: Path, at: Place, bare_list: str = "") -> W | None:
    """The file as a model, or None once it has been reported as unreadable. An array stands for `bare_list`."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_BYTES:
            at.report(f"Must be a file of at most {MAX_BYTES >> 20} MiB.")
            return None
        document = json.loads(path.read_text("utf-8-sig"), object_pairs_hook=_Object)
        _locate(document, at, 0)
    except json.JSONDecodeError as error:
        advice = "JSON has no comments, code fences or trailing commas." if error.doc.strip() else "The file is empty."
        at.report(f"Not valid JSON at line {error.lineno}, column {error.colno}: {error.msg}. {advice}")
    except UnicodeError:
        at.report("Not valid UTF-8 text. Save it as UTF-8.")
    except RecursionError:
        at.report(f"Nested too deep: the limit is {MAX_DEPTH} levels of JSON.")
    except (OSError, ValueError) as error:
        at.report(f"Can't be read: {error}")
    else:
        if bare_list and isinstance(document, list):
            document = _Object([(bare_list, document)])
            document.at = at
        if isinstance(document, _Object):
            return model.model_validate(document)
        at.report("Must hold a JSON object.")
    return None


def _locate(value: Any, at: Place, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, _Object):
        value.at = at
        for name in value.repeated:
            (at / name).report(f"Duplicate key {name!r}: only one of its values could count.")
    for key, each in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        if isinstance(each, dict | list):
            _locate(each, at / key, depth + 1)
        elif isinstance(each, float) and not math.isfinite(each):
            (at / key).report("Must be a finite number.")
        f"{key}{each if isinstance(each, str) else ''}".encode()  # raises on half a surrogate pair
