"""Tools from MCP servers. A server runs from an agent's first need of it to the end of the run."""

import asyncio
import logging
import os
import re
import signal
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import IO, Any, TypeVar

import anyio
import orjson
from langchain_mcp_adapters.sessions import create_session
from langchain_mcp_adapters.tools import load_mcp_tools
from mcp import ClientSession, McpError, StdioServerParameters, stdio_client

from plangate.prompts import prompt
from plangate.runtime.calls import ToolCall
from plangate.runtime.role import Tool
from plangate.runtime.scope import Scope, Session, short_id
from plangate.spec.errors import InputError, PlangateError, ToolError, did_you_mean
from plangate.spec.servers import Server
from plangate.spec.tool import Effect
from plangate.tools.functions import as_text, traced

T = TypeVar("T")
START_SECONDS = 60
PING_SECONDS = 2
CANCEL_SECONDS = 0.5
TELL_ID = 'printf "%20s" $$ >&2; exec "$@"'  # the SDK keeps the process to itself, and leaves its children running
GONE = ("Connection closed", "Session terminated")

logging.getLogger("mcp").addHandler(logging.NullHandler())  # or it prints tracebacks of what we report


class Lost(PlangateError):
    """The server has ended, hangs, or can't be reached."""


class Link:
    """One process or HTTP session. A task of its own holds it, since anyio's scopes must end where they began."""

    def __init__(self, server: Server, log: IO[Any]) -> None:
        self.server, self.log = server, log
        self.session: asyncio.Future[ClientSession] = asyncio.Future()
        self.greeted = self.killed = False
        self.holder = asyncio.create_task(self._hold())

    async def _hold(self) -> None:
        async with self._connect() as session:
            self.session.set_result(session)
            while True:
                await asyncio.sleep(PING_SECONDS)
                try:
                    if self.greeted and self.server.url:  # the SDK waits for ever on a response that broke off
                        await session.send_ping()
                except McpError as error:
                    if str(error) in GONE:
                        return

    async def greet(self, session: ClientSession) -> list[Any]:
        offers, self.greeted = (await session.initialize()).capabilities, True
        return await load_mcp_tools(session) if offers.tools else []

    @asynccontextmanager
    async def _connect(self) -> AsyncIterator[ClientSession]:
        server = self.server
        if server.url:
            is_sse = server.type == "sse" or (not server.type and server.url.endswith("/sse"))
            options: Any = {"url": server.url, "headers": server.headers, "sse_read_timeout": None}
            async with create_session(options | {"transport": "sse" if is_sse else "http"}) as session:
                yield session
            return
        # The adapter would pass the server's stderr, with any secret in it, on to ours.
        given = server.model_dump(include={"command", "args", "env", "cwd"})
        if os.name == "posix":
            given |= {"command": "/bin/sh", "args": ["-c", TELL_ID, "sh", server.command, *server.args]}
        process = StdioServerParameters(**given, encoding_error_handler="replace")
        async with stdio_client(process, self.log) as streams, ClientSession(*streams) as session:  # type: ignore[arg-type]
            yield session

    async def ask(self, request: Callable[[ClientSession], Awaitable[T]], seconds: float) -> T:
        async def work() -> T:
            return await request(await asyncio.shield(self.session))

        task, cause = asyncio.create_task(work()), "the connection closed"
        try:
            await asyncio.wait([task, self.holder], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                return task.result()
            cause = cause if self.holder.done() else f"no answer in {seconds:g} seconds"
        except McpError as error:
            if str(error) not in GONE:
                raise
        except (anyio.ClosedResourceError, anyio.BrokenResourceError):
            pass
        finally:
            task.cancel()
        raise Lost(await self.close() or cause)

    async def close(self) -> str:
        """End it, and say what had gone wrong with the connection, if anything."""
        if not self.holder.cancelling():  # a second cancellation would cut short the ending of its process
            self.holder.cancel()
        hurried = (task := asyncio.current_task()) and task.cancelling()
        await asyncio.wait([self.holder], timeout=CANCEL_SECONDS if hurried else None)
        if os.name == "posix" and not self.killed:
            self.killed = True
            with suppress(ValueError, OSError):
                os.killpg(int(os.pread(self.log.fileno(), 20, 0)), signal.SIGKILL)
        await asyncio.wait([self.holder])
        error = None if self.holder.cancelled() else self.holder.exception()
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return str(error or "").partition("\n")[0]


class Client:
    """A server for the length of a run. A call that finds it lost fails, and the next one starts it again."""

    def __init__(self, session: Session, name: str, server: Server, secrets: Mapping[str, str]) -> None:
        self.session, self.name, self.server, self.secrets = session, name, server, secrets
        self.seconds = server.timeout or session.build.settings.command_timeout
        self.lost = 0

    def redact(self, text: str) -> str:
        for secret, shown in self.secrets.items():
            text = text.replace(secret, shown).replace(orjson.dumps(secret).decode()[1:-1], shown)
        return text

    async def started(self) -> tuple[Link, list[Any]]:
        return await self.session.once((self, self.lost), self._start)

    async def _start(self) -> tuple[Link, list[Any]]:
        log = await self.session.exits.enter_async_context(anyio.TemporaryFile("a+b"))
        link = Link(self.server, log.wrapped)
        self.session.exits.push_async_callback(link.close)
        try:
            return link, await link.ask(link.greet, self.server.timeout or START_SECONDS)
        except Exception as error:
            await link.close()
            await log.seek(max(await log.seek(0, 2) - 100_000, 20 if os.name == "posix" else 0))
            said = self.redact((await log.read()).decode(errors="replace")).strip()[-1000:]
            cause = self.redact(str(error)) + (f". It wrote:\n{said}" if said else "")
        raise PlangateError(f"The MCP server {self.name!r} did not start: {cause}")

    async def call(self, name: str, call: ToolCall) -> str:
        lost, (link, _) = self.lost, await self.started()
        try:
            result = await link.ask(lambda session: session.call_tool(name, call.args), self.seconds)
        except Lost as error:
            self.lost = max(self.lost, lost + 1)
            then = prompt("call_again" if call.effect == "read" else "unknown_outcome")
            raise ToolError(prompt("server_lost", name=self.name, cause=self.redact(str(error)), then=then)) from None
        except Exception as error:
            raise ToolError(prompt("tool_raised", error=self.redact(str(error)))) from None
        text = self.redact("\n".join(map(_text, result.content)) or as_text(result.structuredContent))
        if result.isError:
            raise ToolError(text)
        return text


def _text(block: Any) -> str:
    part = getattr(block, "resource", block)
    return part.text if hasattr(part, "text") else f"[{block.type}: {getattr(part, 'uri', 'not shown')}]"


async def server_tools(
    servers: Mapping[str, tuple[Server, Mapping[str, str]]],
    wanted: Collection[str],
    taken: Collection[str],
    scope: Scope,
) -> dict[str, Tool]:
    """`wanted` holds `server:tool` or `server:*`. A tool whose name is not its alone gets its server's in front."""

    async def listed(name: str) -> list[tuple[Client, Any]]:
        async def new() -> Client:
            return Client(scope.session, name, *servers[name])

        client = await scope.session.once(("mcp", name), new)
        tools = {each.name: each for each in (await client.started())[1]}
        names = {each.partition(":")[2] for each in wanted if each.startswith(f"{name}:")}
        for missing in sorted(names - {"*", *tools}):
            raise InputError(f"The MCP server {name!r} has no tool {missing!r}.{did_you_mean(missing, tools)}")
        return [(client, tools[each]) for each in sorted(tools) if names & {"*", each}]

    found = [pair for pairs in await asyncio.gather(*map(listed, sorted(servers))) for pair in pairs]
    uses, tools = Counter([*taken, *(each.name for _, each in found)]), dict[str, Tool]()
    for client, each in found:
        name = re.sub(r"[^A-Za-z0-9_-]", "_", each.name if uses[each.name] == 1 else f"{client.name}_{each.name}")
        if len(name) > 64 or (name != each.name and (name in uses or name in tools)):
            name = f"{name[:55]}_{short_id(f'{client.name}:{each.name}', 8)}"
        tools[name] = _tool(client, each, name)
    return tools


def _tool(client: Client, listed: Any, name: str) -> Tool:
    hints, parameters = listed.metadata or {}, {"type": "object", "properties": {}} | listed.args_schema
    effect: Effect = "read" if hints.get("readOnlyHint") else "destructive" if hints.get("destructiveHint") else "write"
    about = orjson.loads(client.redact(as_text({"description": listed.description, "parameters": parameters})))

    def check(args: Mapping[str, Any]) -> None:
        if missing := [each for each in parameters.get("required") or () if each not in args]:
            raise ToolError(prompt("bad_arguments", problems=f"{', '.join(missing)}: missing"))

    schema = {"type": "function", "function": {"name": name, **about}}
    return Tool(name, schema, effect, partial(traced, partial(client.call, listed.name)), check)
