"""Agent teams on LangGraph that plan before they delegate and validate before they answer."""
