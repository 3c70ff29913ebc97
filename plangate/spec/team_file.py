"""Reads a team from YAML or JSON. Paths and imports start from the file's folder."""

import importlib
import os
import pkgutil
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from plangate.spec.errors import InputError
from plangate.spec.files import errors_in, read_data
from plangate.spec.servers import load_servers
from plangate.spec.team import Agent, Team

PATHS = ("knowledge", "workspace", "skills", "mcp_servers")
IMPORTS = ("tools", "graph", "snapshotter", "validators", "reply")


def load_team(path: Path, **overrides: Any) -> Team:
    folder = path.absolute().parent
    with errors_in(path, Team, Agent):
        if not isinstance(fields := read_data(path), dict):
            raise InputError("expected a mapping with `orchestrator` and `specialists`")
        team = Team.model_validate(_resolved(fields | overrides, folder, ""))
        if isinstance(team.mcp_servers, dict):
            team.mcp_servers = load_servers(team.mcp_servers, folder)
    if problems := [f"{path}: {each}" for each in team.problems()]:
        raise InputError("\n".join(problems))
    return team


def _resolved(value: Any, folder: Path, place: str, key: str = "") -> Any:
    if isinstance(value, dict) and key in ("", "orchestrator", "specialists"):
        given = {str(name): each for name, each in value.items() if each not in (None, "")}
        return {name: _resolved(each, folder, f"{place}.{name}".lstrip("."), name) for name, each in given.items()}
    if isinstance(value, list) and not place.endswith("]"):
        return [_resolved(each, folder, f"{place}[{n}]", key) for n, each in enumerate(value) if each is not None]
    if isinstance(value, str) and key in PATHS:
        path = folder / os.path.expanduser(value.replace("\\", "/"))  # noqa: PTH111 (Path's raises on an unknown user)
        if key != "workspace" and not path.exists():
            raise InputError(f"{place}: {path} does not exist")
        return path
    if isinstance(value, str) and key in IMPORTS:
        return _imported(value.replace(".py:", ":"), folder, place)
    return value


def _imported(name: str, folder: Path, place: str) -> Any:
    importlib.invalidate_caches()
    top, prefix = name.partition(":")[0].partition(".")[0], ""
    local = PathFinder.find_spec(top, [str(folder)])
    if local and local.origin and top in sys.modules and getattr(sys.modules[top], "__file__", None) != local.origin:
        # Another module has this name, as when two teams each have a tools.py.
        package = f"plangate_team_{abs(hash(folder))}"
        sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(folder)]
        prefix = f"{package}."
    sys.path.insert(0, str(folder))
    try:
        return pkgutil.resolve_name(prefix + name)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".replace(prefix, "")
        raise InputError(f"{place}: can't import {name!r} ({cause}). The form is module:name.") from None
    finally:
        sys.path.remove(str(folder))
