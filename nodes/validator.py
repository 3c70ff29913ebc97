"""Judges an item's result. The job says how: a critic, a file gate, or both."""

from plangate.runtime.messages import is_reply, marked
from plangate.runtime.scope import Scope
from plangate.runtime.state import State, Update

MAX_REPAIRS = 3


async def validator(scope: Scope, state: State) -> Update:
    turn, last = state["turn"], state["messages"][-1]
    result, update = await scope.job.check(scope, state)
    update["validation"], draft, repairs = result, str(last.text) if is_reply(last) else "", turn.get("repairs", 0)
    if result:
        scope.emit("verdict", **result.model_dump(), repairs=repairs, draft=draft)
    if result is None or result.approved:
        scope.result = "completed", draft
    elif repairs == MAX_REPAIRS or not result.validated:
        scope.result = "unapproved", draft
        spent = f"Still rejected after {MAX_REPAIRS} repairs:\n" if result.validated else ""
        update["turn"] = turn | {"error": spent + result.feedback}
        update["messages"] = [marked(last, "unapproved")] if is_reply(last) else []
    return update
