"""The thread lock in a real Postgres. Each process has a home of its own, as on another machine."""

import asyncio
import subprocess
import sys
import time
from pathlib import Path

import psycopg
import pytest
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from postgres import postgres_url  # noqa: F401
from psycopg_pool import AsyncConnectionPool
from test_docs import ROOT, blocks

from plangate import Agent, BusyError, Run, StorageError, Team, build_graph
from plangate.testing import Reply, ScriptedServer, verdict

pytestmark = pytest.mark.heavy
TEAM, THREAD = Team(orchestrator=Agent(name="lead")), {"configurable": {"thread_id": "t"}}
LOCKS = (
    "FROM pg_locks JOIN pg_database d ON d.oid = database WHERE locktype = 'advisory' AND datname = current_database()"
)
OTHER_MACHINE = """
import sys
from langgraph.checkpoint.postgres import PostgresSaver
from plangate import Agent, Settings, Team, build_graph
with PostgresSaver.from_conn_string(sys.argv[1]) as saver:
    graph = build_graph(Team(orchestrator=Agent(name="lead")), Settings(base_url=sys.argv[2], home="other"), saver)
    graph.invoke({"messages": [("user", "Who is there?")]}, {"configurable": {"thread_id": "t"}})
"""


@pytest.fixture
def url(postgres_url):  # noqa: F811
    with PostgresSaver.from_conn_string(postgres_url) as saver:
        saver.setup()
    return postgres_url


def query(url, sql):
    with psycopg.connect(url, autocommit=True) as connection:
        return connection.execute(sql).fetchall()


def test_the_lock_holds_between_processes_and_dies_with_its_holder(url):
    script = [Reply("Never.", when=lambda: False), "Elsewhere.", "It is I."]
    with ScriptedServer(script) as server, PostgresSaver.from_conn_string(url) as saver:
        graph = build_graph(TEAM, server.settings(validation=False), saver)
        with subprocess.Popen([sys.executable, "-c", OTHER_MACHINE, url, server.url]) as other:
            try:
                while not server.requests:
                    assert other.poll() is None
                    time.sleep(0.05)
                with pytest.raises(BusyError, match="the thread 't'"):
                    graph.invoke({"messages": [("user", "Me too.")]}, THREAD)
                graph.invoke({"messages": [("user", "Me too.")]}, {"configurable": {"thread_id": "another"}})
            finally:
                other.kill()
        while query(url, f"SELECT 1 {LOCKS}"):
            time.sleep(0.05)
        assert [each.text for each in graph.invoke(None, THREAD)["messages"]] == ["Who is there?", "It is I."]


async def test_many_locks_take_one_connection_and_none_of_the_pools(url):
    released = []
    with ScriptedServer(lambda request: Reply(request.last, when=lambda: released)) as server:
        async with AsyncConnectionPool(url, min_size=2, open=False, kwargs={"autocommit": True}) as pool:
            graph = build_graph(TEAM, server.settings(validation=False), AsyncPostgresSaver(pool))
            asks = [({"messages": [("user", f"I am {n}.")]}, {"configurable": {"thread_id": n}}) for n in range(60)]
            tasks = [asyncio.create_task(graph.ainvoke(*each)) for each in asks]
            while len(server.requests) < 60 and not any(task.done() for task in tasks):
                await asyncio.sleep(0.05)
            assert query(url, f"SELECT count(*), count(DISTINCT pid) {LOCKS}") == [(60, 1)]
            with pytest.raises(BusyError):
                await graph.ainvoke(*asks[0])
            tasks[0].cancel()
            released.append(True)
            await asyncio.wait(tasks)
    assert [task.result()["messages"][-1].text for task in tasks[1:]] == [f"I am {n}." for n in range(1, 60)]
    assert query(url, f"SELECT 1 {LOCKS}") == []


async def test_a_run_that_lost_its_lock_stores_nothing_more(url):
    def cut(request):
        query(url, f"SELECT pg_terminate_backend(pid, 5000) {LOCKS}")
        return "Too late."

    with ScriptedServer([cut, "In time."]) as server:
        async with AsyncPostgresSaver.from_conn_string(url) as saver:
            graph = build_graph(TEAM, server.settings(validation=False), saver)
            with pytest.raises(StorageError, match="lock in Postgres was lost"):
                await graph.ainvoke({"messages": [("user", "Who is there?")]}, THREAD)
            state = await graph.ainvoke(None, THREAD)
    assert [each.text for each in state["messages"]] == ["Who is there?", "In time."]


async def test_the_manuals_example(postgres_url, monkeypatch):  # noqa: F811
    example = {}
    exec("\n".join(blocks(ROOT / "docs/deployment.md")), example)
    with ScriptedServer({"desk": lambda request: f"Reply {request.turn}.", "critic": verdict()}) as server:
        monkeypatch.setenv("PLANGATE_BASE_URL", server.url)
        monkeypatch.setenv("PLANGATE_DATABASE_URL", postgres_url)
        assert [await example["ask"]("What now?", "t") for _ in range(2)] == ["Reply 0.", "Reply 1."]
    assert [run["result"] for run in Run.list()] == ["Reply 1.", "Reply 0."]
    assert not Path(".plangate/record.sqlite").exists()
