"""Times each feature at a usual size and at ten times that. The model is scripted, with no latency."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from plangate import Agent, Settings, Team, build_graph, build_workflow, load_plan, stream_events, tool
from plangate.testing import Reply, ScriptedServer, call
from plangate.viewer import export
from plangate.workspace import Snapshots

COMMAND = Path(sys.executable).with_name("plangate")
THREAD = {"configurable": {"thread_id": "t"}}


def respond(request):
    """The user's message is the number of items to plan, or `hold` for a specialist that takes its time."""
    if request.agent != "lead":
        if "hold" in request.last:
            return Reply("Done.", delay=600)
        return call("lookup", key="k") if request.agent.startswith("s") and not request.turn else "A report. " * 20
    if not (request.last.isdigit() or request.last == "hold"):
        return "An answer. " * 20
    items = ["hold"] if request.last == "hold" else [str(n) for n in range(int(request.last))]
    step = {"id": "a", "specialist": "s0", "task": "Look {item} up.", "check": "Found.", "for_each": items}
    return call("write_plan", steps=[step], start=True)


def settings():
    return Settings(base_url=options.endpoint, validation=False, context_tokens=10**7, _env_file=None)


def team(size=1):
    def own_tool():
        @tool(effect="read")
        async def lookup(key: str) -> str:
            """Look one record up."""
            return "A record. " * 20

        return lookup

    specialists = [Agent(name=f"s{n}", tools=[own_tool()]) for n in range(size)]
    return Team(orchestrator=Agent(name="lead", delegates=[each.name for each in specialists]), specialists=specialists)


@contextmanager
def clock():
    started, seconds = time.perf_counter(), []
    yield seconds
    seconds.append(f"{time.perf_counter() - started:.2f} s")


def best_of(*argv):
    times = []
    for _ in range(7):
        with clock() as taken:
            subprocess.run(argv, check=True, capture_output=True, env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""})
        times += taken
    return min(times)


def write_plan(steps):
    Path("planning").mkdir()
    Path("planning/plan.json").write_text(json.dumps({"steps": steps}))


def steps(size):
    return [{"type": "message_sequence", "id": f"step{n}", "description": "Work.", "items": []} for n in range(size)]


def check(size):
    """`plangate check`, steps"""
    write_plan([step | {"context_output": "out.json"} for step in steps(size)])
    return best_of(COMMAND, "check", ".")


def workflow(size):
    """build and run a workflow, steps"""
    write_plan(steps(size))
    with SqliteSaver.from_conn_string("checkpoints") as saver, clock() as taken:
        build_workflow(load_plan("."), settings(), saver).invoke({}, THREAD)
    return taken[0]


def build(size):
    """`build_graph`, specialists with a tool each"""
    members = team(size)
    with clock() as taken:
        build_graph(members, settings())
    return taken[0]


def planned(size, run):
    async def main():
        async with AsyncSqliteSaver.from_conn_string("checkpoints") as saver:
            graph = build_graph(team(), settings(), saver)
            with clock() as taken:
                await run(graph, {"messages": [("user", str(size))]})
        return taken[0]

    return asyncio.run(main())


def plan(size):
    """`ainvoke`, items of a plan (2 model calls each)"""
    return planned(size, lambda graph, request: graph.ainvoke(request, THREAD))


def streamed(size):
    """the same through `stream_events`, with every token"""

    async def run(graph, request):
        async for _ in stream_events(graph, request, THREAD):
            pass

    return planned(size, run)


def sync(size):
    """the same through `invoke` and `SqliteSaver`"""
    with SqliteSaver.from_conn_string("checkpoints") as saver:
        graph = build_graph(team(), settings(), saver)
        with clock() as taken:
            graph.invoke({"messages": [("user", str(size))]}, THREAD)
    return taken[0]


def viewer(size):
    """export the viewer's page, calls"""
    plan(size // 3)
    with clock() as taken:
        export(Path("run.html"))
    return taken[0]


def reopen(size):
    """the first turn on a stored thread, its turns"""
    for turns in size, 1:
        with SqliteSaver.from_conn_string("checkpoints") as saver, clock() as taken:
            graph = build_graph(team(), settings(), saver)
            for _ in range(turns):
                graph.invoke({"messages": [("user", "A question?")]}, THREAD)
    return taken[0]


def snapshot(size):
    """a snapshot with one file changed, files"""
    for n in range(size):
        Path(f"work/{n % 100}").mkdir(parents=True, exist_ok=True)
        Path(f"work/{n % 100}/{n}.txt").write_text(f"File {n}. " * 100)
    time.sleep(3)  # files this young are read again, as their times can't show a change
    snapshots = Snapshots(Path("home").absolute(), [Path("work")])
    snapshots.take("first")
    Path("work/0/0.txt").write_text("Changed.")
    with clock() as taken:
        snapshots.take("second")
    return taken[0]


def gate(size):
    """a script step whose gate checks every row, MB of JSON"""
    rule = {"file_name": "out.json", "json_checks": [{"path": "$[*].id", "value_type": "number", "min_value": 0}]}
    write_plan([{"type": "regular", "id": "make", "description": "", "validation_schema": {"files": [rule]}}])
    Path("learnings/make").mkdir(parents=True)
    rows = f'[{{"id": n, "text": "x" * 74}} for n in range({size * 10_000})]'
    Path("learnings/make/main.py").write_text(f"import json\nopen('../out.json', 'w').write(json.dumps({rows}))")
    graph = build_workflow(load_plan("."), settings())
    with clock() as taken:
        graph.invoke({})
    return taken[0]


def memory(size):
    """Python's memory, conversations open with a specialist at work"""

    async def main():
        async with AsyncSqliteSaver.from_conn_string("checkpoints") as saver:
            waiting = asyncio.Semaphore(0)

            async def counted(call, proceed):
                if call.agent == "s0":
                    waiting.release()
                return await proceed(call)

            graph, request = build_graph(team(), settings(), saver, around_model=[counted]), {"messages": ["hold"]}
            tracemalloc.start()
            runs = [
                asyncio.create_task(graph.ainvoke(request, {"configurable": {"thread_id": n}})) for n in range(size)
            ]
            for _ in runs:
                await waiting.acquire()
            await asyncio.sleep(1)
            used = tracemalloc.get_traced_memory()[0]
            tracemalloc.stop()
            for run in runs:
                run.cancel()
            await asyncio.wait(runs)
        return f"{used / 1e6:.0f} MB"

    return asyncio.run(main())


FEATURES = {check: 20, workflow: 20, build: 10, plan: 50, streamed: 50, sync: 50, viewer: 500, reopen: 100}
FEATURES |= {snapshot: 1000, gate: 1, memory: 20}


def main(names):
    if not names:
        print(f"`import plangate`: {best_of(sys.executable, '-c', 'import plangate')}")
        print(f"`plangate --help`: {best_of(COMMAND, '--help')}")
        print(f"importing `build_graph`: {best_of(sys.executable, '-c', 'from plangate import build_graph')}\n")
    print("| feature, and what its size counts | size | | size | |\n|---|---|---|---|---|")
    for feature, usual in FEATURES.items():
        if feature.__name__ in names or not names:
            cells = []
            for size in usual, usual, 10 * usual:  # the first pays for lazy imports
                with tempfile.TemporaryDirectory() as folder:
                    os.chdir(folder)
                    cells += [f"{size:,}", feature(size)]
                    os.chdir("/")
            print(f"| {feature.__doc__} | {' | '.join(cells[2:])} |", flush=True)


if __name__ == "__main__":
    known, parser = [each.__name__ for each in FEATURES], argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=known, nargs="+", default=[])
    parser.add_argument("--endpoint", help=argparse.SUPPRESS)
    if (options := parser.parse_args()).endpoint:
        main(options.only)
    else:  # the endpoint stays in this process, so that its work is not measured
        with ScriptedServer(respond, keep_bodies=False, check_history=False) as server:
            subprocess.run([sys.executable, *sys.argv, "--endpoint", server.url], check=True)
