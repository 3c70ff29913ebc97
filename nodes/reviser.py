"""Asks for a repair, in the same conversation."""

from plangate.children.recall import tree_exchanges
from plangate.prompts import clip, data, prompt
from plangate.runtime.messages import is_reply, mark_of, marked, notice
from plangate.runtime.scope import Scope
from plangate.runtime.state import State, Update

MAX_LISTED = 50


async def reviser(scope: Scope, state: State) -> Update:
    turn, last, result = state["turn"], state["messages"][-1], state["validation"]
    assert result
    writes = [
        f"- {agent}: {call['name']}({clip(str(call['args']), 200)}) -> {clip(outcome.text, 200)}"
        async for agent, call, outcome in tree_exchanges(scope, state)
        if mark_of(outcome) == "write"
    ]
    if len(writes) > MAX_LISTED:
        writes[:-MAX_LISTED] = [f"- {len(writes) - MAX_LISTED} earlier writes"]
    text = prompt(
        "reviser",
        advice=prompt(f"repair_{result.failure_kind or 'error'}"),
        feedback=data(result.feedback, "feedback"),
        writes=prompt("writes_made", writes=data("\n".join(writes), "writes")) if writes else prompt("no_writes"),
    )
    draft = [marked(last, "rejected")] if is_reply(last) else []
    return {"messages": [*draft, notice(text, "repair")], "turn": turn | {"repairs": turn.get("repairs", 0) + 1}}
