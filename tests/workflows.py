"""Builds workflow folders, and runs them as a new process would: loaded, compiled and connected afresh each time."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from textwrap import dedent

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from plangate import build_workflow, load_plan
from plangate.testing import call

THREAD = {"configurable": {"thread_id": "t"}}
PRELUDE = "import json, os, sqlite3, sys, time\nfrom pathlib import Path\nout = Path(os.environ['STEP_OUTPUT_DIR'])\n"
PROCESS = """
import sys, workflows, plangate
workflows.Flow().start(plangate.Settings(base_url=sys.argv[1], model="scripted"))
"""


class Flow:
    def __init__(self, *steps, root="flow", config=None, scripts=None, variables=None, **top):
        self.root, self.events = Path(root).resolve(), []
        self.run = self.root / "runs/iteration-1/default"
        if steps:
            self.plan(*steps, **top)
        if config:
            self.configure(config)
        if variables:
            self.write(
                "variables/variables.json", {"variables": [{"name": k, "value": v} for k, v in variables.items()]}
            )
        for id, code in (scripts or {}).items():
            self.script(id, code)

    def write(self, name, content):
        (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content))

    def plan(self, *steps, **top):
        self.write("planning/plan.json", {"steps": steps, **top})

    def configure(self, config, name="planning/step_config.json"):
        self.write(name, {"steps": [{"id": id, "agent_configs": each} for id, each in config.items()]})

    def script(self, id, code):
        self.write(f"learnings/{id}/main.py", PRELUDE + dedent(code))

    def sql(self, *statements):
        (self.root / "db").mkdir(exist_ok=True)
        with closing(sqlite3.connect(self.root / "db/db.sqlite")) as db, db:
            return [db.execute(each).fetchall() for each in statements][-1]

    def invoke(self, server, input, thread=THREAD, around_tool=(), **settings):
        settings = server.settings(**settings) if hasattr(server, "settings") else server
        with SqliteSaver.from_conn_string("checkpoints.sqlite") as saver:
            graph = build_workflow(load_plan(self.root), settings, saver, around_tool=around_tool)
            for event in graph.stream(input, thread, stream_mode="custom"):
                self.events.append(event)
            state = graph.get_state(thread)
        return state.values | {"asks": [each.value for each in state.interrupts]}

    def start(self, server, input=None, **options):
        return self.invoke(server, input or {}, **options)

    def resume(self, server, **options):
        return self.invoke(server, None, **options)

    def answer(self, server, answer, **options):
        return self.invoke(server, Command(resume=answer), **options)

    def spawn(self, server):
        code = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n{PROCESS}"
        return subprocess.Popen([sys.executable, "-c", code, server.url])

    def read(self, pattern):
        (path,) = self.run.glob(pattern)
        return json.loads(path.read_text()) if path.suffix == ".json" else path.read_text()

    def seen(self, type):
        return [event for event in self.events if event["type"] == type]

    @property
    def ended(self):
        return [each["step_id"] for each in self.seen("step_progress_updated") if each["status"] == "end"]


def talk(id, *items, **fields):
    items = [{"message": each} if isinstance(each, str) else each for each in items]
    return {"type": "message_sequence", "id": id, "description": f"Do {id}.", "items": items, **fields}


def script(id, **fields):
    return {"type": "regular", "id": id, **fields}


def routed(id, routes, *messages, **fields):
    routes = [each if "route_id" in each else {"route_id": each["id"], "sub_agent_step": each} for each in routes]
    step = talk(id, *messages, **fields)
    messages = step.pop("items")
    return step | {"type": "orchestrator", "messages": messages, "predefined_routes": routes}


def gate(name, **fields):
    return {"type": "prevalidation", "validation_schema": {"files": [{"path": name, "must_exist": True}]}, **fields}


def write(path, content="x"):
    return call("write_file", path=path, content=content if isinstance(content, str) else json.dumps(content))


def plan(*routes):
    steps = [{"id": f"s-{each}", "specialist": each, "task": "Work.", "check": "Done."} for each in routes]
    return call("write_plan", steps=steps, start=False)


def hand(route, instructions="Go.", tier=2, **more):
    task = {"task_id": "job", "instructions": instructions, "preferred_tier": tier, **more}
    return call("call_generic_agent", **task) if route == "generic" else call("call_sub_agent", route_id=route, **task)


def asked(server, agent):
    return [request for request in server.requests if request.agent == agent]


def results(request):
    return [each["content"] for each in request.messages if each["role"] == "tool"]


def batch(request):
    head, _, reports = request.last.partition("\n")
    assert head == "[AUTO-NOTIFICATION] SUB-AGENT COMPLETION BATCH"
    return json.loads(reports)
