"""Reading on in a tool result that was too long to show at once."""

from pydantic import NonNegativeInt

from plangate.prompts import prompt
from plangate.runtime.calls import ToolCall
from plangate.runtime.messages import whole_text
from plangate.runtime.tool_call import page
from plangate.spec.errors import ToolError
from plangate.spec.tool import tool


@tool(effect="read")
async def read_result(call: ToolCall, call_id: str, offset: NonNegativeInt) -> str:
    """Read on in a cut result."""
    for message in reversed(call.scope.state["messages"]):
        if getattr(message, "tool_call_id", None) == call_id:
            return page(call.scope, whole_text(message), call_id, offset)
    raise ToolError(prompt("unknown_result", id=call_id))
