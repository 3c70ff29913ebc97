import asyncio
import sys
import threading
from dataclasses import dataclass
from datetime import date
from functools import partial
from typing import Annotated

import pytest
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.tools import BaseTool, InjectedToolCallId, StructuredTool, ToolException
from langchain_core.tools import tool as langchain_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.prebuilt import InjectedState, ToolRuntime
from langgraph.runtime import Runtime
from langgraph.store.memory import InMemoryStore
from pydantic import BaseModel, Field
from teams import THREAD, hand, plan, results, running, step, team, until, user

from plangate import ToolError, tool
from plangate.testing import call


def result_of(function, /, saver=None, **args):
    name = getattr(function, "name", None) or getattr(function, "func", function).__name__
    with running([call(name, **args), "Done."], team(function), saver) as run:
        run.ask()
    return run.of("lead")[1].last


class Odd:
    def __str__(self):
        return "odd"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, "(no output)"),
        (b"caf\xc3\xa9\xff", "café\ufffd"),
        ("\ud800", "\ufffd"),
        (Odd(), '"odd"'),
        ({1: date(2020, 1, 2)}, '{"1":"2020-01-02"}'),
        (2**70, str(2**70)),
        (0, "0"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_any_result_becomes_text(value, text, saver):
    def give():
        return value

    assert result_of(give, saver) == text


@pytest.mark.parametrize(
    "error",
    [
        KeyError("why"),
        ToolError("why"),
        SystemExit("why"),
        asyncio.CancelledError("why"),
        StopIteration("why"),
        TimeoutError("why"),
    ],
    ids=repr,
)
def test_an_exception_goes_back_to_the_model(error):
    def blocking():
        raise error

    async def awaited():
        raise error

    for function in blocking, awaited:
        assert any(word in result_of(function) for word in ("why", "StopIteration", "CancelledError"))


class Person(BaseModel):
    name: str


def book(who: Person, day: date, schema: Annotated[int, "Seats."] = 1, note: str = Field("-", description="Any.")):
    """Book."""
    return f"{who.name} {day:%A} {schema} {note}"


def test_arguments_are_described_converted_and_checked():
    assert result_of(book, who={"name": "N"}, day="2020-01-02", schema="2") == "N Thursday 2 -"
    assert result_of(partial(book, day=date(2020, 1, 3)), who={"name": "N"}) == "N Friday 1 -"
    wrong = result_of(book, who={}, extra=1)
    assert all(part in wrong for part in ("who.name", "day", "extra"))
    with running(["No."], team(book)) as run:
        run.ask()
    parameters = run.of("lead")[0].body["tools"][0]["function"]["parameters"]
    assert parameters["required"] == ["who", "day"]
    assert [parameters["properties"][name]["description"] for name in ("schema", "note")] == ["Seats.", "Any."]


def test_langchain_tools_of_each_make(saver):
    @langchain_tool(response_format="content_and_artifact")
    def decorated(
        n: int, id: Annotated[str, InjectedToolCallId], state: Annotated[dict, InjectedState], config: RunnableConfig
    ):
        """Decorated."""
        return f"{n} {id[:4]} {state['messages'][0].text} {config['configurable']['thread_id']}", Odd()

    class Subclass(BaseTool):
        name: str = "subclass"
        description: str = "Subclass."

        def _run(self, n: int):
            raise ToolException("handled")

    async def doubled(factor, n):
        return factor * n

    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    made = StructuredTool(name="made", description="Made.", args_schema=schema, coroutine=partial(doubled, 2))
    assert result_of(decorated, saver, n=1) == "1 call Question? t1"
    assert result_of(Subclass(handle_tool_error=True), n=1) == "handled"
    assert result_of(made, n=2) == "4"


def test_a_bound_method_and_a_callable_object_are_tools():
    class Counter:
        """Count."""

        def add(self, n: int):
            return n + 1

        async def __call__(self, n: int):
            return n + 2

    with running([[call("add", n=1), call("Counter", n=1)], "Done."], team(Counter().add, Counter())) as run:
        assert results(run.ask()) == ["2", "3"]


@dataclass
class Context:
    user: str


def test_the_context_and_the_store_reach_the_deepest_specialist_unseen(saver):
    seen = []

    def plain(runtime: Runtime[Context]):
        seen.append(runtime.context.user)

    @langchain_tool
    async def chained(runtime: ToolRuntime[Context]):
        """Chained."""
        seen.append(runtime.context.user + (await runtime.store.aget(("n",), "k")).value["v"])

    def a(request):
        if "call_sub_agent" in request.tools:
            return [hand(), "Waiting.", "Up."][request.turn]
        return [call("plain"), call("chained"), "End."][request.turn]

    store = InMemoryStore()
    store.put(("n",), "k", {"v": "!"})
    members, options = team(plain, chained, a={"delegates": ["a"]}), {"context_schema": Context, "store": store}
    with running({"lead": [plan(step("1")), "Done."], "a": a}, members, saver, options=options) as run:
        run.graph.invoke(user(), THREAD, context={"user": "UNSEEN"})
    assert seen == ["UNSEEN", "UNSEEN!"]
    assert not any(b"UNSEEN" in each.raw or b"runtime" in each.raw for each in run.server.requests)


async def test_blocking_tools_hold_up_no_other_conversation():
    blocked, release = [], threading.Event()

    @tool(effect="read")
    def block(n: int):
        blocked.append(n)
        release.wait(20)

    def lead(request):
        return [call("block", n=n) for n in range(50)] if request.last == "Block." else "Done."

    with running(lead, team(block)) as run:
        slow = asyncio.create_task(run.graph.ainvoke(user("Block.")))
        await until(lambda: len(blocked) == 50)
        await run.graph.ainvoke(user())
        assert not slow.done()
        release.set()
        await slow


def test_fifty_megabytes_are_stored_whole_and_read_in_parts(saver):
    def dump():
        return "x" * 50_000_000 + "END"

    def read_on(request):
        return call("read_result", call_id=request.messages[3]["tool_call_id"], offset=49_999_999)

    with running([call("dump"), "Done.", read_on, "Done."], team(dump), saver) as run:
        run.ask()
        first, rest = results(run.ask())
    assert len(first) < 25_000 and "offset 24000" in first
    assert rest == "xEND"


def test_decorators_wrap_every_call_in_the_tree():
    seen = []

    async def watch(call, proceed):
        seen.append(call.agent)
        call.headers["X-Mine"] = "1"
        return await proceed(call)

    async def guard(call, proceed):
        if call.args.get("key") == "closed":
            raise ToolError("Not for you.")
        return (await proceed(call)).upper() if call.name == "lookup" else await proceed(call)

    script = {"lead": [plan(step("1")), "Done."], "a": [call("lookup", key="closed"), call("lookup", key="k"), "A."]}
    with running(script, options={"around_model": [watch], "around_tool": [guard]}) as run:
        run.ask()
    assert seen == ["lead", "a", "a", "a", "lead"]
    assert [each.last for each in run.of("a")[1:]] == ["Not for you.", "VALUE OF K"]
    assert all("X-Mine" in each.headers for each in run.server.requests)


def test_a_decorator_may_give_the_same_reply_twice(saver):
    async def cached(call, proceed):
        return AIMessage("Same.", id="same")

    with running([], saver=saver, options={"around_model": [cached]}) as run:
        run.ask()
        assert [each.text for each in run.ask()["messages"]] == ["Question?", "Same."] * 2


def test_the_file_tools_work_in_the_workspace(tmp_path):
    (tmp_path / "work").mkdir()
    edits = [call("edit_file", path="a.txt", old=old, new=old.upper()) for old in ("one", "two")]
    reads = [
        call("read_file", path="a.txt"),
        call("list_files"),
        call("search_files", pattern="TWO"),
        call("read_file", path="../x"),
    ]
    with running(
        [call("write_file", path="a.txt", content="one\ntwo\n"), edits, reads, "Done."], team(workspace="work")
    ) as run:
        state = run.ask()
    assert (tmp_path / "work/a.txt").read_text() == "ONE\nTWO\n"
    assert ["ONE" in results(state)[3], "a.txt" in results(state)[4], "TWO" in results(state)[5]] == [True] * 3
    assert state["messages"][-2].status == "error"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")
def test_a_command_that_never_ends_is_ended(tmp_path):
    (tmp_path / "work").mkdir()
    script = [call("run_command", command="echo begun; sleep 600 & wait"), "Done."]
    with running(script, team(workspace="work"), command_timeout=1, sandbox=False) as run:
        assert "begun" in results(run.ask())[0]


@tool(effect="destructive")
def drop(database: str, table: str) -> str:
    """Drop a table."""
    return "dropped"


@tool(effect="destructive")
async def drop_soon(table: str) -> str:
    """Drop a table."""
    return "dropped"


class Dropper:
    @tool(effect="destructive")
    def __call__(self, table: str) -> str:
        return "dropped"


@pytest.mark.parametrize(
    ("name", "wrapped", "args"),
    [
        ("drop", partial(drop, "main"), {}),
        ("drop", langchain_tool(drop), {"database": "main"}),
        ("drop_soon", langchain_tool(drop_soon), {}),
        ("Dropper", Dropper(), {}),
    ],
    ids=["partial", "langchain", "async langchain", "object"],
)
def test_a_wrapped_destructive_tool_still_waits_for_a_person(name, wrapped, args):
    with running([call(name, table="t", **args)], team(wrapped), InMemorySaver()) as run:
        assert run.ask()["__interrupt__"]


def test_a_null_argument_of_a_plan_is_an_absent_one():
    script = [plan(step("1", check=None), step("2", "nobody", depends_on=None), start=None), "Done."]
    with running(script, team()) as run:
        (said,) = results(run.ask())
    assert "check" in said and "nobody" in said
