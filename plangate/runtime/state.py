"""What a checkpoint holds of one agent. Apart from messages it is plain data, so any checkpointer can store it."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from langchain_core.messages import AnyMessage
from langgraph.channels import DeltaChannel, LastValue
from pydantic import BaseModel
from typing_extensions import TypedDict

from plangate.runtime.pregel import append_messages
from plangate.spec.errors import StorageError
from plangate.spec.verdict import ValidationResult

FORMAT = 1
ORIGIN = {"format": {"version": FORMAT}}
# A snapshot repeats the whole history, so they are as rare as LangGraph allows.
SNAPSHOT_EVERY = 5000

Update = dict[str, Any]
Usage = dict[str, int]
Status = Literal["queued", "running", "waiting", "completed", "failed", "stopped", "skipped"]
NO_USAGE: Usage = dict.fromkeys(
    ("input_tokens", "cached_tokens", "output_tokens", "total_tokens", "model_calls", "unreported_calls"), 0
)


class Step(TypedDict):
    """One step of an orchestrator's plan."""

    id: str
    specialist: str
    task: str
    check: str
    depends_on: list[str]
    for_each: list[str]
    preferred_tier: int | None


class Child(TypedDict, total=False):
    """One execution in its parent's ledger."""

    id: str
    number: int  # its place in the ledger
    turn: str
    route: str
    task_id: str
    instructions: str
    tier: int | None
    step: str
    item: str
    check: str
    planned: str  # the step's task, as the plan had it then
    parameters: dict[str, Any]
    after: list[str]
    conversation: str  # for a route that goes on where it left off: the execution that began it
    status: Status
    result: str
    error: str
    usage: Usage
    started: float
    ended: float


class Turn(TypedDict, total=False):
    """Where the loop stands. The edges read nothing but this and the messages."""

    id: str
    start: int  # index of the turn's first message
    started: float
    specialist: bool  # it hands work over without a plan
    # The rest starts afresh with each item.
    open: list[str]  # children that the model has not yet had a batch for
    run: list[str]  # steps of the plan that `spawn` is to start
    wait: bool  # they are to be joined before the next model call
    error: str  # why the turn failed
    cursor: list[int]
    previous: list[int] | None
    item_start: int
    ask: bool  # the item needs the model
    checked: bool  # the item needs the validator
    last: bool  # no item follows
    calls: int
    tokens: int
    rounds: int
    repairs: int
    stumbles: int


def merge(ledger: Mapping[str, Any], writes: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Each write adds fields to entries."""
    merged = dict(ledger)
    for write in writes:
        for key, fields in write.items():
            merged[key] = merged.get(key, {}) | fields
    return merged


def add_usage(*parts: Usage | None) -> Usage:
    return {key: sum(part[key] for part in parts if part) for key in NO_USAGE}


class Modelled(LastValue[Any]):
    """Holds plain data and hands out a pydantic model: LangGraph is phasing out custom types in checkpoints."""

    __slots__ = ()

    def update(self, values: Sequence[Any]) -> bool:
        return super().update([plain(each) for each in values])

    def get(self) -> Any:
        value = super().get()
        return None if value is None else self.typ.model_validate(value, strict=False)


def plain(value: Any) -> Any:
    return value.model_dump(mode="json", by_alias=True, round_trip=True) if isinstance(value, BaseModel) else value


Messages = Annotated[list[AnyMessage], DeltaChannel(append_messages, snapshot_frequency=SNAPSHOT_EVERY)]
Ledger: Any = DeltaChannel(merge, snapshot_frequency=SNAPSHOT_EVERY)


class Request(TypedDict, total=False):
    messages: Messages
    page: str | None


class Answer(TypedDict, total=False):
    messages: Messages
    plan: list[Step] | None
    validation: Annotated[ValidationResult | None, Modelled(ValidationResult)]
    unplanned_handovers: int
    suggestions: list[str]
    usage: Usage
    structured_response: Any


class State(Answer, total=False):
    page: str | None
    turn: Turn
    children: Annotated[dict[str, Child], Ledger]
    # Written once, by a thread's first turn. If it is gone, so are other early writes.
    origin: Annotated[dict[str, Any], Ledger]


def check_whole(state: Mapping[str, Any]) -> None:
    if state.keys() & {"turn", "course"} and not state["origin"]:
        raise StorageError(
            "This thread's history has a hole: earlier checkpoints were deleted, and later ones are built on them. "
            "Restore them or start a new thread, and delete only whole threads."
        )
    if (version := state["origin"].get("format", {}).get("version", FORMAT)) > FORMAT:
        raise StorageError(f"This thread has format {version}, and this plangate reads up to {FORMAT}. Upgrade it.")
