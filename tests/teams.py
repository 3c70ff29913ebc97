"""What the tests of the agent loop share."""

import asyncio
import json
from contextlib import contextmanager
from itertools import pairwise

import pytest
from langgraph.types import Command

from plangate import Agent, Team, build_graph, tool
from plangate.testing import Reply, ScriptedServer, call

THREAD = {"configurable": {"thread_id": "t1"}}
BATCH = "[AUTO-NOTIFICATION] SUB-AGENT COMPLETION BATCH"
APPROVE, REJECT = ({"decisions": [{"type": kind}]} for kind in ("approve", "reject"))
NEVER = Reply("Too late.", when=lambda: False)


@tool(effect="read")
async def lookup(key: str) -> str:
    """Look a key up."""
    return f"value of {key}"


def team(*tools, lead=None, a=None, b=None, **fields):
    """`lead` may call `a` and `b`. All three have `lookup` and the tools."""
    shared = {"tools": [lookup, *tools]}
    return Team(
        orchestrator=Agent(name="lead", **shared | {"delegates": ["a", "b"]} | (lead or {})),
        specialists=[Agent(name="a", **shared | (a or {})), Agent(name="b", **shared | (b or {}))],
        **fields,
    )


def step(id, specialist="a", **fields):
    return {"id": id, "specialist": specialist, "task": f"do {id}", "check": f"{id} is done"} | fields


def plan(*steps, start=True):
    return call("write_plan", steps=list(steps), start=start)


def hand(route="a", task_id="x", tier=1, **fields):
    arguments = {"route_id": route, "task_id": task_id, "instructions": f"do {task_id}", "preferred_tier": tier}
    return call("call_sub_agent", **arguments | fields)


PLANNED = plan(step("1"), step("2", "b"), start=False)


def task(request):
    """The first line of a specialist's task."""
    return request.messages[1]["content"].splitlines()[0]


def reports(text):
    assert text.startswith(BATCH), text
    return json.loads(text.removeprefix(BATCH))


def batches(state):
    return [reports(each.text) for each in state["messages"] if mark(each) == "batch"]


def statuses(state):
    return {each["task_id"]: each["status"] for batch in batches(state) for each in batch}


def results(state):
    return [each.text for each in state["messages"] if each.type == "tool"]


def mark(message):
    return message.additional_kwargs.get("plangate")


def execution_id(request, number=0):
    found = [
        each["content"] for each in request.messages if each["role"] == "tool" and "execution_id" in each["content"]
    ]
    return json.loads(found[number])["execution_id"]


def user(text="Question?", **more):
    return {"messages": [("user", text)], **more}


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.005)


def assert_only_appended(requests):
    for before, after in pairwise(requests):
        assert after.raw.startswith(before.raw[: before.raw.rindex(b'],"stream_options"')])


class Running:
    """A team's graph and its scripted server."""

    def __init__(self, server, members, saver, options, settings):
        self.server, self.members, self.saver, self.options = server, members, saver, options
        self.settings = {"validation": False, "retry_delay": 0} | settings
        self.restart()

    def restart(self, **settings):
        """Nothing but the checkpoints and the record carries over."""
        self.settings |= settings
        self.graph = build_graph(self.members, self.server.settings(**self.settings), self.saver, **self.options)

    def ask(self, text="Question?", **more):
        return self.graph.invoke(user(text, **more), THREAD)

    def answer(self, answer):
        return self.graph.invoke(Command(resume=answer), THREAD)

    def of(self, agent):
        return [each for each in self.server.requests if each.agent == agent]

    async def cancelled(self, when):
        """Ask, and cancel the turn once the condition holds."""
        turn = asyncio.create_task(self.graph.ainvoke(user(), THREAD))
        await until(lambda: turn.done() or when())
        turn.cancel()
        with pytest.raises(asyncio.CancelledError):
            await turn


@contextmanager
def running(script, members=None, saver=None, server=None, options=None, **settings):
    """Validation is off unless it is asked for. Leaving checks that the script was followed and no history refused."""
    with ScriptedServer(script, **server or {}) as scripted:
        yield Running(scripted, members or team(), saver, options or {}, settings)
    assert not scripted.refused or "known_fields" in (server or {})
