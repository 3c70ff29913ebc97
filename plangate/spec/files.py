"""Reads the YAML and JSON that people write. Every error names its file and place."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import BaseModel, ValidationError

from plangate.spec.errors import InputError, did_you_mean

MAX_BYTES = 1_000_000


class _Loader(yaml.SafeLoader):
    # `no`, `1.10` and `010` stay as they were typed, until a field asks for a number or a boolean.
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [each for each in resolvers if each[0].endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key for key, _ in node.value if isinstance(key, yaml.ScalarNode)]
        _distinct([(key.value, key) for key in keys])
        return super().construct_mapping(node, deep)


def _distinct(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:  # both formats would keep the last one in silence
            line = f"line {value.start_mark.line + 1}: " if isinstance(value, yaml.Node) else ""
            raise InputError(f"{line}{key!r} is given twice")
        found[key] = value
    return found


def read_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"the file may hold at most {MAX_BYTES:,} bytes")
    return path.read_text("utf-8-sig")


def parse_yaml(text: str) -> Any:
    return yaml.load(text, _Loader)


def read_data(path: Path) -> Any:
    text = read_text(path)
    return json.loads(text, object_pairs_hook=_distinct) if path.suffix.lower() == ".json" else parse_yaml(text)


@contextmanager
def errors_in(source: object, *models: type[BaseModel]) -> Iterator[None]:
    """Turn whatever reading `source` raises into an InputError. The models' fields are suggested for unknown ones."""
    try:
        yield
    except ValidationError as error:
        fields = [name for model in models for name in model.model_fields]
        raise InputError("\n".join(f"{source}: {_explain(each, fields)}" for each in error.errors()[:20])) from None
    except UnicodeDecodeError as error:
        raise InputError(f"{source}: byte {error.start} is not UTF-8. Save the file as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{source}: nested too deeply") from None
    except yaml.MarkedYAMLError as error:  # its own text quotes the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        hint = "Indent with spaces, and put quotes around text that holds ': ' or begins with a sign."
        raise InputError(f"{source}: line {line}: {error.problem}. {hint}") from None
    except (OSError, yaml.YAMLError, ValueError) as error:
        raise InputError(f"{source}: {getattr(error, 'strerror', error)}") from None


def _explain(error: Any, fields: list[str]) -> str:
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).lstrip(".")
    if error["type"] != "extra_forbidden":
        return f"{place}: {error['msg'].removeprefix('Value error, ')}".removeprefix(": ")
    name = error["loc"][-1]
    return f"{place}: " + (
        "belongs at another level." if name in fields else f"unknown field.{did_you_mean(name, fields)}"
    )
