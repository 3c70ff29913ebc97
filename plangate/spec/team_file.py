"""Reads a team from YAML or JSON. Paths and imports start from the file's folder."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from plangate.spec.errors import InputError, did_you_mean
from plangate.spec.team import Agent, Team

MAX_BYTES = 1_000_000
PATHS = ("knowledge", "workspace", "skills", "mcp_servers")
IMPORTS = ("tools", "graph", "snapshotter", "validators", "reply")


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:  # YAML would keep the last one in silence
                raise yaml.MarkedYAMLError(problem=f"{key.value!r} is given twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def load_team(path: Path) -> Team:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"a team file holds at most {MAX_BYTES:,} bytes")
        text = path.read_text("utf-8-sig")
        # Tabs indent JSON but not YAML, and JSON has none inside its strings.
        fields = yaml.load(text.replace("\t", " ") if path.suffix.lower() == ".json" else text, _Loader)
        if not isinstance(fields, dict):
            raise InputError("expected a mapping with `orchestrator` and `specialists`")
        return Team.model_validate(_resolved(fields, path.absolute().parent, ""))
    except ValidationError as error:
        raise InputError("\n".join(f"{path}: {_explain(each)}" for each in error.errors())) from None
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: byte {error.start} is not UTF-8. Save the file as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path}: nested too deeply") from None
    except (OSError, yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}") from None


def _resolved(value: Any, folder: Path, place: str, key: str = "") -> Any:
    if isinstance(value, dict) and key in ("", "orchestrator", "specialists"):
        given = {str(name): each for name, each in value.items() if each is not None}
        return {name: _resolved(each, folder, f"{place}.{name}".lstrip("."), name) for name, each in given.items()}
    if isinstance(value, list) and not place.endswith("]"):
        return [_resolved(each, folder, f"{place}[{n}]", key) for n, each in enumerate(value) if each is not None]
    if isinstance(value, str) and key in PATHS:
        return folder / Path(value).expanduser()
    if isinstance(value, str) and key in IMPORTS:
        return _imported(value, folder, place)
    return value


def _imported(name: str, folder: Path, place: str) -> Any:
    sys.path.insert(0, str(folder))
    try:
        return pkgutil.resolve_name(name.replace(".py:", ":"))
    except Exception as error:
        raise InputError(f"{place}: can't import {name!r} ({error}). Write it as module:name.") from None
    finally:
        sys.path.remove(str(folder))


def _explain(error: Any) -> str:
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"]).lstrip(".")
    if error["type"] != "extra_forbidden":
        return f"{place}: {error['msg']}"
    fields = (Team if len(error["loc"]) == 1 else Agent).model_fields
    return f"{place}: unknown field.{did_you_mean(error['loc'][-1], fields)}"
