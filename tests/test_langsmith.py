"""Tracing, in a process of its own as users switch it on, against a collector on loopback."""

import email
import json
import os
import subprocess
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from plangate.testing import Fault, Reply, ScriptedServer, call, verdict

KEY = "sk-not-a-real-key-0123456789"
APP = """
import os
from langchain_core.tracers.langchain import get_client
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from plangate import Agent, Team, build_graph, tool

@tool(effect="read")
def environment() -> str:
    "Show the settings."
    return os.environ["PLANGATE_API_KEY"]

team = Team(
    orchestrator=Agent(name="lead", delegates=["first", "second"]),
    specialists=[Agent(name="first", tools=[environment]), Agent(name="second")],
)
ask = {"messages": [("user", "What does the ledger say?")]}
build_graph(team, checkpointer=InMemorySaver()).invoke(ask, {"configurable": {"thread_id": "alone"}})
outer = StateGraph(MessagesState).add_node("team", build_graph(team)).add_edge(START, "team")
outer.compile(InMemorySaver(), name="app").invoke(ask, {"configurable": {"thread_id": "embedded"}})
if os.environ["LANGSMITH_TRACING"] == "true":
    get_client().flush()
"""


class Collector(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append((self.path, self.headers.get("Content-Type", ""), body))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(PROJECT if "/sessions" in self.path else {"batch_ingest_config": BATCHES}).encode())

    do_GET = do_POST = do_PATCH = answer

    def log_message(self, *_):
        pass


PROJECT = {"id": str(uuid.UUID(int=1)), "tenant_id": str(uuid.UUID(int=2)), "reference_dataset_id": None}
BATCHES = {"use_multipart_endpoint": True, "size_limit": 100, "size_limit_bytes": 10**7}
BATCHES |= {"scale_up_nthreads_limit": 1, "scale_up_qsize_trigger": 1000, "scale_down_nempty_trigger": 4}


def two_turns(tracing, folder):
    steps = [
        {"id": "1", "specialist": "first", "task": "Look.", "check": "Seen."},
        {"id": "2", "specialist": "second", "task": "Sum up.", "check": "Short."},
    ]
    plan, no = [call("write_plan", steps=steps, start=False)], verdict(False, "Wrong.", "error")
    for step in steps:
        plan.append(
            call("call_sub_agent", route_id=step["specialist"], task_id="x", instructions="Go.", preferred_tier=1)
        )
    script = {
        "lead": [Fault(500, f"bad key {KEY}"), plan, "Wait.", "A draft.", "Right.", plan, "Wait.", *["Wrong."] * 4],
        "first": [Reply("", [call("environment")], delay=0.5), "Seen."] * 2,
        "second": "Summed up.",
        "critic": [no, verdict(), *[no] * 4],
    }
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector, ScriptedServer(script, api_key=KEY) as server:
        collector.received = []
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        env = {"PATH": os.environ["PATH"], "PLANGATE_BASE_URL": server.url, "PLANGATE_API_KEY": KEY}
        env |= {"LANGSMITH_ENDPOINT": f"http://127.0.0.1:{collector.server_port}", "LANGSMITH_API_KEY": "unused"}
        env |= {"LANGSMITH_TRACING": tracing, "LANGSMITH_DISABLE_RUN_COMPRESSION": "true", "PLANGATE_RETRY_DELAY": "0"}
        env["PLANGATE_MAX_FAN_OUT"] = "1"  # so the second child starts after the node that launched it has ended
        ran = subprocess.run([sys.executable, "-c", APP], env=env, cwd=folder, capture_output=True, text=True)
        collector.shutdown()
        assert (ran.returncode, ran.stderr) == (0, "")
    return collector.received


@pytest.fixture(scope="module")
def sent(tmp_path_factory):
    """The runs by id, the feedback, and every byte."""
    received, runs = two_turns("true", tmp_path_factory.mktemp("traced")), {}
    feedback = [json.loads(body) for path, _, body in received if path.endswith("/feedback")]
    for _, kind, body in received:
        for part in email.message_from_bytes(f"Content-Type: {kind}\r\n\r\n".encode() + body).walk():
            if name := part.get_param("name", header="Content-Disposition"):
                (_, id, *field), value = name.split("."), json.loads(part.get_payload(decode=True))
                runs.setdefault(id, {}).update({field[0]: value} if field else value)
    return runs, feedback, b"".join(body for _, _, body in received)


def test_a_turn_is_one_trace_with_its_thread(sent):
    runs = sent[0]
    roots = {id: run["name"] for id, run in runs.items() if not run.get("parent_run_id")}
    assert sorted(roots.values()) == ["app", "lead"]
    threads = {(roots[run["trace_id"]], run["extra"]["metadata"]["thread_id"]) for run in runs.values()}
    assert threads == {("lead", "alone"), ("app", "embedded")}
    for run in runs.values():
        assert run["end_time"]
        assert run["id"] in roots or run["dotted_order"].startswith(runs[run["parent_run_id"]]["dotted_order"])


def test_runs_are_named_for_their_agents_and_late_children_are_nested(sent):
    runs = sent[0]

    def path(run):
        return [*path(runs[run["parent_run_id"]]), run["name"]] if run.get("parent_run_id") else [run["name"]]

    assert {"/".join(path(run)) for run in runs.values() if run["run_type"] == "llm" and path(run)[0] == "lead"} == {
        "lead/orchestrator/lead",
        "lead/orchestrator/first/orchestrator/first",
        "lead/orchestrator/second/orchestrator/second",
        "lead/validator/critic",
    }
    late = [run for run in runs.values() if (run["name"], run["run_type"]) == ("second", "chain")]
    assert [run["start_time"] > runs[run["parent_run_id"]]["end_time"] for run in late] == [True, True]


def test_the_last_verdict_is_feedback(sent):
    runs, feedback, _ = sent
    found = [
        (runs[runs[each["run_id"]]["trace_id"]]["name"], each["key"], each["score"], each["comment"])
        for each in feedback
    ]
    assert sorted(found) == [("app", "approved", False, "Wrong."), ("lead", "approved", True, "")]
    assert {(runs[each["run_id"]]["name"], each["session_id"]) for each in feedback} == {("lead", PROJECT["id"])}


def test_no_key_is_traced(sent):
    assert b"bad key [key]" in sent[2]
    assert KEY.encode() not in sent[2]


def test_with_tracing_off_nothing_is_sent(tmp_path):
    assert two_turns("false", tmp_path) == []
