"""A run as a few kinds of event, for apps. It ends with one `Answer` or one `Waiting`, or it raises."""

from collections.abc import AsyncGenerator, Generator, Iterable, Iterator, Mapping
from contextlib import aclosing, closing
from dataclasses import dataclass
from typing import Any, Literal

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.runnables import RunnableConfig
from pydantic import BaseModel, Field

from plangate.runtime.messages import mark_of
from plangate.spec.verdict import ValidationResult


class Progress(BaseModel, frozen=True):
    """`run_id` tells apart two agents of one name that work at once."""

    type: Literal["progress"] = "progress"
    kind: str
    agent: str
    run_id: str
    data: dict[str, Any]


class Token(BaseModel, frozen=True):
    """A piece of what an agent is writing. Nothing has checked it."""

    type: Literal["token"] = "token"
    agent: str
    run_id: str
    message_id: str
    text: str


class Discard(BaseModel, frozen=True):
    """The tokens of that message are void, and others will take their place."""

    type: Literal["discard"] = "discard"
    agent: str
    run_id: str
    message_id: str
    reason: Literal["retried", "rejected"]


class Approval(BaseModel, frozen=True):
    """A request to a person. It can be answered once the stream has ended."""

    type: Literal["approval"] = "approval"
    id: str
    agent: str
    request: Any


class Waiting(BaseModel, frozen=True):
    type: Literal["waiting"] = "waiting"
    approvals: list[Approval]


class Answer(BaseModel, frozen=True):
    type: Literal["answer"] = "answer"
    text: str
    status: Literal["completed", "unapproved", "failed"]
    validation: ValidationResult | None
    state: Any = Field(exclude=True, repr=False)  # it holds the drafts, so it stays out of the JSON


Event = Progress | Token | Discard | Approval | Waiting | Answer


def stream_events(graph: Any, input: Any, config: RunnableConfig | None = None, **options: Any) -> "Events":
    """Run a team, a workflow or a graph that holds one, with `for` or `async for`. `context=` goes to the graph."""
    modes = ["custom", "messages", "updates", "values"]
    form = {"stream_mode": modes, "subgraphs": True, "version": "v1"}
    return Events(graph, {"input": input, "config": config, **options, **form})


@dataclass(frozen=True)
class Events:
    graph: Any
    arguments: Mapping[str, Any]

    def __iter__(self) -> Generator[Event]:
        reader = _Reader()
        with closing(self.graph.stream(**self.arguments)) as stream:
            for part in stream:
                yield from reader.read(*part)
        yield reader.ending()

    async def __aiter__(self) -> AsyncGenerator[Event]:
        reader = _Reader()
        async with aclosing(self.graph.astream(**self.arguments)) as stream:
            async for part in stream:
                for event in reader.read(*part):
                    yield event
        yield reader.ending()


Place = tuple[str, ...]  # a checkpoint namespace
_ENVELOPE = ("type", "agent", "run_id")


class _Reader:
    def __init__(self) -> None:
        self.names: dict[str, str] = {}  # of children, by run id
        self.speakers: dict[Place, dict[str, Any]] = {}
        self.writing: dict[str, dict[str, Any]] = {}  # each run's unfinished message, if it has had tokens
        self.drafts: dict[str, list[dict[str, Any]]] = {}  # the messages of its latest reply
        self.cut: set[str] = set()  # the runs whose next message continues that reply
        self.announced: dict[str, Approval] = {}
        self.waiting: dict[str, Approval] | None = None
        self.state: Any = {}
        self.validation: ValidationResult | None = None
        self.step = ""

    def read(self, place: Place, mode: str, data: Any) -> Iterator[Event]:
        if mode == "messages":
            yield from self._message(place, *data)
        elif mode == "updates":
            yield from self._update(place, data)
        elif mode == "custom":
            yield from self._custom(data)
        elif not place:
            self.state = data

    def _message(self, place: Place, message: BaseMessage, about: Mapping[str, Any]) -> Iterator[Event]:
        run_id = about.get("plangate_run") or about.get("execution_id", "")
        agent = about.get("plangate_agent")
        # A specialist that is a graph of the user's own calls its models itself. So may a tool, which is no agent.
        if not agent and "ls_model_type" in about and about["langgraph_node"] != "tools":
            agent = self.names.get(run_id)
        if not (agent and isinstance(message, AIMessage)):
            return
        who = self.speakers[place] = {"agent": agent, "run_id": run_id}
        if (last := self.writing.get(run_id)) and last["message_id"] != message.id and "plangate_agent" in about:
            yield Discard(**self.writing.pop(run_id), reason="retried")
        if text := str(message.text):
            self.writing[run_id] = who | {"message_id": message.id}
            yield Token(**self.writing[run_id], text=text)

    def _update(self, place: Place, updates: Mapping[str, Any]) -> Iterator[Event]:
        if not place and "__interrupt__" in updates:
            self.waiting = self.waiting or {}
            for each in updates["__interrupt__"]:
                yield from self._ask(each.id, self.step, each.value)
                self.waiting[each.id] = self.announced[each.id]
        if "orchestrator" in updates and (who := self.speakers.pop(place, None)):
            yield from self._replied(who, (updates["orchestrator"] or {}).get("messages", ()))

    def _replied(self, who: dict[str, Any], messages: Iterable[Any]) -> Iterator[Event]:
        run_id, reply = who["run_id"], next((each for each in messages if isinstance(each, AIMessage)), None)
        written = [self.writing.pop(run_id)] if run_id in self.writing else []
        if reply is None:  # it was broken, and the model is asked again
            yield from (Discard(**each, reason="retried") for each in written)
            return
        self.drafts[run_id] = (self.drafts.get(run_id, []) if run_id in self.cut else []) + written
        (self.cut.add if mark_of(reply) == "cut" else self.cut.discard)(run_id)
        for call in reply.tool_calls:
            yield Progress(kind="tool", **who, data={"name": call["name"], "args": call["args"]})

    def _custom(self, written: Any) -> Iterator[Event]:
        if not (isinstance(written, dict) and all(isinstance(written.get(key), str) for key in _ENVELOPE)):
            yield Progress(kind="custom", agent="", run_id="", data={"value": written})
            return
        data = {key: value for key, value in written.items() if key != "draft"}
        kind, agent, run_id = data.pop("type"), data.pop("agent"), data.pop("run_id")
        if kind == "approval":
            yield from self._ask(data["id"], agent, data["value"])
            return
        yield Progress(kind=kind, agent=agent, run_id=run_id, data=data)
        if kind == "agent":
            self.names[data["execution_id"]] = data["route_id"]
        elif kind == "step_progress_updated" and run_id not in self.names:
            self.step = data["current_step_id"]
        elif kind == "verdict":
            self.validation = ValidationResult.model_validate(data)
            if not data["approved"] and data["validated"]:
                yield from (Discard(**each, reason="rejected") for each in self.drafts.pop(run_id, ()))

    def _ask(self, id: str, agent: str, request: Any) -> Iterator[Event]:
        if id not in self.announced:
            self.announced[id] = Approval(id=id, agent=agent, request=request)
            yield self.announced[id]

    def ending(self) -> Event:
        if self.waiting is not None:
            return Waiting(approvals=list(self.waiting.values()))
        state = dict(self.state)
        if "run_folder" in state:
            done = {id: each["result"] for id, each in state["steps"].items() if each["status"] == "completed"}
            text = done.get(self.step, next(reversed(done.values()), ""))
            return Answer(text=text, status="completed", validation=None, state=self.state)
        last = (state.get("messages") or [None])[-1]
        reply = last if isinstance(last, AIMessage) else AIMessage("")
        validation = state.get("validation", self.validation)  # a larger graph need not keep that key
        passed = mark_of(reply) is None and (validation is None or validation.approved)
        status: Any = "failed" if mark_of(reply) == "partial" else "completed" if passed else "unapproved"
        return Answer(text=str(reply.text), status=status, validation=validation, state=self.state)
