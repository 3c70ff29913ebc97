"""The data that the one loop runs on: a role says who an agent is, and a job what it has been asked."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from plangate.runtime.state import Child, State, Update
from plangate.spec.tool import Effect

if TYPE_CHECKING:
    from langchain_core.runnables import RunnableConfig

    from plangate.runtime.calls import ToolCall
    from plangate.runtime.scope import Scope
    from plangate.spec.verdict import ValidationResult
    from plangate.workspace import Workspace


@dataclass(frozen=True)
class Tool:
    name: str
    schema: Mapping[str, Any]  # as the model sees it
    effect: Effect
    run: Callable[["ToolCall"], Awaitable[Any]]
    check: Callable[[Mapping[str, Any]], object]  # raises ToolError, before a person or a snapshot is troubled


@dataclass(frozen=True)
class Item:
    cursor: list[int]
    message: str | None = None
    note: str | None = None  # told to the model, with no reply asked for
    checked: bool = False
    last: bool = False


class Job:
    """One execution's items and checks. It is made anew after a crash, so its progress is all in the state."""

    task = ""
    model: Any = None  # outranks the role's model and the tier
    max_calls: int | None = None
    serial = False  # its tool calls run one at a time
    details: Mapping[str, Any] = {}

    async def item(self, scope: "Scope", state: State, after: list[int] | None) -> Item | None:
        """The item after the one at the cursor, or the first."""
        return Item([0], self.task, last=True)

    async def check(self, scope: "Scope", state: State) -> "tuple[ValidationResult | None, Update]":
        """Judge an item that is `checked`, and say what else that changes in the state."""
        return None, {}

    def failure(self, reply: str) -> str | None:
        """Why this reply ends the job as failed, if it does."""
        return None

    def handed_over(self, scope: "Scope", child: Child) -> None:
        """Told of each new child."""

    async def workspace(self, scope: "Scope") -> "Workspace | None":
        return None

    async def snapshotters(self, scope: "Scope") -> list[Any]:
        return []

    async def finish(self, scope: "Scope", state: State, report: str) -> str:
        """The result for the caller. Called again if a crash came before the caller stored it."""
        return report


@dataclass
class Role:
    name: str
    job: Callable[["Scope", Child], Job]
    description: str = ""
    system: str = ""
    tools: Mapping[str, Tool] = field(default_factory=dict)
    more_tools: Callable[["Scope"], Awaitable[Mapping[str, Tool]]] | None = None  # those known only once connected
    delegates: dict[str, "Role"] = field(default_factory=dict, repr=False)
    model: Any = None
    continues: bool = False  # calls share one conversation, and take turns
    # For a specialist that is no conversation of ours, such as a script or a user's graph.
    perform: Callable[["Scope", "RunnableConfig"], Awaitable[str]] | None = None
    parameters: Callable[[Mapping[str, Any]], dict[str, Any]] | None = None  # checks those of a handover
    graph: Any = None  # drawn in its place
