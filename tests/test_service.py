"""examples/service, under uvicorn and over HTTP."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from plangate.testing import Fault, ScriptedServer, call, verdict

stalled = []


def model(request):
    if request.agent == "critic":
        return verdict()
    if request.agent == "orders":
        return request.last if request.turn else call("cancel_order", order="A7")
    if request.last == "Cancel A7.":
        step = {"id": "s", "specialist": "orders", "task": "Cancel A7.", "check": "It is cancelled."}
        return call("write_plan", steps=[step], start=True)
    if request.last == "Take your time." and not stalled:
        stalled.append(request)
        return Fault("stall", partial="This reply never comes to its end.")
    if request.last == "Break.":
        return Fault(400, "a private detail")
    if request.last == "What is my code?":
        return call("search_knowledge", query="code")
    return "So far: " + " | ".join(str(each["content"]) for each in request.messages[1:])


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder, example = tmp_path_factory.mktemp("service"), Path(__file__).parents[1] / "examples/service"
    with ScriptedServer(model) as server, socket.create_server(("127.0.0.1", 0)) as listener:
        env = {
            "PATH": os.environ["PATH"],
            "PLANGATE_BASE_URL": server.url,
            "SERVICE_TOKENS": '{"a": "ann", "b": "bob"}',
        }
        command = [sys.executable, "-m", "uvicorn", "app:app", "--app-dir", example, "--fd", str(listener.fileno())]
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with subprocess.Popen(command, cwd=folder, env=env, pass_fds=[listener.fileno()]) as process:
            try:
                with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                    client.get("/openapi.json").raise_for_status()
                    yield SimpleNamespace(client=client, customers=folder / "customers")
            finally:
                process.kill()


def post(service, token, path, **body):
    response = service.client.post(f"/threads/{path}", json=body, headers={"Authorization": f"Bearer {token}"})
    lines = response.raise_for_status().iter_lines()
    return [json.loads(line.removeprefix("data:")) for line in lines if line.startswith("data:")]


def test_threads_and_documents_belong_to_their_customer(service):
    for name in "ann", "bob":
        (service.customers / name / "docs/code.md").write_text(f"Your code is {name}42.")
    events = post(service, "a", "same/messages", text="What is my code?")
    assert {each["type"] for each in events} == {"progress", "token", "answer"}
    assert events[-1].keys() == {"type", "text", "status", "validation"}
    bobs = post(service, "b", "same/messages", text="What is my code?")[-1]["text"]
    anns = post(service, "a", "same/messages", text="And again?", page="/orders")[-1]["text"]
    assert ["ann42" in anns, "/orders" in anns, "bob42" in anns] == [True, True, False]
    assert ["bob42" in bobs, "ann42" in bobs] == [True, False]


@pytest.mark.parametrize(("token", "name", "approve"), [("a", "ann", True), ("b", "bob", False)])
def test_only_the_customer_approves(service, token, name, approve):
    [approval] = post(service, token, f"{name}/messages", text="Cancel A7.")[-1]["approvals"]
    path, cancelled = f"{name}/approvals/{approval['id']}", service.customers / name / "cancelled.txt"
    assert "No request" in post(service, "b" if token == "a" else "a", path, approve=True)[-1]["message"]
    assert not cancelled.exists()
    assert post(service, token, path, approve=approve)[-1]["status"] == "completed"
    assert post(service, token, path, approve=True)[-1]["type"] == "error"
    assert cancelled.read_text() == '"A7"\n' if approve else not cancelled.exists()


def test_a_thread_is_busy_until_its_client_leaves_and_is_then_resumed(service):
    request = {"json": {"text": "Take your time."}, "headers": {"Authorization": "Bearer a"}}
    with service.client.stream("POST", "/threads/slow/messages", **request) as response:
        lines = response.iter_lines()
        assert "event: token" in lines
        assert "Another run" in post(service, "a", "slow/messages", text="Hurry up.")[-1]["message"]
    while "Another run" in (last := post(service, "a", "slow/resume")[-1]).get("message", ""):
        time.sleep(0.05)
    assert last["text"] == "So far: Take your time."


def test_a_failed_check_names_no_folder(service):
    (docs := service.customers / "bob/docs").rename(moved := docs.with_name("moved"))
    events = post(service, "b", "lost/messages", text="What do I owe?")
    moved.rename(docs)
    assert (events[-1]["status"], "bob/docs" in json.dumps(events)) == ("unapproved", False)


def test_bad_requests(service):
    for token, path, status in ("c", "t/messages", 401), ("a", "a b/messages", 422), ("a", "new/resume", 404):
        with pytest.raises(httpx.HTTPStatusError, match=str(status)):
            post(service, token, path, text="Hello.")
    assert "no user message" in post(service, "a", "t/messages", text=" ")[-1]["message"]
    assert post(service, "a", "t/messages", text="Break.")[-1]["message"] == "The run failed. Try to resume it."
