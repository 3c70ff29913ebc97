"""MCP servers, in the `mcpServers` JSON that other clients read too."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, TypeAdapter, model_validator

from plangate.spec.errors import InputError, did_you_mean
from plangate.spec.files import errors_in, read_data
from plangate.spec.settings import environment

VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
SECRET_NAME = re.compile("key|token|secret|passw|auth", re.IGNORECASE)
SHORTEST_SECRET = 6  # hiding a value such as "true" would garble results


class Server(BaseModel, coerce_numbers_to_str=True):
    """Fields of other clients are ignored."""

    command: str = ""
    args: list[str] = Field(default=[], repr=False)
    env: dict[str, str] = Field(default={}, repr=False)
    cwd: str = "."
    url: str = Field(default="", repr=False)
    headers: dict[str, str] = Field(default={}, repr=False)
    type: Literal["stdio", "http", "streamable-http", "streamable_http", "streamableHttp", "sse"] | None = Field(
        default=None, validation_alias=AliasChoices("type", "transport")
    )
    timeout: PositiveFloat | None = None
    disabled: bool = False

    @model_validator(mode="before")
    @classmethod
    def _has_no_slips(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name in given.keys() - cls.model_fields.keys():
            if {name.strip().lower(), f"{name}s", name[:-1]} & cls.model_fields.keys():
                raise ValueError(f"unknown field {name!r}.{did_you_mean(name, cls.model_fields)}")
        return {name: value for name, value in given.items() if value is not None}

    @model_validator(mode="after")
    def _has_one_address(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give either `command` or `url`")
        return self

    def expanded(self, name: str) -> tuple["Server", dict[str, str]]:
        """With each ${VARIABLE} filled in, and its secrets, each with what to show in its place."""
        known, secrets = environment(), {}

        def fill(text: str, secret: bool = True) -> str:
            def value(match: re.Match[str]) -> str:
                found = known.get(match[1], "")
                if not found and match[2] is None:
                    raise InputError(f"The MCP server {name!r} needs {match[1]}. Set it in the environment or .env.")
                if secret or SECRET_NAME.search(match[1]):
                    secrets[found] = f"${{{match[1]}}}"
                return found or match[2]

            return VARIABLE.sub(value, text)

        for key, text in (self.env | self.headers).items():
            if SECRET_NAME.search(key) and not VARIABLE.search(text):
                secrets[text.removeprefix("Bearer ")] = f"[{key}]"
        filled: dict[str, Any] = {"url": fill(self.url), "args": [fill(each, False) for each in self.args]}
        filled |= {"command": fill(self.command, False), "cwd": fill(self.cwd, False)}
        filled |= {part: {key: fill(text) for key, text in getattr(self, part).items()} for part in ("env", "headers")}
        for key, text in filled["headers"].items():
            if not re.fullmatch("([!-~]+( +[!-~]+)*)?", text):
                raise InputError(f"The MCP server {name!r}: the header {key} holds a character that can't be sent.")
        longest_first = sorted(secrets, key=len, reverse=True)
        return self.model_copy(update=filled), {s: secrets[s] for s in longest_first if len(s) >= SHORTEST_SECRET}


def load_servers(
    given: Mapping[str, Any] | Path | None, folder: Path = Path(), source: str = "mcp_servers"
) -> dict[str, Server]:
    """A server starts in the folder of the file that names it."""
    with errors_in(given if isinstance(given, Path) else source):
        if isinstance(given, Path):
            given, folder = read_data(given), given.parent
        listed = given.get("mcpServers", given.get("servers", given)) if isinstance(given, Mapping) else given
        servers = TypeAdapter(dict[str, Server]).validate_python(listed or {})
    return {
        name: each if each.cwd.startswith("$") else each.model_copy(update={"cwd": str(folder.absolute() / each.cwd)})
        for name, each in servers.items()
    }
