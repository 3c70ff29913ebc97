"""Runs one child as a subgraph, under a checkpoint namespace of its own."""

import asyncio
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.errors import GraphBubbleUp, ParentCommand

from plangate.children.recall import namespace_of, recall
from plangate.children.reports import ending, progress
from plangate.models.wire import clean
from plangate.prompts import clip, data, prompt, sections
from plangate.runtime.budget import out_of_time
from plangate.runtime.pregel import SCOPE, configured, detached, location, namespace
from plangate.runtime.scope import Scope
from plangate.runtime.state import Child, State, add_usage
from plangate.runtime.tool_call import ENDS_THE_RUN
from plangate.spec.errors import InputError, PlangateError


def ensure(scope: Scope, ledger: Mapping[str, Child], ids: Iterable[str], config: RunnableConfig) -> None:
    scope.nursery.ensure(ledger, ids, partial(_launch, scope, config))


async def _launch(parent: Scope, config: RunnableConfig, child: Child, after: list[Child]) -> None:
    scope = None
    try:
        if (role := parent.role.delegates.get(child["route"])) is None:
            raise PlangateError(f"The team no longer has the specialist {child['route']!r}.")
        job = role.job(parent, child | {"instructions": _brief(parent, child, after)})
        job.details = {**job.details, "task_id": child["task_id"], "after": child.get("after", [])}
        scope = parent.nursery.scopes[child["id"]] = Scope(
            parent.session, role, job, "child", parent, child["id"], child.get("tier")
        )
        scope.conversation = child.get("conversation", child["id"])
        async with scope:
            child.update(await (_perform if role.perform else _converse)(scope, child, config))
            scope.result = cast(Any, child["status"]), child.get("error") or child["result"]
    except (*ENDS_THE_RUN, InputError):
        raise
    except Exception as error:
        if isinstance(error, GraphBubbleUp) and not isinstance(error, ParentCommand):
            raise
        said = str(error) if isinstance(error, PlangateError) else f"{type(error).__name__}: {error}"
        child.update({"status": "failed", "error": parent.session.build.models.redact(clean(said))})
    finally:
        if scope and child["status"] != "completed" and "result" not in child:
            child["result"] = progress(scope.state)
        if scope and "usage" not in child:
            unreported = (each.get("usage") for each in scope.nursery.children.values())
            child["usage"] = add_usage(scope.state.get("usage"), *scope.unbilled, *unreported)
        if scope and parent.session.saver and "conversation" in child:
            del parent.nursery.scopes[child["id"]]  # each holds the whole conversation, which the checkpoints have


def _brief(parent: Scope, child: Child, after: list[Child]) -> str:
    """The task, its check, and the reports that it waited for."""
    share = max(parent.settings.context_tokens * 2 // max(len(after), 1), 200)
    reports = [data(clip(each["result"], share), f"report of {each['task_id']}") for each in after]
    check = child.get("check")
    return sections(child["instructions"], check and prompt("task_check", check=check), *reports)


def subgraph_config(scope: Scope, config: RunnableConfig, ns: str, resume: bool, base: str | None = None) -> Any:
    config = configured(detached(config, ns, resume=resume, checkpoint_id=base), {SCOPE: scope})
    metadata = {**config.get("metadata", {}), "execution_id": scope.id}
    return {**config, "metadata": metadata, "run_name": scope.role.name}


async def _perform(scope: Scope, child: Child, config: RunnableConfig) -> Child:
    assert scope.role.perform
    scope.begin(scope.job.task)
    clock = asyncio.timeout_at(scope.deadline)
    try:
        async with clock:
            ns = namespace_of(namespace(config), child)
            result = clean(await scope.role.perform(scope, subgraph_config(scope, config, ns, resume=True)))
    except TimeoutError:
        if not clock.expired():
            raise
        return {"status": "failed", "error": prompt("partial", reason=out_of_time(scope))}
    return {"status": "completed", "result": result} if result.strip() else _failed(prompt("no_report"))


def _failed(error: str) -> Child:
    return {"status": "failed", "error": error}


async def _converse(scope: Scope, child: Child, config: RunnableConfig) -> Child:
    assert scope.parent
    ns = namespace_of(namespace(config), child)
    resume, base, overtaken = await _place_in_conversation(scope.parent, child, location(config, ns))
    if overtaken:
        state, finished = await recall(scope.parent, child, namespace(config))
        if not finished:
            return {"status": "stopped", "error": prompt("stopped"), "result": progress(state)}
    else:
        state = await converse(scope, subgraph_config(scope, config, ns, resume, base))
    outcome = ending(state)
    outcome["started"] = min(outcome["started"], child["started"])  # its own is the earlier only after a resume
    outcome["result"] = await scope.job.finish(scope, state, outcome["result"])
    return outcome


async def converse(scope: Scope, config: RunnableConfig) -> State:
    """Run an agent's loop to its end. Its first message comes from its job."""
    state: State = await scope.session.build.loop(bool(scope.delegates)).ainvoke({}, config)
    scope.state = state
    return state


async def _place_in_conversation(parent: Scope, child: Child, where: RunnableConfig) -> tuple[bool, str | None, bool]:
    """Whether to resume, from which checkpoint to go on, and whether a later call has already followed this one."""
    saver = parent.session.saver
    if saver is None or "conversation" not in child or (saved := await saver.aget_tuple(where)) is None:
        return True, None, False
    ledger, base = parent.state["children"] | parent.nursery.children, None
    while saved:  # more than one round only after a crash or a fork
        owner = ledger.get(saved.metadata.get("execution_id"))
        if owner and owner["number"] <= child["number"]:
            mine = owner["id"] == child["id"]
            return mine, base, mine and base is not None
        saved = saved.parent_config and await saver.aget_tuple(saved.parent_config)
        base = saved and saved.checkpoint["id"]
    return False, None, False
