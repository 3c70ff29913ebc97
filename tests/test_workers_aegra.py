"""An unchanged graph on two Aegra workers, with a real Postgres and Redis. Each worker has a home of its own."""

import asyncio
import json
import os
import re
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from langgraph_sdk import get_client
from postgres import postgres_url  # noqa: F401

from plangate import Run
from plangate.testing import Reply, ScriptedServer, call, verdict

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(600)]
PROGRAMS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "plangate-ci/workers/bin")
APP = '''
import os
from plangate import Agent, Team, build_graph

def book(entry: str) -> str:
    """Make an entry."""
    with open("../books", "a") as file:
        print(entry, file=file)
    return f"Booked {entry} in process {os.getpid()}."

lead, clerk = Agent(name="lead", delegates=["clerk"]), Agent(name="clerk", tools=[book])
graph = build_graph(Team(orchestrator=lead, specialists=[clerk]))
'''


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.1)


@pytest.fixture
def start_workers(postgres_url):  # noqa: F811
    if not (PROGRAMS / "redis-server").exists():
        pytest.fail("Aegra and Redis are not installed: run .ci/setup-workers.sh")

    def start(folder, program, *args, env=None):
        log = running.enter_context(Path(folder, f"{program}.log").open("w"))  # noqa: SIM115
        command = [PROGRAMS / program, *map(str, args)]
        process = running.enter_context(subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log))
        running.callback(process.kill)
        return process

    async def worker(name, server):
        Path(name).mkdir()
        Path(name, "app.py").write_text(APP)
        Path(name, "aegra.json").write_text(json.dumps({"graphs": {"team": "./app.py:graph"}}))
        env = {"DATABASE_URL": postgres_url, "PLANGATE_DATABASE_URL": postgres_url, "PLANGATE_BASE_URL": server.url}
        env |= {"REDIS_BROKER_ENABLED": "true", "REDIS_URL": f"redis://127.0.0.1:{redis}", "LOG_LEVEL": "WARNING"}
        env |= {"WORKER_COUNT": "1", "N_JOBS_PER_WORKER": "100", "REAPER_INTERVAL_SECONDS": "2"}
        process = start(name, "uvicorn", "aegra_api.main:app", "--port", port := free_port(), env=env)
        client = get_client(url=f"http://127.0.0.1:{port}", api_key=None, timeout=500)
        while True:
            assert process.poll() is None, Path(name, "uvicorn.log").read_text()
            try:
                await client.assistants.search()
                return process, client
            except httpx.TransportError:
                await asyncio.sleep(0.5)

    async def both(server):
        return [await worker(name, server) for name in ("one", "two")]

    with ExitStack() as running:
        start(".", "redis-server", "--bind", "127.0.0.1", "--port", redis := free_port(), "--save", "")
        yield both


async def test_200_conversations_at_once_and_then_a_killed_worker(start_workers, postgres_url):  # noqa: F811
    crowd, killed = set(), []

    def model(request):
        task = request.messages[1]["content"]
        if request.agent == "critic":
            return verdict()
        if request.agent == "clerk":
            entry = re.search(r"<.*?>", task)[0]
            if not request.turn:
                return call("book", entry=entry)
            return Reply(request.last, when=lambda: entry != "<slow>" or killed)
        if request.turn:
            return " ".join(re.findall(r"Booked <.*?> in process \d+", request.last))
        step = {"id": "s", "specialist": "clerk", "task": "Book {item}.", "check": "Ok.", "for_each": task.split()}
        crowd.add(task)
        return Reply("", [call("write_plan", steps=[step], start=True)], when=lambda: len(crowd) >= 200)

    async def begin(client, text):
        thread = (await client.threads.create())["thread_id"]
        run = await client.runs.create(thread, "team", input={"messages": [{"role": "user", "content": text}]})
        return thread, run["run_id"]

    async def end(client, thread, run):
        await client.runs.join(thread, run)
        assert (await client.runs.get(thread, run))["status"] == "success"
        return (await client.threads.get_state(thread))["values"]

    def marks(text):
        return set(re.findall(r"<(c\d+)>", text))

    with ScriptedServer(model) as server:
        workers = await start_workers(server)
        clients = [client for _, client in workers]

        runs = [await begin(clients[n % 2], f"<c{n}>") for n in range(200)]
        states = [await end(clients[n % 2 - 1], *each) for n, each in enumerate(runs)]
        owners = {thread: f"c{n}" for n, (thread, _) in enumerate(runs)}
        for (thread, _), state in zip(runs, states, strict=True):
            assert marks(json.dumps(state)) == marks(state["messages"][-1]["content"]) == {owners[thread]}
            assert state["validation"]["approved"]
        assert len(server.requests) == 200 * 5
        assert all(marks(each.raw.decode()) == {owners[each.headers["X-Model-Affinity"]]} for each in server.requests)
        assert {int(each["messages"][-1]["content"].split()[-1]) for each in states} == {
            each.pid for each, _ in workers
        }
        assert sorted(Path("books").read_text().split()) == sorted(f"<{each}>" for each in owners.values())
        assert [each["status"] for each in Run.list(database_url=postgres_url, limit=300)] == ["completed"] * 200

        thread, run = await begin(clients[0], "<quick> <slow>")
        await until(lambda: len(server.requests) == 1005)
        await asyncio.sleep(1)  # for the quick child's last checkpoint
        pid = int(server.requests[-1].last.split()[-1].rstrip("."))
        (victim, _), (_, survivor) = sorted(workers, key=lambda each: each[0].pid != pid)
        victim.kill()
        victim.wait()
        killed.append(True)
        state = await end(survivor, thread, run)

    assert [each["type"] for each in state["messages"]] == ["human", "ai", "tool", "human", "ai"]
    booked = re.findall(rf"Booked (<\w+>) in process {pid}\b", state["messages"][-1]["content"])
    assert sorted(booked) == ["<quick>", "<slow>"]  # they start together, so either may be reported first
    assert sorted(Path("books").read_text().split()[200:]) == ["<quick>", "<slow>"]
    assert [each.agent for each in server.requests[1005:]] == ["clerk", "lead", "critic"]
    assert [each["status"] for each in Run.list(database_url=postgres_url, thread=thread)] == ["completed"]
