"""Kills runs with SIGKILL at seeded random moments, resumes each in a new process, and compares it with a whole run.

Usage: python benchmarks/reliability/kills.py [--kills 200] [--seed 0] [--sabotage]

This process starts no thread, so it can fork the scripted server and each victim with plangate already imported.
The server and the victims append to one log, and all is judged from that.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import re
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections import Counter
from contextlib import AsyncExitStack, closing
from pathlib import Path

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.types import Command

from plangate import Agent, Settings, StepError, Team, build_graph, build_workflow, load_plan, tool
from plangate.testing import Reply, ScriptedServer, call, verdict

FORK = multiprocessing.get_context("fork")
KEYS = {"team": ["a", "a-gone", "b", "b-gone", "middle", "quick", "top"], "workflow": ["1", "2", "3", "deep", "near"]}
SCRIPT = """
import os, sqlite3, time
time.sleep(0.01)
with sqlite3.connect(os.environ["DB_PATH"]) as db:
    db.execute("INSERT INTO done VALUES ('script')")
"""


def log(folder, kind, **fields):
    with Path(folder, "log").open("a") as file:
        file.write(json.dumps({"kind": kind, **fields}) + "\n")


def read_log(folder):
    return [json.loads(line) for line in Path(folder, "log").read_text().splitlines()]


def sql(database, statement, *values):
    with closing(sqlite3.connect(database, timeout=30)) as db, db:
        return db.execute(statement, values).fetchall()


# The scripted agents. Each is a generator: it yields a reply, and is sent the texts that followed it.


def carefully(write, check):
    """Write. If the outcome is unknown, look, and write again only if it didn't happen."""
    while (yield write)[0].startswith("Outcome unknown") and "[0]" in (yield check)[0]:
        pass


def record(key, name="record"):
    yield from carefully(call(name, key=key), call("count", key=key))


def insert(key):
    write = call("update_store", sql=f"INSERT INTO done VALUES ('{key}')")
    yield from carefully(write, call("query_store", sql=f"SELECT count(*) FROM done WHERE key = '{key}'"))


def hand(route, task):
    return call("call_sub_agent", route_id=route, task_id=task, instructions=task, preferred_tier=2)


def step(specialist, **fields):
    return {"id": specialist, "specialist": specialist, "task": specialist, "check": "Done."} | fields


def summed(batch):
    reports = json.loads(batch[-1].partition("\n")[2])
    return " ".join(sorted(f"{each['status']}({each.get('result', '').partition(chr(10))[0]})" for each in reports))


def lead(task):
    steps = [step("quick"), step("manager"), step("closer", depends_on=["quick", "manager"])]
    found = summed((yield call("write_plan", steps=steps, start=True)))
    yield from record("top")
    yield f"Draft: {found}"
    yield f"Answer: {found}"


def manager(task):
    yield [hand("clerk", "a"), hand("clerk", "b")]
    yield from record("middle")
    yield summed((yield "Waiting."))


def clerk(task):
    yield hand("worker", task)
    yield summed((yield "Waiting."))


def worker(task):
    yield from record(task)
    yield from record(f"{task}-gone", "erase")
    yield f"did {task}"


def quick(task):
    yield from record("quick")
    yield "quick"


def closer(task):
    yield "closed"


def critic(task):
    yield verdict() if "Answer: " in task else verdict(False, "Say it properly.", "error")


def rows(task):
    said = yield "Ready."
    while True:
        yield from insert(said[-1].split()[1])
        said = yield "Labelled."


def router(task):
    plan = call("write_plan", steps=[step("near"), step("far")], start=False)
    yield [plan, hand("near", "near"), hand("far", "far")]
    yield summed((yield "Waiting."))


def near(task):
    yield from insert("near")
    yield "near"


def far(task):
    yield hand("deep", "deep")
    yield summed((yield "Waiting."))


def deep(task):
    yield from insert("deep")
    yield "deep"


AGENTS = {f.__name__: f for f in (lead, manager, clerk, worker, quick, closer, critic, rows, router, near, far, deep)}


def who(agent, task):
    """A conversation's name."""
    return (
        f"{agent} {task}"
        if agent in ("clerk", "worker")
        else f"critic {'Answer: ' in task}" * (agent == "critic") or agent
    )


def model(request):
    task, rounds = request.messages[1]["content"], []
    for message in request.messages[2:]:
        if message["role"] == "assistant":
            rounds.append([])
        elif rounds:
            rounds[-1].append(message["content"])
    log(request.headers["x-model-affinity"], "request", who=who(request.agent, task), turn=request.turn)
    agent = AGENTS[request.agent](task)
    reply = next(agent)
    for said in rounds:
        reply = agent.send(said)
    text, calls = (reply, []) if isinstance(reply, str) else ("", reply if isinstance(reply, list) else [reply])
    return Reply(text, calls, delay=random.uniform(0, 0.01))


def serve(pipe):
    with ScriptedServer(model, keep_bodies=False) as server:
        pipe.send(server.url)
        pipe.recv()
        pipe.send(server.refused + [str(each) for each in server._player.errors])
        os._exit(0)


# The two runs


def team(folder):
    database = folder / "db/db.sqlite"

    def record(key: str) -> str:
        """Add a row."""
        time.sleep(0.004)
        sql(database, "INSERT INTO done VALUES (?)", key)
        time.sleep(0.004)
        return "Done."

    @tool(effect="destructive")
    def erase(key: str) -> str:
        """Add a row, once a person agrees."""
        return record(key)

    @tool(effect="read")
    def count(key: str) -> str:
        """Count the rows."""
        return str(list(sql(database, "SELECT count(*) FROM done WHERE key = ?", key)[0]))

    below = {"lead": ["quick", "manager", "closer"], "manager": ["clerk"], "clerk": ["worker"]}
    first, *others = (
        Agent(name=name, tools=[record, erase, count], delegates=below.get(name, []))
        for name in ("lead", "quick", "manager", "closer", "clerk", "worker")
    )
    return Team(orchestrator=first, specialists=others, workspace=folder / "db")


def lay_out(folder):
    def talk(id, *items):
        return {"type": "message_sequence", "id": id, "description": f"Do {id}.", "items": items}

    def routed(id, *routes):
        routes = [{"route_id": each["id"], "sub_agent_step": each} for each in routes]
        return {"type": "orchestrator", "id": id, "description": f"Do {id}.", "predefined_routes": routes}

    each_row = {"type": "foreach", "source_sql": "VALUES (1), (2), (3)", "message": "Row {{.column1}}"}
    steps = [
        {"type": "regular", "id": "fill"},
        talk("rows", each_row),
        {"type": "human_input", "id": "ask", "question": "Go on?", "next_step_id": "router"},
        routed("router", talk("near"), routed("far", talk("deep"))),
    ]
    ids = "fill", "rows", "router", "near", "far", "deep"
    config = [{"id": id, "agent_configs": {"db_access": "read-write"}} for id in ids]
    files = {"planning/plan.json": json.dumps({"steps": steps}), "learnings/fill/main.py": SCRIPT, "log": ""}
    for name, text in (files | {"planning/step_config.json": json.dumps({"steps": config}), "db/note": ""}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    sql(folder / "db/db.sqlite", "CREATE TABLE done (key)")


async def finish(kind, folder, url, style):
    """What an app does on starting: go on with whatever is stored, and answer what is asked."""

    def name(call):
        return who(call.agent, call.scope.job.task)

    async def around_model(call, proceed):
        reply = await proceed(call)
        log(folder, "reply", who=who("critic", call.messages[0].text) if call.purpose == "critic" else name(call))
        return reply

    async def around_tool(call, proceed):
        if call.agent != "critic":
            log(folder, "tool", who=name(call))
        return await proceed(call)

    settings = Settings(base_url=url, model="scripted", home=folder / "home", _env_file=None)
    thread, file = {"configurable": {"thread_id": str(folder)}}, str(folder / "checkpoints.sqlite")
    async with AsyncExitStack() as exits:
        if style % 3:
            saver = await exits.enter_async_context(AsyncSqliteSaver.from_conn_string(file))
        else:
            saver = exits.enter_context(SqliteSaver.from_conn_string(file))
        build, what = (build_graph, team(folder)) if kind == "team" else (build_workflow, load_plan(folder))
        graph = build(what, settings, saver, around_model=[around_model], around_tool=[around_tool])

        async def stored():
            return await asyncio.to_thread(graph.get_state, thread)

        def answers(state):
            answer = {"decisions": [{"type": "approve"}]} if kind == "team" else "yes"
            return Command(resume={each.id: answer for each in state.interrupts[: 1 + style // 2 % 2]})

        state, input = await stored(), None
        if not state.created_at:
            input = {"messages": [("user", "Do it all.")]} if kind == "team" else {}
        elif state.interrupts and style % 2:
            input = answers(state)
        log(folder, "start")
        while True:
            try:
                async for event in graph.astream(input, thread, stream_mode="custom"):
                    if event.get("status") == "completed" and event["type"] == "agent":
                        log(folder, "finished", who=who(event["route_id"], event["task_id"]))
                    else:
                        log(folder, "event", type=event["type"])
            except StepError as error:
                # A script that was cut off after it wrote is left to a person, who here does as the error says.
                if not (undo := re.search(r"plangate (restore \S+)", str(error))):
                    raise
                log(folder, "restore")
                command = [sys.executable, "-m", "plangate", *undo[1].split(), "--yes"]
                env = os.environ | {"PLANGATE_HOME": str(settings.home)}
                subprocess.run(command, check=True, cwd=folder, env=env, stdout=subprocess.DEVNULL)
                input = None
                continue
            if not (state := await stored()).interrupts:
                break
            input = answers(state)
    values = state.values
    if kind == "team":
        result = [values["messages"][-1].text, values["validation"].approved, values["unplanned_handovers"]]
    else:
        result = {id: [each["status"], each["result"]] for id, each in values["steps"].items()}
    log(folder, "result", result=result, billed=values["usage"]["model_calls"])


def victim(kind, folder, url, style):
    try:
        asyncio.run(finish(kind, folder, url, style))
    except BaseException:
        log(folder, "error", text=traceback.format_exc()[-1500:])


def attempt(kind, folder, url, style, moment=None):
    """Run in a new process. Kill it `moment` = (lines of the log, then seconds) in, and say whether that landed."""
    process = FORK.Process(target=victim, args=(kind, folder, url, style))
    with (folder / "log").open() as lines:
        lines.read()
        process.start()
        seen, deadline = 0, time.monotonic() + 120
        while process.is_alive() and time.monotonic() < deadline and not (moment and seen >= moment[0]):
            seen += lines.read().count("\n")
            time.sleep(0.002)
        time.sleep(moment[1] if moment else 0)
    process.kill()
    process.join()
    if time.monotonic() > deadline:
        log(folder, "error", text="It hung.")
    ended = any(each["kind"] in ("result", "error") for each in read_log(folder))
    return process.exitcode == -signal.SIGKILL and not ended


def judge(kind, folder, expected, totals):
    """Everything that is wrong with one trial."""
    entries, asked, latest, answered, settled = read_log(folder), set(), {}, set(), set()
    for entry in entries:
        match entry:
            case {"kind": "request", "who": name, "turn": turn}:
                totals["model calls"] += 1
                if (name, turn) in asked:
                    totals[
                        "paid twice: reply had come, not yet stored" if name in answered else "paid twice: in flight"
                    ] += 1
                    if latest[name] != turn or name in settled:
                        yield f"{name}: call {turn} was paid for again, though it was not in flight"
                asked.add((name, turn))
                latest[name] = turn
                answered.discard(name)
                settled.discard(name)
            case {"kind": "reply", "who": name}:
                answered.add(name)
            case {"kind": "tool" | "finished", "who": name}:  # its last reply has had an effect
                settled.add(name)
            case {"kind": "restore"}:
                totals["scripts cut off after their write, undone with `plangate restore`"] += 1
            case {"kind": "error", "text": text}:
                yield text
            case {"kind": "result", "result": result, "billed": billed}:
                if result != expected:
                    yield f"the result differs: {result}"
                if billed != len(asked):
                    yield f"usage counts {billed} model calls, not {len(asked)}"
    if not any(each["kind"] == "result" for each in entries):
        yield "there is no result"
    keys = [key for (key,) in sql(folder / "db/db.sqlite", "SELECT key FROM done ORDER BY key")]
    if keys != KEYS[kind] + ["script"] * (kind == "workflow"):
        yield f"writes were repeated or lost: {keys}"


def soak(options, url, top):
    whole, totals, problems = {}, Counter(), []
    for kind in KEYS:
        lay_out(folder := top / kind)
        attempt(kind, folder, url, 0)
        entries = read_log(folder)
        whole[kind] = entries[-1].get("result"), len(entries)
        problems += [f"{kind}, not killed: {each}" for each in judge(kind, folder, whole[kind][0], Counter())]
    number = options.only or 0
    while totals["kills"] < options.kills and not (problems and options.sabotage) and all(r for r, _ in whole.values()):
        draw, kind = random.Random(f"{options.seed}/{number}"), "workflow" if number % 3 == 1 else "team"
        (expected, lines), kills = whole[kind], 0
        lay_out(folder := top / str(number))
        times = min(draw.choice([1, 1, 2, 3]), options.kills - totals["kills"])
        for _ in range(times):
            moment = draw.randint(1, lines // times), draw.uniform(0, 0.02)
            if not attempt(kind, folder, url, draw.randrange(12), moment):
                break
            kills += 1
            for file in folder.glob("checkpoints.sqlite*") if options.sabotage else ():
                file.is_dir() or file.unlink()
        else:
            attempt(kind, folder, url, draw.randrange(12))
        totals.update({"kills": kills, f"kills of the {kind}": kills, "runs": 1, "runs killed again": int(kills > 1)})
        for problem in judge(kind, folder, expected, totals):
            problems.append(f"trial {number} ({kind}): {problem}")
        number += 1
    return totals, problems


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", type=int, help="the trial to begin with")
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the runs")
    parser.add_argument(
        "--sabotage", action="store_true", help="lose the checkpoints at each kill: the checks must fail"
    )
    options = parser.parse_args()
    ours, theirs = FORK.Pipe()
    (server := FORK.Process(target=serve, args=(theirs,), daemon=True)).start()
    url = ours.recv()
    build_graph(team(Path()), Settings(base_url=url, model="scripted", _env_file=None))  # for its lazy imports
    assert threading.active_count() == 1
    with tempfile.TemporaryDirectory() as top:
        totals, problems = soak(options, url, (options.keep or Path(top)).resolve())
    ours.send("stop")
    problems += ours.recv()
    server.join()
    print(json.dumps(dict(sorted(totals.items())) | {"problems": problems}, indent=1))
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
