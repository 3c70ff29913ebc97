"""An MCP server for the tests. It adds its process id to the file `pids`, in the folder where it starts."""

import asyncio
import os
import sys
import time
from pathlib import Path

with Path("pids").open("a") as pids:
    print(os.getpid(), file=pids)

from mcp.server.fastmcp import Context, FastMCP, Image
from mcp.types import ToolAnnotations

server = FastMCP("test", host="127.0.0.1", port=int(sys.argv[2]) if sys.argv[2:] else 0, log_level="ERROR")
reads = server.tool(annotations=ToolAnnotations(readOnlyHint=True))


@reads
def echo(config: str) -> str:
    """Say it back."""
    return config


@reads
def environment(ctx: Context) -> str:
    request = ctx.request_context.request
    return str(dict(request.headers if request else os.environ))


@reads
def refuse() -> str:
    raise ValueError(f"bad token {os.environ.get('TOKEN')}")


@reads
def picture() -> Image:
    return Image(data=b"png", format="png")


@reads
def hang() -> str:
    Path("hanging").touch()
    time.sleep(600)


@server.tool()
async def write_and_die() -> str:
    with Path("writes").open("a") as writes:
        writes.write("x")
    await asyncio.sleep(0.2)  # so that an HTTP response has begun
    os._exit(1)


@server.tool(name="records.drop", annotations=ToolAnnotations(destructiveHint=True))
def drop(key: str) -> str:
    Path("dropped").write_text(key)
    return "dropped"


server.run(sys.argv[1] if sys.argv[1:] else "stdio")
