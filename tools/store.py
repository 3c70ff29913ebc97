"""Queries on a workflow's SQLite store."""

from pathlib import Path

from plangate.runtime.calls import ToolCall
from plangate.spec.tool import tool
from plangate.tools.files import workspace_of

DATABASE = Path("db/db.sqlite")


@tool(effect="read")
async def query_store(call: ToolCall, sql: str) -> str:
    """Run one read-only SQL statement on the workflow's SQLite database."""
    return await (await workspace_of(call)).query(DATABASE, sql)


async def update_store(call: ToolCall, sql: str) -> str:
    """Run one SQL statement that changes the workflow's SQLite database."""
    return await (await workspace_of(call)).query(DATABASE, sql, write=True)
