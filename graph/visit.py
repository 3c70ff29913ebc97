"""What happens around every node: its agent's scope is made ready, its children are running, its calls are billed."""

from collections.abc import Awaitable, Callable
from typing import Any, cast

from langchain_core.runnables import RunnableConfig
from langgraph.runtime import get_runtime

from plangate.children.execution import ensure
from plangate.nodes.next_item import next_item, open_turn
from plangate.runtime.messages import is_request
from plangate.runtime.pregel import plain_node, read_state
from plangate.runtime.scope import Scope, scope_of, short_id
from plangate.runtime.state import State, Update, add_usage, check_whole
from plangate.tools.toolbox import equip

KEYS = list(State.__annotations__)


def node(run: Callable[..., Awaitable[Update]]) -> Any:
    async def visit(given: Any, config: RunnableConfig) -> Update:
        scope, is_call = scope_of(config), isinstance(given, str)
        state: State = read_state(config, KEYS) if is_call else given
        if not scope.ready:
            await scope.session.once((scope, "ready"), lambda: _enter(scope, state, run is next_item))
        opening: Update = (scope.memo.get if is_call else scope.memo.pop)("opening", {})
        scope.state = state = cast(State, {**state, **opening})
        if run is not next_item and (ids := state["turn"].get("open")):
            ensure(scope, state["children"], ids, config)
        scope.nursery.raise_fatal()
        if is_call:  # calls run side by side, so they may not write what only one node may
            return await run(scope, state, given)
        update = opening | await run(scope, state)
        if scope.unbilled:
            update["usage"] = add_usage(update.get("usage") or state.get("usage"), *scope.unbilled)
            scope.state, scope.unbilled = state | {"usage": update["usage"]}, []
        return update

    return plain_node(visit, run.__name__)


async def _enter(scope: Scope, state: State, at_start: bool) -> None:
    """The first node of a run may be any node, since the run may have been resumed, forked or edited."""
    check_whole(state)
    task, turn = scope.job.task, state.get("turn")
    if scope.kind == "turn":
        messages, info = state["messages"], get_runtime().execution_info
        if turn and not turn.get("open") and any(map(is_request, messages[turn["start"] + 1 :])):
            turn = None  # an edit added a request, which the last turn's plan doesn't cover
        scope.id = turn["id"] if turn and not at_start else short_id(str(info and info.task_id))
        scope.session.attach(scope.id, resumed=not at_start, opening_words=str(messages[0].text) if messages else "")
        scope.conversation = scope.session.thread_id or scope.id
        task = next((str(each.text) for each in reversed(messages) if is_request(each)), "")
        if not (turn or at_start):
            opening, _ = await open_turn(scope, state)
            scope.memo["opening"] = {key: opening[key] for key in opening.keys() - {"messages", "children"}}
    scope.begin(task)
    await equip(scope)
    scope.ready = True
