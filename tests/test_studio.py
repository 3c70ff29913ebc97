"""The checkout's langgraph.json under the real `langgraph dev`, through langgraph-sdk."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from langgraph_sdk import get_sync_client

from plangate.graph import studio
from plangate.testing import Fault, Reply, ScriptedServer, call, verdict

pytestmark = pytest.mark.heavy
ROOT = Path(__file__).parents[1]
APPROVE = {"decisions": [{"type": "approve"}]}
released = []


def plan(specialist, task):
    return call("write_plan", steps=[{"id": "s", "specialist": specialist, "task": task, "check": "Ok."}], start=True)


def model(request):
    task = request.messages[1]["content"]
    match request.agent, request.turn:
        case "critic", _:
            return verdict()
        case "lead", _ if request.last == "Refuse the key.":
            return Fault(401)
        case "label", _ if request.last.startswith("Ticket "):
            return call("update_store", sql="UPDATE tickets SET label = 'bug'")
        case "lead", _ if request.last.startswith("Ask the "):
            return plan(request.last.split()[2], request.last)
        case "lead", _:
            return f"You said: {request.last}"
        case "researcher", 0:
            return call("search_knowledge", query="scripted server")
        case "researcher", _:
            return Reply(f"The manual says: {request.last[:200]}", when=lambda: "slowly" not in task or released)
        case "writer", 0:
            return call("snapshot")
        case "writer", 1:
            return [call("write_file", path="note.md", content="A note."), call("run_command", command="touch made")]
        case "writer", 2:
            return call("recover", **json.loads(request.messages[3]["content"]))
        case "write", 0:
            return plan("outline", "List them.")
        case "write", 1:
            return call("write_file", path="note.md", content="Bees.")
    return "That is done."


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkout")
    for path in "langgraph.json", "graph/studio.py", "examples/studio/planning/plan.json", "docs/testing.md":
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, folder / path)
    shutil.copytree(ROOT / "examples/per-row", folder / "rows", ignore=shutil.ignore_patterns("runs", "db.sqlite*"))
    (folder / "app.py").write_text("import plangate\nrows = plangate.build_workflow(plangate.load_plan('rows'))")
    config = json.loads((folder / "langgraph.json").read_text())
    config["graphs"]["rows"] = "./app.py:rows"
    (folder / "langgraph.json").write_text(json.dumps(config))
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with ScriptedServer(model) as server, (folder / "log").open("w") as log:
        env = {"PATH": os.environ["PATH"], "PLANGATE_BASE_URL": server.url, "LANGSMITH_TRACING": "false"}
        env |= {"LANGGRAPH_CLI_NO_ANALYTICS": "1", "LANGGRAPH_NO_VERSION_CHECK": "true"}
        command = [Path(sys.executable).with_name("langgraph"), "dev", "--no-browser", "--port", str(port)]
        with subprocess.Popen(command, cwd=folder, env=env, stdout=log, stderr=log, start_new_session=True) as process:
            try:
                client = get_sync_client(url=f"http://127.0.0.1:{port}", api_key=None, timeout=90)
                while not answers(client):
                    assert process.poll() is None, (folder / "log").read_text()
                    time.sleep(0.5)
                yield SimpleNamespace(client=client, folder=folder, server=server)
            finally:
                os.killpg(process.pid, signal.SIGKILL)


def answers(client):
    try:
        return client.assistants.search()
    except httpx.TransportError:
        return False


@pytest.fixture
def client(served):
    log = served.folder / "log"
    start, asked = log.stat().st_size, len(served.server.requests)
    yield served.client
    # A tool's error goes to the model, and not to the log.
    assert [each.last for each in served.server.requests[asked:] if "The tool failed" in each.raw.decode()] == []
    new = log.read_bytes()[start:].decode()
    assert [line for line in new.splitlines() if "Blocking" in line or "Traceback" in line or "Reloading" in line] == []


@pytest.fixture
def thread(client):
    return client.threads.create()["thread_id"]


def saying(text):
    return {"messages": [{"role": "user", "content": text}]}


@pytest.mark.parametrize(
    ("graph", "fields", "nodes"),
    [
        ("chat", "messages page", "orchestrator plan_gate spawn join validator reviser researcher:tools writer:tools"),
        ("workflow", "variables group iteration from_step", "topic write:plan_gate write:outline:orchestrator accept"),
    ],
)
def test_the_form_and_the_drawing(client, graph, fields, nodes):
    id = client.assistants.search(graph_id=graph)[0]["assistant_id"]
    schemas = client.assistants.get_schemas(id)
    assert list(schemas["input_schema"]["properties"]) == fields.split()
    assert schemas["state_schema"] and schemas["output_schema"]
    assert {each["id"] for each in client.assistants.get_graph(id, xray=True)["nodes"]} >= set(nodes.split())
    assert client.assistants.get_subgraphs(id, recurse=True)


def test_children_stream_under_their_names(client, thread):
    modes = ["messages-tuple", "updates", "custom", "debug"]
    ask = saying("Ask the researcher about tests.")
    parts = list(client.runs.stream(thread, "chat", input=ask, stream_mode=modes, stream_subgraphs=True))
    tokens = [each.data[0] for each in parts if each.event.startswith("messages|researcher:")]
    said = "".join(each["content"] for each in tokens if each["type"] == "AIMessageChunk")
    assert said.startswith("The manual says:") and "testing.md" in said
    assert [each for each in parts if each.event == "error"] == []
    assert client.threads.get_state(thread)["values"]["validation"]["approved"]


def test_a_running_child_can_be_read(client, thread, served):
    run = client.runs.create(thread, "chat", input=saying("Ask the researcher to go slowly."))
    while not any(each.turn and "slowly" in each.messages[1]["content"] for each in served.server.requests):
        time.sleep(0.1)
    [child] = [each for each in client.threads.get_state(thread, subgraphs=True)["tasks"] if each["name"] != "join"]
    assert (child["name"], child["state"]["next"]) == ("researcher", ["orchestrator"])
    released.append(True)
    client.runs.join(thread, run["run_id"])
    where = {"checkpoint_ns": child["state"]["checkpoint"]["checkpoint_ns"]}
    messages = client.threads.get_state(thread, checkpoint=where)["values"]["messages"]
    assert [each["type"] for each in messages] == ["human", "ai", "tool", "ai"]


def test_a_childs_approval(client, thread, served):
    notes = served.folder / "examples/studio/notes"
    [asked] = client.runs.wait(thread, "chat", input=saying("Ask the writer for a note."))["__interrupt__"]
    assert asked["value"]["action_requests"][0]["name"] == "recover"
    assert sorted(each.name for each in notes.iterdir()) == ["made", "note.md"]
    assert client.runs.wait(thread, "chat", command={"resume": APPROVE})["validation"]["approved"]
    assert list(notes.iterdir()) == []


def test_a_draft_is_edited_at_a_breakpoint(client, thread, served):
    draft = client.runs.wait(thread, "chat", input=saying("What is a plan?"), interrupt_before=["validator"])
    client.threads.update_state(thread, {"messages": [draft["messages"][-1] | {"content": "My own words."}]})
    state = client.runs.wait(thread, "chat", input=None)
    assert [each["content"] for each in state["messages"]] == ["What is a plan?", "My own words."]
    assert "My own words." in served.server.requests[-1].last


def test_forks(client, thread):
    first = client.runs.wait(thread, "chat", input=saying("Ask the researcher about tests."))
    client.runs.wait(thread, "chat", input=saying("What else?"))
    history = client.threads.get_history(thread, limit=100)[::-1]
    at_join = next(each for each in history if each["next"] == ["join"])
    again = client.runs.wait(thread, "chat", input=None, checkpoint=at_join["checkpoint"])
    assert (len(again["messages"]), again["validation"]["approved"]) == (len(first["messages"]), True)

    start = next(each for each in history if each["next"] == ["orchestrator"])
    edit = {"messages": [start["values"]["messages"][0] | {"content": "What is a fork?"}]}
    fork = client.threads.update_state(thread, edit, checkpoint=start["checkpoint"])
    state = client.runs.wait(thread, "chat", input=None, checkpoint=fork["checkpoint"])
    assert [each["content"] for each in state["messages"]] == ["What is a fork?", "You said: What is a fork?"]


def test_the_workflow(client, thread):
    assert client.runs.wait(thread, "workflow", input={})["__interrupt__"][0]["value"]["step_id"] == "topic"
    options = {"stream_mode": "messages-tuple", "stream_subgraphs": True}
    parts = client.runs.stream(thread, "workflow", command={"resume": "bees"}, **options)
    places = {tuple(name.split(":")[0] for name in each.event.split("|")) for each in parts}
    assert places >= {("messages", "write"), ("messages", "write", "outline")}
    state = client.runs.wait(thread, "workflow", command={"resume": "yes"})
    assert [each["status"] for each in state["steps"].values()] == ["completed"] * 3
    assert Path(state["run_folder"], "execution/write/note.md").read_text() == "Bees."


def test_a_workflow_with_scripts_and_a_store(client, thread):
    state = client.runs.wait(thread, "rows", input={})
    assert Path(state["run_folder"], "execution/export/queues.md").read_text().startswith("# bug")


def test_an_error_reaches_the_user(served):
    with pytest.raises(Exception, match="to a key that this endpoint accepts"):
        served.client.runs.wait(None, "chat", input=saying("Refuse the key."))


async def test_both_load_with_no_key_and_no_settings():
    shutil.copytree(ROOT / "examples/studio/planning", "examples/studio/planning")
    assert "researcher" in (await studio.chat()).get_graph().nodes
    assert "write" in (await studio.workflow()).get_graph().nodes
