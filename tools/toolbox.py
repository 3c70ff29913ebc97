"""Puts an agent's tools together."""

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from plangate.prompts import sections
from plangate.runtime.role import Role, Tool
from plangate.runtime.scope import Scope
from plangate.spec.errors import InputError, did_you_mean
from plangate.spec.servers import Server
from plangate.spec.skills import load_skills
from plangate.tools import delegation, skills
from plangate.tools.functions import as_tool
from plangate.tools.results import read_result

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
RESERVED = {delegation.PLAN, *delegation.HANDOVERS, *delegation.WATCHING, "read_result", "submit_verdict"}
built_in = cache(as_tool)


def toolbox(place: str, own: Iterable[Any], given: Iterable[Any], made: dict[int, Tool]) -> dict[str, Tool]:
    """An agent's own tools and the built-in ones that it is given. `made` saves converting a shared tool again."""
    tools = {each.name: each for each in map(built_in, given)}
    for index, target in enumerate(own):
        try:
            tool = made[id(target)] = made.get(id(target)) or as_tool(target)
        except Exception as error:
            raise InputError(f"{place}: tools[{index}] is no usable function or LangChain tool: {error}") from error
        if not NAME.fullmatch(tool.name):
            raise InputError(f"{place}: tools[{index}] is named {tool.name!r}. Use up to 64 letters, digits, _ or -.")
        if tool.name in tools or tool.name in RESERVED:
            raise InputError(f"{place}: tools[{index}] is a duplicate: two tools are named {tool.name!r}. Rename one.")
        tools[tool.name] = tool
    return tools


def add_skills(role: Role, place: str, folders: Iterable[Path]) -> None:
    if found := load_skills(place, folders):
        if "read_skill" in role.tools:
            raise InputError(f"{place}: an agent with skills has a tool named 'read_skill' already. Rename yours.")
        role.system = sections(role.system, skills.catalog(found))
        role.tools = {**role.tools, "read_skill": skills.reader(found)}


def add_servers(role: Role, place: str, wanted: Sequence[str], servers: Mapping[str, Server]) -> None:
    """Each of `wanted` is `server`, `server:*` or `server:tool`."""
    chosen = {}
    for name in dict.fromkeys(each.partition(":")[0] for each in wanted):
        if name not in servers:
            known = f" The servers are: {', '.join(sorted(servers)) or 'none'}."
            raise InputError(f"{place}: unknown MCP server {name!r}.{did_you_mean(name, servers) or known}")
        if not servers[name].disabled:
            chosen[name] = servers[name].expanded(name)
    if not chosen:
        return
    try:
        from plangate.tools.mcp import server_tools
    except ImportError as error:
        raise InputError(f"{place}: MCP servers need the extra: pip install 'plangate[mcp]' ({error}).") from None
    wanted = [each if ":" in each else f"{each}:*" for each in wanted]
    role.more_tools = partial(server_tools, chosen, wanted, {*role.tools, *RESERVED})


async def equip(scope: Scope) -> None:
    """Settle what this execution may call, and what its model is shown."""
    role = scope.role
    tools = {**(await role.more_tools(scope) if role.more_tools else {}), **role.tools}
    if tools:
        tools["read_result"] = built_in(read_result)
    scope.tools = tools | (delegation.WATCHING if scope.delegates else {})
    schemas = [*(each.schema for each in scope.tools.values()), *delegation.offered(scope)]
    scope.offered = sorted(schemas, key=lambda schema: schema["function"]["name"])
