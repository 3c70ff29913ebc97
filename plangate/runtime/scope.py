"""What nodes and decorators know besides the state: the build, the run, and one agent's part in it."""

import asyncio
import hashlib
import re
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar, cast

from langchain_core.runnables import RunnableConfig
from langgraph.config import get_config
from langgraph.errors import GraphBubbleUp, GraphInterrupt
from langgraph.runtime import get_runtime

from plangate.children.nursery import Nursery
from plangate.models.catalog import Models
from plangate.prompts import prompt, sections
from plangate.record.recorder import Event, Outcome, Recorder, RunCompleted, RunStarted
from plangate.runtime import threads
from plangate.runtime.pregel import SCOPE
from plangate.runtime.role import Job, Role, Tool
from plangate.runtime.saver import Saver
from plangate.runtime.state import State, Usage
from plangate.spec.settings import Settings

T = TypeVar("T")
Decorator = Callable[[Any, Callable[[Any], Awaitable[Any]]], Awaitable[Any]]
HEADER_VALUE = re.compile(r"[!-~]([ -~]{0,254}[!-~])?")


def short_id(seed: str, length: int = 12) -> str:
    return hashlib.sha256(seed.encode(errors="backslashreplace")).hexdigest()[:length]


@dataclass(frozen=True)
class Build:
    """What all runs of one compiled graph share."""

    settings: Settings
    models: Models
    recorder: Recorder
    around_model: Sequence[Decorator]
    around_tool: Sequence[Decorator]
    loop: Callable[[bool], Any]  # the compiled loop, for an agent that may or may not hand work over
    critic_tools: Sequence[Tool]
    knowledge: Any  # a folder, a retriever, a function of the context, or None
    kept: dict[str, Any] = field(default_factory=dict)


@dataclass
class Session:
    """One call of the compiled graph, from its input to its end or its interrupt."""

    build: Build
    saver: Saver | None
    thread_id: str
    caller: Any
    exits: AsyncExitStack
    id: str = ""  # of the turn or the workflow run
    affinity: str = ""
    context: Any = None
    write: Callable[[Any], None] = lambda _: None
    resumed: bool = False
    spent: dict[str, list[int]] = field(default_factory=dict)  # input, cached and output tokens by model
    shared: dict[Any, asyncio.Future[Any]] = field(default_factory=dict)

    def attach(self, id: str, resumed: bool, opening_words: str = "") -> None:
        """Called by the run's first node, which is the first to know these things."""
        runtime = get_runtime()
        self.id, self.resumed, self.context, self.write = id, resumed, runtime.context, runtime.stream_writer
        # A caller that keeps the history itself has no thread, but each of its requests opens with the same words.
        valid = HEADER_VALUE.fullmatch(self.thread_id)
        self.affinity = self.thread_id if valid else short_id(self.thread_id or opening_words or id, 32)

    async def chosen(self, option: Any, occasion: str = "") -> Any:
        """An option of a team, which may be a function of the request's context."""
        if not callable(option) or hasattr(option, "invoke") or hasattr(option, "take"):
            return option
        return await self.once((id(option), occasion), lambda: threads.call(option, self.context))

    async def __aenter__(self) -> None:
        pass

    async def __aexit__(self, *_: object) -> None:
        for task in self.shared.values():
            task.cancel()
        await asyncio.gather(*self.shared.values(), return_exceptions=True)

    async def once(self, key: object, make: Callable[[], Awaitable[T]]) -> T:
        """Make a thing once for all who ask. One who is stopped doesn't spoil it, and a failure isn't kept."""
        task = self.shared.get(key)
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            task = self.shared[key] = asyncio.ensure_future(make())
        return cast(T, await asyncio.shield(task))


class Scope:
    """One agent's execution. It owns the agent's children, and its run in the record."""

    def __init__(
        self,
        session: Session,
        role: Role,
        job: Job,
        kind: Literal["turn", "workflow", "step", "child"],
        parent: "Scope | None" = None,
        id: str = "",
        tier: int | None = None,
    ) -> None:
        self.session, self.role, self.job, self.kind, self.parent, self.id = session, role, job, kind, parent, id
        self.settings = settings = session.build.settings
        self.depth: int = parent.depth + 1 if parent and kind == "child" else 0
        self.top: Scope = parent.top if parent and kind == "child" else self  # of the turn or the step
        self.delegates = role.delegates if self.depth < settings.max_depth else {}
        self.model = job.model or role.model or settings.tiers.get(tier or 0) or settings.model
        self.nursery = Nursery(settings.max_fan_out, self.emit)
        self.conversation = id
        self.state: State = {}  # as the latest node saw it
        self.result: tuple[Outcome, str] = ("completed", "")
        self.tools: Mapping[str, Tool] = role.tools
        self.offered: Sequence[Mapping[str, Any]] = ()
        self.system = sections(role.system, self._catalog())
        self.unbilled: list[Usage] = []  # not yet in the state
        self.notes = Counter[str]()  # of each write's starts and pauses
        self.memo: dict[Any, Any] = {}
        self.deadline = float("inf")
        self.begun = self.ready = False

    def _catalog(self) -> str | None:
        if not self.delegates:
            return None
        catalog = "\n".join(f"- {name}: {role.description}".rstrip(": ") for name, role in self.delegates.items())
        return sections(None if self.depth else prompt("planning"), prompt("delegating", catalog=catalog))

    def emit(self, type: str, /, **data: Any) -> None:
        """Tell the custom stream and the record."""
        session = self.session
        session.write({"type": type, "run_id": self.id, "agent": self.role.name, **data})
        session.build.recorder.event(Event(self.id, session.id, type, data, time.time()))

    def begin(self, task: str) -> None:
        if self.begun:
            return
        self.begun, session = True, self.session
        details = {**self.job.details, **({} if self.parent else {"caller": session.caller})}
        parent = self.parent.id if self.parent else None
        session.build.recorder.run_started(
            RunStarted(
                self.id, session.id, parent, self.kind, self.role.name, session.thread_id, task, time.time(), details
            )
        )
        self.restart_clock()

    def restart_clock(self) -> None:
        seconds = self.settings.max_child_seconds if self.depth else self.settings.max_turn_seconds
        self.deadline = asyncio.get_running_loop().time() + seconds

    async def __aenter__(self) -> "Scope":
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self.nursery.close()
        if self.begun:
            outcome, text = _outcome(error) if error else self.result
            self.session.build.recorder.run_completed(
                RunCompleted(self.id, self.session.id, outcome, self.session.build.models.redact(text), time.time())
            )


def _outcome(error: BaseException) -> tuple[Outcome, str]:
    if isinstance(error, GraphInterrupt):
        return "waiting", ""
    if isinstance(error, asyncio.CancelledError) and "stopped" in error.args:
        return "stopped", ""
    if isinstance(error, GraphBubbleUp) or not isinstance(error, Exception):
        return "cancelled", ""
    return "failed", str(error)


def scope_of(config: RunnableConfig | None = None) -> Scope:
    """The scope of the running node. It reaches tools, their threads and tasks that they detach."""
    return cast(Scope, (config or get_config())["configurable"][SCOPE])


def is_watched() -> bool:
    """Whether a tracer, a stream of tokens or another callback listens. If none does, LangChain needn't be told."""
    return bool(getattr(get_config().get("callbacks"), "handlers", None))
