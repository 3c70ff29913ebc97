"""Tries each limit at its value, where nothing may be refused, and just past it. Prints the table of the docs.

Usage: python benchmarks/reliability/limits.py [--quick] [WORD ...]

Each try is a forked process with 2 GB of memory and 120 s. A time limit is tried only past its value.
"""

# ruff: noqa: E501 (the table has a limit a line)
import argparse
import asyncio
import json
import multiprocessing
import os
import re
import resource
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from plangate import Agent, PlangateError, Team, ToolError, build_graph, build_workflow, load_plan, tool
from plangate.knowledge import convert
from plangate.testing import Fault, Reply, ScriptedServer, call, verdict
from plangate.workspace import Snapshots, Workspace, read_rows

MEMORY, SECONDS, MB = 2 * 2**30, 120, 1_000_000
THREAD = {"configurable": {"thread_id": "t"}}
NEVER = Reply("Too late.", delay=600)


@dataclass
class Limit:
    name: str
    value: Any
    past: str  # what happens, in words
    sign: str  # and a pattern that shows it
    run: Any  # takes a size, and returns or raises what was said
    slow: bool = False

    @property
    def shown(self):
        return self.value if isinstance(self.value, str) else f"{self.value:,}"

    @property
    def sizes(self):
        return [None] if isinstance(self.value, str) else [self.value, self.value + 1]


def turn(script, *tools, team=None, lead=None, **settings):
    """All that a turn said."""

    @tool(effect="read")
    async def text(size: int) -> str:
        """Some text."""
        return "x" * (size - 1) + "z"

    shared = {"tools": [text, *tools], "delegates": ["a"]}
    first = Agent(name="lead", **shared | (lead or {}))
    members = Team(orchestrator=first, specialists=[Agent(name="a", **shared)], **team or {})
    with ScriptedServer(script, keep_bodies=False) as server:
        graph = build_graph(members, server.settings(**{"validation": False, "retry_delay": 0} | settings))
        state = graph.invoke({"messages": [("user", "Go.")]})
    wholes = [f"kept to {each.artifact['whole'][-1]}" for each in state["messages"] if getattr(each, "artifact", None)]
    return "\n".join([*(each.text for each in state["messages"]), *wholes, str(state["validation"])])


def first(times, step, then="Done."):
    """The step so many times, given its number, and then another."""
    numbers = count(1)
    return lambda _: (step(n) if callable(step) else step) if (n := next(numbers)) <= times else then


def fresh(number, **usage):
    return Reply(calls=[call("text", size=number)], **usage)


def used(tokens):
    return [fresh(1, usage={"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens}), "Done."]


def planned(steps=1, items=0, start=True, task="Go."):
    each = {"specialist": "a", "task": task, "check": "Done.", "for_each": [str(n) for n in range(items)]}
    return call("write_plan", steps=[{"id": str(n), **each} for n in range(steps)], start=start)


def child(script, items=0, **settings):
    return turn({"lead": first(1, planned(items=items)), "a": script}, **settings)


def in_turn(steps):
    return first(len(steps), lambda n: steps[n - 1])


def nested(depth):
    hand = call("call_sub_agent", route_id="a", task_id="x", instructions="Go.", preferred_tier=1)
    levels, said = count(2), []

    def script(request):
        said.append(request.last)
        return hand if not request.turn and next(levels) <= depth else "Done."

    child(script)
    return str(said)


def at_once(children):
    started = []
    child(lambda _: started.append(time.monotonic()) or Reply("Done.", delay=2), children)
    return "queued" if started[-1] - started[0] >= 2 else ""


def workflow(*steps, files=None, script=None, answers=0, **top):
    given = {"planning/plan.json": {"steps": steps, **top}, "learnings/s/main.py": ""} | (files or {})
    for name, content in given.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content if isinstance(content, str) else json.dumps(content))
    plan = load_plan(".")
    if script is None:
        return ""
    with ScriptedServer(script, keep_bodies=False) as server:
        graph = build_workflow(plan, server.settings(), InMemorySaver())
        graph.invoke({}, THREAD)
        for _ in range(answers):
            graph.invoke(Command(resume="more"), THREAD)
    return ""


def talk(id="a", **fields):
    return {"type": "message_sequence", "id": id, "description": "Go.", "items": [], **fields}


def gate(files=1, checks=0, path="$.a"):
    rule = {"must_exist": True, "json_checks": [{"path": path, "must_exist": True}] * checks}
    return {"validation_schema": {"files": [{"file_name": f"{n}.json", **rule} for n in range(files)]}}


def gated(size):
    code = f"import os; open(os.environ['STEP_OUTPUT_DIR'] + '/0.json', 'w').write('{{\"a\": 1}}'.ljust({size}))"
    return workflow({"type": "regular", "id": "s", **gate(checks=1)}, files={"learnings/s/main.py": code}, script="")


def inputs(files, size):
    names, seen = [f"{n}.txt" for n in range(files)], []
    writes = [
        call("write_file", path=name, content="x" * (size // files + (n < size % files)))
        for n, name in enumerate(names)
    ]
    script = {"a": first(1, writes), "b": lambda request: seen.append(request.last) or "Done."}
    workflow(talk(context_output=", ".join(names)), talk("b", context_dependencies=names), script=script)
    return str(seen)


def parallel(size):
    item = {"type": "scripted", "max_parallel": size, "scripted_steps": [{"step_id": "s"}]}
    return workflow(talk(items=[item]), orphan_steps=[{"type": "regular", "id": "s"}])


def asking(times):
    step = {"type": "human_input", "id": "q", "question": "More?", "response_type": "multiple_choice"}
    return workflow(step | {"options": ["more", "stop"], "option_routes": {"0": "q"}}, script="", answers=times)


def routing(_):
    routes = [{"route_id": "again", "next_step_id": "a"}, {"route_id": "stop", "next_step_id": "end"}]
    step = {"type": "routing", "id": "r", "routing_question": "Again?", "routes": routes, "default_route_id": "again"}
    return workflow(talk(), step, script="Done.")


def filled(name, size, start=""):
    with Path(name).open("w") as file:
        file.write(start.ljust(min(size, 30 * MB)))
        file.truncate(size)
    return Path(name).resolve()


def space(method, *args, **options):
    return asyncio.run(getattr(Workspace(Path.cwd()), method)(*args, **options))


def database():
    with closing(sqlite3.connect("db.sqlite")) as db:
        db.execute("CREATE TABLE t (a)")
    return Path("db.sqlite").resolve()


def rows(limit, value="1"):
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT {limit})"
    return len(read_rows(database(), f"{numbers} SELECT {value} AS v FROM n"))


def snapshot(_):
    Path("files").mkdir()
    filled("files/big", 10**10 + 1)
    return Snapshots(Path("home").resolve(), [Path("files").resolve()]).take("x")


def locked_snapshot(_):
    with closing(sqlite3.connect(database(), isolation_level=None)) as db:
        db.execute("BEGIN EXCLUSIVE")
        return Snapshots(Path("home").resolve(), [Path.cwd()], [Path("home").resolve()]).take("x")


def skill(name=1, description=1):
    Path("skills/s").mkdir(parents=True)
    Path("skills/s/SKILL.md").write_text(f"---\nname: {'n' * name}\ndescription: {'d' * description}\n---\nText.")
    return turn("Done.", lead={"skills": ["skills"]})


def silent_server(_):
    servers = {"mute": {"command": sys.executable, "args": ["-c", "import sys; sys.stdin.read()"]}}
    return turn("Done.", team={"mcp_servers": servers}, lead={"servers": ["mute"]})


def judged(critic):
    return turn({"lead": "A claim.", "critic": critic}, validation=True)


def cited(files):
    """The last file is invented."""
    Path("docs").mkdir()
    Path("docs/terms.md").write_text("Invoices are due.")
    reply = "Due [terms.md]. " * (files - 1) + "Due [invented.md]."
    return turn({"lead": reply, "critic": verdict()}, team={"knowledge": "docs"}, validation=True)


def nest(depth):
    return json.loads("[" * depth + "]" * depth)


PARTIAL, REFUSED, ERROR, TOLD = (
    "a partial report",
    "refused on loading",
    "the run stops, and can resume",
    "the model is told",
)
ROOMY, VARIABLES = {"context_tokens": 10**9}, "variables/variables.json"
PRICED = {"max_run_cost": 1, "prices": {"scripted": {"input": 1, "output": 1}}}
# fmt: off
LIMITS = [
    Limit("Model calls in a turn (`max_turn_calls`)", 200, PARTIAL, "max_turn_calls", lambda n: turn(first(n - 1, fresh))),
    Limit("Model calls of a child (`max_child_calls`)", 100, PARTIAL, "max_child_calls", lambda n: child(first(n - 1, fresh))),
    Limit("Tokens in a turn (`max_turn_tokens`)", 20_000_000, PARTIAL, "max_turn_tokens", lambda n: turn(in_turn(used(n - 1)), **ROOMY)),
    Limit("Tokens of a child (`max_child_tokens`)", 10_000_000, PARTIAL, "max_child_tokens", lambda n: child(in_turn(used(n - 1)), **ROOMY)),
    Limit("Time of a turn (`max_turn_seconds`)", "12 h, set to 1 s", PARTIAL, "max_turn_seconds", lambda _: turn(NEVER, max_turn_seconds=1)),
    Limit("Time of a child (`max_child_seconds`)", "2 h, set to 1 s", PARTIAL, "max_child_seconds", lambda _: child(NEVER, max_child_seconds=1)),
    Limit("Tokens in a run (`max_run_tokens`)", "none, set to 1,000", ERROR, "MAX_RUN_TOKENS", lambda _: turn(in_turn(used(1001)), max_run_tokens=1000)),
    Limit("Cost of a run (`max_run_cost`)", "none, set to 1", ERROR, "MAX_RUN_COST", lambda _: turn(in_turn(used(MB + 1)), **PRICED, **ROOMY)),
    Limit("Silence of the endpoint (`timeout`)", "180 s, set to 0.2 s", f"retried; then {ERROR}", "(?i)timeout", lambda _: turn(Fault("stall"), timeout=0.2)),
    Limit("Retries of a model call (`max_retries`)", 4, ERROR, "Scripted fault", lambda n: turn(first(n, Fault(500)))),
    Limit("`Retry-After`", "120 s", ERROR, "pause of 121 s", lambda _: turn(Fault(429, retry_after=121))),
    Limit("Tokens of history before a summary (80% of `context_tokens`)", "102,400", "summarised", "(?i)summary", lambda _: turn(in_turn([*used(102_401), "Done."]))),
    Limit("Broken replies in a row", 3, PARTIAL, "replies in a row", lambda n: turn(first(n, Reply("")))),
    Limit("Repeats of a round of calls, with the same results", 5, PARTIAL, "kept repeating", lambda n: turn(first(n + 1, fresh(1)))),
    Limit("Repairs of a reply", 3, "returned as unapproved", "approved=False", lambda n: judged(first(n, verdict(False, "No.", "error"), verdict()))),
    Limit("Calls of the critic for one verdict", 6, "returned as not validated", "gave no verdict", lambda n: judged(first(n - 1, call("x"), verdict()))),
    Limit("Citations of a reply checked in code", 50, "the rest are left to the critic", "approved=True", cited),
    Limit("Rounds of children", 64, PARTIAL, "64 rounds", lambda n: turn({"lead": first(n, lambda i: planned(task=f"{i}.")), "a": "Done."})),
    Limit("Depth of children (`max_depth`)", 3, "no handover tool", "no tool 'call_sub_agent'", nested),
    Limit("Children at once (`max_fan_out`)", 8, "the rest queue", "queued", at_once, slow=True),
    Limit("Steps in an orchestrator's plan", 100, TOLD, "limit is 100", lambda n: turn([planned(n, start=False), "Done."])),
    Limit("Executions in that plan", 2000, TOLD, "limit is 2000", lambda n: turn([planned(items=n, start=False), "Done."])),
    Limit("Characters of a tool result shown at once", 24_300, "paged", "To read on", lambda n: turn([fresh(n), "Done."])),
    Limit("Characters of a tool result kept", 100 * MB, "the rest is dropped", "kept to x", lambda n: turn([fresh(n), "Done."]), slow=True),
    Limit("Start of an MCP server", "60 s", "an error that names it", "'mute'.*60", silent_server, slow=True),
    Limit("Bytes of a team file", MB, REFUSED, "1,000,000 bytes", lambda n: Team.load(filled("team.yaml", n, "orchestrator: {name: a}\n"))),
    Limit("Characters of a skill's name", 64, REFUSED, "should match", lambda n: skill(name=n)),
    Limit("Characters of a skill's description", 1024, REFUSED, "at most 1024", lambda n: skill(description=n)),
    Limit("Characters of a path", 4096, TOLD, "at most 4096", lambda n: space("list_files", "./".ljust(n, "/"))),
    Limit("Bytes of a file to read", 20 * MB, TOLD, "over 20,000,000", lambda n: space("read_file", filled("f", n).name)),
    Limit("Bytes of a file to write", 20 * MB, TOLD, "over 20,000,000", lambda n: space("write_file", "f", "x" * n)),
    Limit("Characters of a search pattern", 1000, TOLD, "at most 1,000", lambda n: space("search_files", "x" * n)),
    Limit("Time of a search", "5 s", TOLD, "over 5 s", lambda _: filled("f", 99, "a" * 98) and space("search_files", "(a|aa)+$"), slow=True),
    Limit("Time of a command or script (`command_timeout`)", "600 s, set to 1 s", "its processes are ended", "time limit", lambda _: space("run", "sleep 9", timeout=1)),
    Limit("Bytes that it prints", 100 * MB, "its processes are ended", "ended after printing", lambda n: space("run", f"yes | head -c {n}", timeout=99), slow=True),
    Limit("Time of a SQL statement", "30 s", TOLD, "over 30 s", lambda _: rows(-1, "count(*)"), slow=True),
    Limit("Bytes of a SQL value", 20 * MB, TOLD, "too big", lambda n: rows(1, f"zeroblob({n})")),
    Limit("Rows of a `foreach`", 100_000, "the step fails", "over 100,000 rows", rows),
    Limit("Bytes of those rows", 100 * MB, "the step fails", "100,000,000 bytes", lambda n: rows(10, f"zeroblob({n // 10} + (i = 1) * {n % 10})")),
    Limit("A file in a snapshot", "10 GB", "no snapshot, so no write", "over 10,000,000,000", snapshot),
    Limit("A snapshot's wait for a locked database", "30 s", "no snapshot, so no write", "locked for 30 s", locked_snapshot, slow=True),
    Limit("Bytes of a text document in the knowledge", 20 * MB, "skipped, with a warning", "more than 20 MB", lambda n: len([*convert.sections(filled("a.txt", n))])),
    Limit("A PDF or Word document", "200 MB", "skipped, with a warning", "more than 200 MB", lambda _: convert.sections(filled("a.pdf", 200 * MB + 1))),
    Limit("Bytes of a workflow's JSON file", 5 * 2**20, REFUSED, "5 MiB", lambda n: workflow(talk(), files={VARIABLES: "{}".ljust(n)})),
    Limit("Levels of nesting inside its top object", 40, REFUSED, "40 levels", lambda n: workflow(talk(), notes=nest(n))),
    Limit("Steps in a workflow", 5000, REFUSED, "5000 steps", lambda n: workflow(*(talk(f"a{i}") for i in range(n))), slow=True),
    Limit("Variable groups", 200, REFUSED, "200 groups", lambda n: workflow(talk(), files={VARIABLES: {"groups": [{"name": f"g{i}"} for i in range(n)]}})),
    Limit("Characters of a step's id", 120, REFUSED, "120", lambda n: workflow(talk("a" * n))),
    Limit("Bytes of an output's name", 255, REFUSED, "255", lambda n: workflow(talk(context_output="a" * n))),
    Limit("Scripts at once (`max_parallel`)", 8, REFUSED, "equal to 8", parallel),
    Limit("Files in a gate", 20, REFUSED, "20 files", lambda n: workflow(talk(**gate(n)))),
    Limit("Checks of one file", 100, REFUSED, "100 checks", lambda n: workflow(talk(**gate(checks=n)))),
    Limit("Characters of a JSONPath", 500, REFUSED, "500 characters", lambda n: workflow(talk(**gate(checks=1, path="$.".ljust(n, "a"))))),
    Limit("Problems listed for a plan", 1000, "the list says that it is cut", "first 1000", lambda n: workflow(*(talk(f"a{i}", title=1) for i in range(n)))),
    Limit("Bytes of JSON that a gate reads", 10 * 2**20, "the gate fails", "reads at most", gated),
    Limit("Bytes of an input shown to a step", 32_000, "given by path", "too large to show", lambda n: inputs(1, n)),
    Limit("Bytes of all its inputs", 96_000, "given by path", "too large to show", lambda n: inputs(4, n)),
    Limit("Model calls for a step's item (`max_turns`)", 500, "the step fails", "500 model calls", lambda n: workflow(talk(), script=first(n - 1, lambda i: call(f"x{i}"))), slow=True),
    Limit("Jumps along one edge", "5", "the step fails", "5 times", lambda _: workflow(talk(), talk("b", next_step_id="a"), script="Done.")),
    Limit("Picks of one route", "2", "the step fails", "2 times", routing),
    Limit("Jumps that a person chooses", 25, "the step fails", "25 times", asking),
]
# fmt: on


def capped(limit, size, folder, pipe):
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    os.chdir(folder)
    started, refused = time.monotonic(), False
    try:
        said = str(limit.run(size))
    except (PlangateError, ToolError, OSError, ValueError) as error:
        said, refused = f"{error} {getattr(error, 'problems', '')}", True
    seconds, megabytes = time.monotonic() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    pipe.send((bool(re.search(limit.sign, said)), refused, said[-400:], seconds, megabytes))


def attempt(limit, size):
    ours, theirs = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(target=capped, args=(limit, size, folder, theirs))
        process.start()
        theirs.close()
        try:
            return ours.recv() if ours.poll(SECONDS) else (None, True, "It ran out of time.", 0, 0)
        except EOFError:
            return None, True, "It crashed.", 0, 0
        finally:
            process.kill()
            process.join()


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--quick", action="store_true", help="leave out those that take seconds")
    parser.add_argument("words", nargs="*", help="only limits with one of these in their name")
    options, problems = parser.parse_args(), []
    print("| limit | value | past it | s | peak MB |\n|---|--:|---|--:|--:|")
    for limit in LIMITS:
        if (options.quick and limit.slow) or not any(word in limit.name for word in options.words or [""]):
            continue
        *within, (shown, _, said, seconds, megabytes) = (attempt(limit, size) for size in limit.sizes)
        problems += [f"{limit.name}, past it: {said}"] * (not shown)
        for shown, refused, said, *_ in within:
            if shown is not False or (refused and "Problems" not in limit.name):
                problems.append(f"{limit.name}, at its value: {said}")
        print(f"| {limit.name} | {limit.shown} | {limit.past} | {seconds:.1f} | {megabytes} |", flush=True)
    return "\n".join(problems) or None


if __name__ == "__main__":
    sys.exit(main())
