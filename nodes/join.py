"""Waits for all outstanding children, and reports them in one message."""

from langgraph.errors import GraphInterrupt

from plangate.children.nursery import LIVE
from plangate.children.reports import delivered, outcome
from plangate.prompts import prompt
from plangate.runtime.scope import Scope
from plangate.runtime.state import State, Update
from plangate.spec.errors import BudgetError


async def join(scope: Scope, state: State) -> Update:
    turn, nursery = state["turn"], scope.nursery
    if not await nursery.settle(scope.deadline, BudgetError):
        await nursery.stop(turn["open"], prompt("stopped"))
    ended = {id: child for id, child in nursery.children.items() if child["status"] not in LIVE}
    if len(ended) == len(nursery.children):
        return delivered(scope, state) | {
            "turn": turn | {"open": [], "wait": False, "rounds": turn.get("rounds", 0) + 1}
        }
    # Some wait for a person. An interrupt stores nothing, so what has ended is stored first, and join comes again.
    if unsaved := {id: outcome(child) for id, child in ended.items() if state["children"][id]["status"] in LIVE}:
        return {"children": unsaved}
    raise GraphInterrupt(tuple(ask for id in turn["open"] if id not in ended for ask in nursery.asks.get(id, ())))
