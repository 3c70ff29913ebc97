"""A help desk that serves many customers from one graph. docs/apps.md shows how to run and call it."""

import json
import logging
import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from fastapi import Depends, FastAPI, HTTPException
from fastapi import Path as InPath
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command
from pydantic import BaseModel, Field
from sse_starlette import EventSourceResponse

from plangate import Agent, BusyError, InputError, Team, ToolCall, build_graph, stream_events, tool

CUSTOMERS: dict[str, str] = json.loads(os.environ["SERVICE_TOKENS"])  # token: customer. Put your own login here.
# A failed check's feedback, like most errors, can name hosts and folders. The operator finds both in the record.
PRIVATE = {"validation": {"feedback"}, "data": {"feedback"}}


@dataclass
class Customer:
    name: str

    @property
    def folder(self) -> Path:
        return Path("customers", self.name)


@tool(effect="destructive")
def cancel_order(call: ToolCall, order: str) -> str:
    """Cancel one of the customer's orders."""
    with (call.context.folder / "cancelled.txt").open("a", encoding="utf-8") as file:
        print(json.dumps(order), file=file)
    return f"Cancelled {order}."


team = Team(
    orchestrator=Agent(name="desk", instructions="Help the customer, from their documents.", delegates=["orders"]),
    specialists=[Agent(name="orders", description="Cancels orders.", tools=[cancel_order])],
    knowledge=lambda customer: customer.folder / "docs",
)


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    for name in CUSTOMERS.values():
        (Customer(name).folder / "docs").mkdir(parents=True, exist_ok=True)
    async with AsyncSqliteSaver.from_conn_string("customers/threads.sqlite") as saver:
        app.state.graph = build_graph(team, checkpointer=saver, context_schema=Customer)
        yield


app = FastAPI(lifespan=lifespan)


@dataclass
class Conversation:
    customer: Customer
    config: Any


def conversation(
    thread: Annotated[str, InPath(pattern=r"^[A-Za-z0-9_-]{1,64}$")],
    login: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())],
) -> Conversation:
    if (name := CUSTOMERS.get(login.credentials)) is None:
        raise HTTPException(401, "Unknown token.")
    # Whoever names a thread can read it, so the customer's name is part of its id.
    return Conversation(Customer(name), {"configurable": {"thread_id": f"{name}/{thread}"}})


Thread = Annotated[Conversation, Depends(conversation)]


class Message(BaseModel, extra="forbid"):
    text: str = Field(max_length=100_000)
    page: str | None = Field(default=None, max_length=2000)


class Decision(BaseModel, extra="forbid"):
    approve: bool
    message: str = Field(default="", max_length=2000)


@app.post("/threads/{thread}/messages")
async def send(message: Message, thread: Thread) -> EventSourceResponse:
    return await run({"messages": [("user", message.text)], "page": message.page}, thread)


@app.post("/threads/{thread}/approvals/{id}")
async def decide(id: Annotated[str, InPath(pattern="^[0-9a-f]{32}$")], decision: Decision, thread: Thread) -> Any:
    answer = {"type": "approve"} if decision.approve else {"type": "reject", "message": decision.message}
    return await run(Command(resume={id: {"decisions": [answer]}}), thread)


@app.post("/threads/{thread}/resume")
async def resume(thread: Thread) -> EventSourceResponse:
    """Go on after a lost connection or a restart."""
    if not (await app.state.graph.aget_state(thread.config)).values:
        raise HTTPException(404, "No such thread.")
    return await run(None, thread)


async def run(input: Any, thread: Conversation) -> EventSourceResponse:
    events = aiter(stream_events(app.state.graph, input, thread.config, context=thread.customer))

    async def lines() -> AsyncIterator[dict[str, str]]:
        async with aclosing(events):
            try:
                async for event in events:
                    yield {"event": event.type, "data": event.model_dump_json(exclude=PRIVATE)}
            except Exception as error:
                logging.getLogger(__name__).exception("A run failed.")
                said = str(error) if isinstance(error, InputError | BusyError) else "The run failed. Try to resume it."
                yield {"event": "error", "data": json.dumps({"type": "error", "message": said})}

    return EventSourceResponse(lines())
