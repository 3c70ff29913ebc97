"""The compiled graph that users get. Every way to run it goes through `astream`, which owns all that the run starts."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from typing import Any

from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.runnables.config import merge_configs
from langgraph.checkpoint.base import BaseCheckpointSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph.state import CompiledStateGraph
from langgraph.types import Command, PregelTask, StateSnapshot

from plangate.children.nursery import LIVE
from plangate.children.recall import namespace_of
from plangate.graph.loop import loop
from plangate.models.catalog import Models
from plangate.record import open_recorder
from plangate.record.recorder import Recorder
from plangate.record.tracing import with_feedback
from plangate.runtime import pregel
from plangate.runtime.locks import hold_thread
from plangate.runtime.saver import Saver, for_sync_call
from plangate.runtime.scope import Build, Decorator, Scope, Session
from plangate.runtime.sqlite import BatchedSaver, counting, is_stock
from plangate.runtime.threads import iterate
from plangate.spec.errors import InputError
from plangate.spec.settings import Settings
from plangate.tools.knowledge import search_knowledge
from plangate.tools.toolbox import built_in
from plangate.tools.verdict import submit_verdict

NO_LIMIT = 10**9  # steps: budgets end a run, with a report


def new_build(
    settings: Settings | None,
    recorder: Recorder | None,
    around_model: Sequence[Decorator],
    around_tool: Sequence[Decorator],
    knowledge: Any,
) -> Build:
    settings = settings or Settings()
    recorder = recorder or open_recorder(settings.home, settings.postgres)
    critic_tools = built_in(search_knowledge), built_in(submit_verdict)
    models = Models(settings)
    models[settings.model]  # making a client reads files, which a server forbids while it runs a graph
    return Build(settings, models, recorder, around_model, around_tool, loop, critic_tools, knowledge)


@dataclass(frozen=True)
class Kind:
    """How a team's graph and a workflow's differ at the top."""

    build: Build
    scope: Callable[[Session], Scope]
    admit: Callable[[Any], Any]  # checks new input, before any of it is stored
    spare_saver: Callable[[], Any] | None = None  # for a run that has no checkpointer


class Root(CompiledStateGraph[Any, Any, Any, Any]):
    def __init__(self, *, kind: Kind, **attributes: Any) -> None:
        super().__init__(**attributes)
        self.kind = kind

    @classmethod
    def of(cls, compiled: Any, kind: Kind) -> "Root":
        return cls(kind=kind, **{key: value for key, value in vars(compiled).items() if key != "__orig_class__"})

    def stream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> Iterator[Any]:
        config = ensure_config(config)
        saver, event_loop = for_sync_call(self._saver(config))
        config = pregel.configured(config, {pregel.CHECKPOINTER: saver} if saver else {})
        return iterate(self.astream(input, config, **options), event_loop)

    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncGenerator[Any]:
        config = ensure_config(merge_configs(self.config, config) if self.config else config)
        inner, thread_id, paused = self._saver(config), config["configurable"].get("thread_id"), False
        if not (isinstance(input, Command) or (input is None and inner)):
            input = self.kind.admit(input or {})
        if inner and thread_id is None:
            raise InputError('A graph with a checkpointer needs a thread: pass {"configurable": {"thread_id": "..."}}.')
        async with AsyncExitStack() as exits:
            build = self.kind.build
            still_held = None
            if inner:
                ns = config["configurable"].get("checkpoint_ns", "") if pregel.is_nested(config) else ""
                lock = hold_thread(inner, str(thread_id), ns, build.settings, lambda: paused)
                still_held = await exits.enter_async_context(lock)
            exits.push_async_callback(build.recorder.flush)
            inner = inner or (self.kind.spare_saver and self.kind.spare_saver())
            saver = Saver(inner, still_held) if inner else None
            if is_stock(inner):  # an outer graph gives versions of its own when it edits the state
                saver = BatchedSaver(inner, inner if pregel.is_nested(config) else counting(inner))
                exits.push_async_callback(saver.close)
            caller = config.get("metadata", {}).get("plangate")
            session = Session(build, saver, "" if thread_id is None else str(thread_id), caller, exits)
            scope = self.kind.scope(session)
            scope.result = "waiting", ""  # until a node says how it ended
            config = pregel.configured(config, {pregel.SCOPE: scope}) | {"recursion_limit": NO_LIMIT}
            config = with_feedback(config)
            if saver:
                config = pregel.configured(config, {pregel.CHECKPOINTER: saver, "thread_id": session.thread_id})
                if await _is_repeated(saver, config):
                    input, config = None, pregel.configured(config, {"checkpoint_id": None})
                input, config = await self._addressed(input, config, saver, exits)
                options["durability"] = "sync"  # a write starts only after the step before it is stored
            async with session, scope, aclosing(super().astream(input, config, **options)) as stream:  # type: ignore[type-var]
                async for item in stream:
                    paused = True
                    yield item
                    paused = False

    def get_state(self, config: RunnableConfig, *, subgraphs: bool = False) -> StateSnapshot:
        if not (subgraphs and (inner := self._saver(config))):
            return super().get_state(config)
        inner, event_loop = for_sync_call(inner)
        saver = Saver(inner)
        if pregel.CHECKPOINTER in config["configurable"]:
            config = pregel.configured(config, {pregel.CHECKPOINTER: saver})
        reading = self.copy({"checkpointer": saver}).aget_state(config, subgraphs=True)
        return asyncio.run_coroutine_threadsafe(reading, event_loop).result()

    async def aget_state(self, config: RunnableConfig, *, subgraphs: bool = False) -> StateSnapshot:
        snapshot = await super().aget_state(config, subgraphs=subgraphs)
        saver = self._saver(config)
        return await _with_children(self, snapshot, Saver(saver)) if subgraphs and saver else snapshot

    def _state_checkpointer(self, config: RunnableConfig) -> Any:
        """An edit of the state gives versions as a run does."""
        saver = super()._state_checkpointer(config)
        return counting(saver) if isinstance(saver, SqliteSaver | AsyncSqliteSaver) else saver

    def _saver(self, config: RunnableConfig) -> BaseCheckpointSaver[Any] | None:
        saver = config["configurable"].get(pregel.CHECKPOINTER, self.checkpointer)
        if self.checkpointer is False or not isinstance(saver, BaseCheckpointSaver):
            return None
        return saver.inner if isinstance(saver, Saver) else saver

    async def _addressed(
        self, input: Any, config: RunnableConfig, saver: Saver, exits: AsyncExitStack
    ) -> tuple[Any, RunnableConfig]:
        """Give a bare answer the id of the one question that waits. Otherwise any child could take it."""
        nested = pregel.is_nested(config)
        answer = pregel.take_bare_answer(config) if nested else input.resume if isinstance(input, Command) else None
        if answer is None:
            return input, config
        if nested:  # the outer graph stores it in the background, so once may be too early
            await pregel.erase_bare_answer(saver, config)
            exits.push_async_callback(pregel.erase_bare_answer, saver, config)
        waiting = [each.id for each in (await self.aget_state(config)).interrupts]
        if pregel.names_interrupts(answer):
            if unknown := [id for id in answer if id not in waiting]:
                raise InputError(
                    f"No request {unknown[0]} waits for an answer. Waiting: {', '.join(waiting) or 'none'}."
                )
            return input, config
        if len(waiting) != 1:
            raise InputError(
                f"{len(waiting)} requests wait for an answer. Give each id: Command(resume={{id: answer}})."
                if waiting
                else "No request waits for an answer on this thread. To go on after a crash, pass None as the input."
            )
        if nested:
            return input, pregel.configured(config, {pregel.RESUME_MAP: {waiting[0]: answer}})
        return Command(resume={waiting[0]: answer}, update=input.update, goto=input.goto), config


async def _is_repeated(saver: Saver, config: RunnableConfig) -> bool:
    """A server gives a dead worker's run to another with the same id and input, though that input has been used."""
    run_id = config.get("run_id")
    if pregel.is_nested(config) or not run_id or str(run_id) != str(config["configurable"].get("run_id")):
        return False
    latest = await saver.aget_tuple(pregel.location(config, ""))
    return bool(latest and latest.metadata.get("run_id") == str(run_id))


async def _with_children(graph: Any, snapshot: StateSnapshot, saver: Any) -> StateSnapshot:
    """LangGraph lists the subgraphs of pending tasks alone. Open children are added, as tasks under their names."""
    below, tasks = dict(graph.get_subgraphs()), list(snapshot.tasks)
    here = pregel.configured(snapshot.config, {pregel.CHECKPOINTER: saver})
    for child in snapshot.values.get("children", {}).values() if "turn" in snapshot.values else ():
        if child["status"] in LIVE:
            place = pregel.location(here, namespace_of(here["configurable"].get("checkpoint_ns", ""), child))
            state = await below.get(child["route"], loop(True)).aget_state(place, subgraphs=True)
            tasks.append(PregelTask(child["id"], child["route"], (), state=state if state.created_at else None))
    for number, task in enumerate(tasks):
        if isinstance(task.state, StateSnapshot) and not isinstance(its := below.get(task.name, loop(True)), Root):
            tasks[number] = task._replace(state=await _with_children(its, task.state, saver))
    return snapshot._replace(tasks=tuple(tasks))
