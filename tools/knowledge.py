"""Searching the knowledge."""

from plangate.knowledge.session import knowledge_of, shown
from plangate.prompts import prompt, sections
from plangate.runtime.calls import ToolCall
from plangate.spec.tool import tool


@tool(effect="read")
async def search_knowledge(call: ToolCall, query: str) -> str:
    """Search the documents. Returns the best passages, each with its source."""
    knowledge = await knowledge_of(call.scope)
    passages = await knowledge.search(query) if knowledge else []
    return sections(*map(shown, passages)) or prompt("no_passages")
