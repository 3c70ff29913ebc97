"""The one interface through which runs are recorded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from langchain_core.messages import AIMessage, BaseMessage

Outcome = Literal["completed", "unapproved", "failed", "stopped", "waiting", "cancelled"]


@dataclass(frozen=True, slots=True)
class RunStarted:
    """A turn, workflow, step or child began. A resumed run starts again under the same id."""

    id: str
    root_id: str
    parent_id: str | None
    kind: Literal["turn", "workflow", "step", "child"]
    agent: str
    thread_id: str
    task: str
    at: float
    # A child: task_id, after (the ids that it waited for). A step: folder. A workflow: folder, run_folder, steps.
    # A root: what the caller gave as config["metadata"]["plangate"], under "caller".
    details: Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class RunCompleted:
    id: str
    root_id: str
    outcome: Outcome
    result: str
    at: float


@dataclass(frozen=True, slots=True)
class ModelCalled:
    """One attempt. A token count of None means that the endpoint did not report it."""

    run_id: str
    root_id: str
    agent: str
    purpose: Literal["agent", "critic", "suggestions", "summary"]
    conversation: str  # the same for all calls whose requests should extend one another, across turns too
    model: str
    system: str
    tools: Sequence[Mapping[str, Any]]
    messages: Sequence[BaseMessage]
    reply: AIMessage | None
    error: str | None
    input_tokens: int | None
    output_tokens: int | None
    cached_tokens: int | None
    started: float
    ended: float


@dataclass(frozen=True, slots=True)
class ToolCalled:
    run_id: str
    root_id: str
    agent: str
    call_id: str
    name: str
    args: Mapping[str, Any]
    result: str  # as the model is shown it, so a later request of the run repeats it
    outcome: Literal["ok", "error", "cancelled"]
    started: float
    ended: float


@dataclass(frozen=True, slots=True)
class Event:
    """Anything else worth showing. It also goes out on LangGraph's custom stream."""

    run_id: str
    root_id: str
    type: str
    data: Mapping[str, Any]
    at: float


class Recorder(Protocol):
    """The five reporting methods are called on the event loop, so they must not block."""

    def run_started(self, run: RunStarted) -> None: ...

    def run_completed(self, run: RunCompleted) -> None: ...

    def model_call(self, call: ModelCalled) -> None: ...

    def tool_call(self, call: ToolCalled) -> None: ...

    def event(self, event: Event) -> None: ...

    async def flush(self) -> None:
        """Return once all that was reported is stored. Awaited at the end of each root run."""

    async def spent(self, root_id: str) -> Mapping[str, tuple[int, int, int]]:
        """Input, cached and output tokens so far by model, so that a resumed run keeps to its cap."""
