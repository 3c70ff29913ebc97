"""Files and commands, in the agent's workspace."""

from pydantic import NonNegativeInt, PositiveInt

from plangate.runtime.calls import ToolCall
from plangate.spec.errors import ToolError
from plangate.spec.tool import tool
from plangate.workspace import Workspace


async def workspace_of(call: ToolCall) -> Workspace:
    if (workspace := await call.scope.job.workspace(call.scope)) is None:
        raise ToolError("This request has no workspace. Go on without files.")
    return workspace


@tool(effect="read")
async def read_file(call: ToolCall, path: str, offset: NonNegativeInt = 0, limit: PositiveInt | None = None) -> str:
    """Read a text file: `limit` lines, after skipping `offset`."""
    return await (await workspace_of(call)).read_file(path, offset, limit)


async def write_file(call: ToolCall, path: str, content: str) -> str:
    """Create or replace a file."""
    return await (await workspace_of(call)).write_file(path, content)


async def edit_file(call: ToolCall, path: str, old: str, new: str) -> str:
    """Replace the one place in a file where `old` stands."""
    return await (await workspace_of(call)).edit_file(path, old, new)


@tool(effect="read")
async def list_files(call: ToolCall, path: str = ".") -> str:
    """List the files under a folder."""
    return await (await workspace_of(call)).list_files(path)


@tool(effect="read")
async def search_files(call: ToolCall, pattern: str, path: str = ".") -> str:
    """Find the lines that match a regular expression."""
    return await (await workspace_of(call)).search_files(pattern, path)


async def run_command(call: ToolCall, command: str) -> str:
    """Run a shell command in your folder."""
    return str(await (await workspace_of(call)).run(command, timeout=call.scope.settings.command_timeout))


FILES = (read_file, write_file, edit_file, list_files, search_files, run_command)
