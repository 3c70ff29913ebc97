"""The plan and the five sub-agent tools. `plan_gate` and `spawn` answer the first three, as those change the state."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import orjson
from langgraph.config import get_config
from pydantic import BaseModel, BeforeValidator, Field, model_validator

from plangate.children.nursery import LIVE
from plangate.children.recall import state_of, turn_messages
from plangate.children.reports import report
from plangate.prompts import prompt
from plangate.runtime.calls import ToolCall
from plangate.runtime.messages import ROLES, transcript
from plangate.runtime.pregel import namespace
from plangate.runtime.scope import Scope
from plangate.runtime.state import Child
from plangate.runtime.tool_call import page_size
from plangate.spec.errors import ToolError
from plangate.spec.team import GENERIC
from plangate.spec.tool import tool
from plangate.tools.functions import as_tool

PLAN, SPECIALIST, HELPER = "write_plan", "call_sub_agent", "call_generic_agent"
HANDOVERS = (SPECIALIST, HELPER)
Tier = Annotated[Literal[1, 2, 3], BeforeValidator(lambda tier: int(tier) if tier in ("1", "2", "3") else tier)]
Names = Annotated[list[str], BeforeValidator(lambda names: names or [])]


class Arguments(BaseModel, extra="forbid", coerce_numbers_to_str=True):
    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, given: Any) -> Any:
        return {name: each for name, each in given.items() if each is not None} if isinstance(given, dict) else given


class PlanStep(Arguments):
    """A missing text is blank, so that it is reported together with the plan's other problems."""

    id: str = ""
    specialist: str = ""
    task: str = ""
    check: str = ""
    depends_on: Names = []
    for_each: Names = []
    preferred_tier: Tier | None = None


class WritePlan(Arguments):
    steps: list[PlanStep]
    start: bool = False


class CallGeneric(Arguments):
    task_id: str
    instructions: str = Field(pattern=r"\S")
    preferred_tier: Tier


class CallSpecialist(CallGeneric):
    route_id: str
    message_sequence_restart: bool = False
    parameters: dict[str, Any] | None = None


def _schema(name: str, description: str, required: Mapping[str, Any], **optional: Any) -> dict[str, Any]:
    """Written out, because every request of an orchestrator pays for each word."""
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": _object(required, **optional)},
    }


def _object(required: Mapping[str, Any], **optional: Any) -> dict[str, Any]:
    return {"type": "object", "properties": {**required, **optional}, "required": list(required)}


TEXT, FLAG, TIER = {"type": "string"}, {"type": "boolean"}, {"type": "integer", "enum": [1, 2, 3]}
TEXTS = {"type": "array", "items": TEXT}
STEP = _object(
    dict.fromkeys(("id", "specialist", "task", "check"), TEXT), depends_on=TEXTS, for_each=TEXTS, preferred_tier=TIER
)
TASK = {"task_id": TEXT, "instructions": TEXT, "preferred_tier": TIER}


def offered(scope: Scope) -> list[dict[str, Any]]:
    """The schemas of those of the first three that this agent may call."""
    routes = [role for name, role in scope.delegates.items() if name != GENERIC]
    schemas = []
    if scope.delegates and not scope.depth:
        schemas.append(_schema(PLAN, prompt(PLAN), {"steps": {"type": "array", "items": STEP}, "start": FLAG}))
    if routes:
        scripts = {"parameters": {"type": "object"}} if any(role.parameters for role in routes) else {}
        arguments = {"route_id": TEXT, **TASK}
        schemas.append(_schema(SPECIALIST, prompt(SPECIALIST), arguments, message_sequence_restart=FLAG, **scripts))
    if GENERIC in scope.delegates:
        schemas.append(_schema(HELPER, prompt(HELPER), TASK))
    return schemas


def route_of(name: str, args: Mapping[str, Any]) -> str:
    return GENERIC if name == HELPER else str(args.get("route_id"))


def check_route(scope: Scope, route: str) -> None:
    if route not in scope.delegates:
        raise ToolError(prompt("unknown_specialist", route=route, known=", ".join(sorted(scope.delegates))))


def _child(scope: Scope, id: str) -> Child:
    ledger = scope.state["children"]
    if id not in ledger:
        known = ", ".join(f"{each['id']} ({each['task_id']})" for each in list(ledger.values())[-30:])
        raise ToolError(prompt("unknown_execution", id=id, known=known or "none"))
    return scope.nursery.children.get(id) or ledger[id]


@tool(effect="read")
async def query_sub_agent(call: ToolCall, execution_id: str) -> Any:
    """Get its status."""
    child = _child(call.scope, execution_id)
    advice = {"message": prompt("still_running")} if child["status"] in LIVE else {}
    return report(child, page_size(call.scope)) | advice


@tool(effect="read")  # it changes nothing outside the run, and may be repeated
async def stop_sub_agent(call: ToolCall, execution_id: str) -> Any:
    """Stop it."""
    child = _child(call.scope, execution_id)
    if child["status"] not in LIVE:
        raise ToolError(prompt("already_ended", id=execution_id, status=child["status"]))
    await call.scope.nursery.stop([execution_id], prompt("stopped"))
    return {"execution_id": execution_id, "status": "stopped"}


@tool(effect="read")
async def get_sub_agent_conversation(
    call: ToolCall, execution_id: str, from_last_x: int = 20, offset_last_x: int = 0
) -> Any:
    """Page through its messages from the end."""
    scope, child = call.scope, _child(call.scope, execution_id)
    state = await state_of(scope, child, namespace(get_config()), scope.nursery.scopes.get(execution_id))
    said = [(each.type, transcript(each)) for each in turn_messages(state)] or [("ai", child.get("result", ""))]
    room = page_size(scope)
    size = room // 4  # a long message is several entries, so that any page fits
    parts = [(ROLES[kind], text[at : at + size]) for kind, text in said for at in range(0, len(text), size)]
    entries: list[dict[str, Any]] = []
    end = max(len(parts) - max(offset_last_x, 0), 0)
    for index in reversed(range(max(end - from_last_x, 0), end)):
        entry = {"index": index, "role": parts[index][0], "content": parts[index][1]}
        if (room := room - len(orjson.dumps(entry).decode())) < 0 and entries:
            break
        entries.insert(0, entry)
    return {"status": child["status"], "total_entries": len(parts), "showing": len(entries), "conversation": entries}


WATCHING = {each.name: each for each in map(as_tool, (query_sub_agent, stop_sub_agent, get_sub_agent_conversation))}
