"""A workflow as a graph whose nodes are its steps."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import Any

from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.runnables.config import merge_configs
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Checkpointer, Command

from plangate.graph.loop import loop, wire
from plangate.graph.root import Kind, Root, new_build
from plangate.graph.routes import model_of, role_of
from plangate.graph.team import drawn
from plangate.nodes.open_run import enter, open_run
from plangate.nodes.step import run_step
from plangate.record.recorder import Recorder
from plangate.runtime.pregel import CHECKPOINTER, configured, edge, location, plain_node
from plangate.runtime.role import Job, Role
from plangate.runtime.saver import Saver
from plangate.runtime.scope import Decorator, Scope, scope_of
from plangate.runtime.state import Update
from plangate.spec.errors import InputError, did_you_mean
from plangate.spec.plan import Conversation, Plan, Step
from plangate.spec.settings import Settings
from plangate.workflow.conversation import Converse
from plangate.workflow.logs import timed
from plangate.workflow.run import AGAIN, Outcome, RunState, Start, targets
from plangate.workflow.site import Site

OPEN = "open run"  # no step's id holds a space


class Workflow(Root):
    async def astream(self, input: Any, config: RunnableConfig | None = None, **options: Any) -> AsyncGenerator[Any]:
        """Refuses what can't go on, before the input is stored and takes the place of the step that waits."""
        config = ensure_config(merge_configs(self.config, config))
        saver, where = self._saver(config), config["configurable"]
        target = input.get("from_step") if isinstance(input, dict) else None
        if saver and "thread_id" in where and (target or input is None or isinstance(input, Command)):
            saved = await Saver(saver).aget_tuple(location(config, where.get("checkpoint_ns", "")))
            step = saved and saved.checkpoint["channel_values"].get("course", {}).get("next")
            ids = list(self.nodes)
            if not target and step and step != "end" and step not in ids:  # LangGraph would take the run for finished
                raise InputError(f"The run stopped at the step {step!r}, which the plan no longer has. {AGAIN}")
            if step in ids and target in ids[ids.index(step) + 1 :]:
                state = await self.aget_state(configured(config, {CHECKPOINTER: Saver(saver)}))
                if state.values["steps"].get(target, {}).get("status") != "completed":
                    raise InputError(f"The run stopped at {step!r}, and going on from {target!r} would skip that step.")
        async with aclosing(super().astream(input, config, **options)) as stream:
            async for item in stream:
                yield item


def build_workflow(
    plan: Plan,
    settings: Settings | None = None,
    checkpointer: Checkpointer = None,
    *,
    around_model: Sequence[Decorator] = (),
    around_tool: Sequence[Decorator] = (),
    recorder: Recorder | None = None,
) -> Root:
    """Compile a plan. Its input may be empty, or give `variables`, a `group`, or a `from_step`."""
    plan.verify()
    knowledge = partial(_knowledge, plan.root / "knowledgebase")
    build = new_build(settings, recorder, (*around_model, timed), (*around_tool, timed), knowledge)
    for each in _conversations(plan.steps):
        model_of(each, build.settings)

    async def opening(state: RunState, config: RunnableConfig) -> Command[Any]:
        update = await open_run(plan, scope_of(config), state)
        return Command(update=update, goto=update["course"]["next"])

    async def stepping(step: Step, state: RunState, config: RunnableConfig) -> Update:
        if not (root := scope_of(config)).ready:
            await enter(plan, root, state)
        return await run_step(step.id, _cast, root, state, config)

    def onward(state: RunState) -> str:
        return state["course"]["next"]

    graph = StateGraph(RunState, input_schema=Start, output_schema=Outcome)
    graph.add_node(OPEN, plain_node(opening, OPEN), destinations=(plan.steps[0].id,))  # or any, with `from_step`
    graph.add_edge(START, OPEN)
    for step in plan.steps:
        graph.add_node(step.id, plain_node(partial(stepping, step), step.id))
        graph.add_conditional_edges(step.id, edge(onward), {id: END if id == "end" else id for id in targets(step)})
    compiled = graph.compile(checkpointer, name=plan.root.name)
    for step in plan.steps:
        if isinstance(step, Conversation):
            routes = drawn(role_of(plan, step).delegates, build.settings.max_depth)
            compiled.nodes[step.id].subgraphs = [wire(routes).compile() if routes else loop(False)]
    role = Role(plan.root.name, lambda *_: Job())
    kind = Kind(build, lambda session: Scope(session, role, Job(), "workflow"), partial(_admit, plan), InMemorySaver)
    return Workflow.of(compiled, kind)


def _cast(site: Site) -> tuple[Role, Job]:
    if isinstance(site.step, Conversation):
        return role_of(site.plan, site.step), Converse(site, model_of(site.step, site.settings))
    job = Job()
    job.task, job.details = site.step.description or site.step.title, {"folder": str(site.folder)}
    return Role(site.step.id, lambda *_: job), job


def _conversations(steps: Sequence[Step]) -> Iterator[Conversation]:
    for step in steps:
        if isinstance(step, Conversation):
            yield from (step, *_conversations([route.step for route in step.routes]))


def _knowledge(folder: Path, context: Any) -> Path | None:
    return folder if folder.is_dir() else None


def _admit(plan: Plan, input: Any) -> Start:
    given, ids = dict(input), [step.id for step in plan.steps]
    if (step := given.get("from_step")) and step not in ids:
        raise InputError(f"The plan has no step {step!r}.{did_you_mean(step, ids)}")
    group = given.get("group") or next(iter(plan.groups))
    if group not in plan.groups or not (step or given.get("group") or len(plan.groups) == 1):
        raise InputError(f"Each group runs on its own. Give `group` as one of: {', '.join(plan.groups)}.")
    variables = plan.overrides(given.get("variables") or {})
    return {"variables": variables, "group": group, "iteration": given.get("iteration"), "from_step": step or ""}  # type: ignore[typeddict-item]
