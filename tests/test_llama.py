"""A real llama-server with a model too weak to judge answers by. Needs .ci/setup-llama.sh."""

import os
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from command import environment, plangate, write
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage

from plangate import Agent, Run, Settings, Team, build_graph, tool

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "plangate-ci" / "llama"
TEMPLATE = Path(__file__).parents[1] / ".ci" / "llama" / "chat.jinja"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Settings for the server, with budgets that keep the tests short."""
    assert (CACHE / "model.gguf").exists(), "Run .ci/setup-llama.sh"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    # One thread: two that wait for each other crawl on a busy machine. Two slots: the critic keeps its own cache.
    options = f"--alias smol --host 127.0.0.1 --port {port} -c 8192 -np 2 -t 1 --temp 0 --jinja".split()
    log = tmp_path_factory.mktemp("llama") / "log"
    command = [CACHE / "env/bin/llama-server", "-m", CACHE / "model.gguf", "--chat-template-file", TEMPLATE, *options]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as server:
        try:
            while not healthy(f"http://127.0.0.1:{port}/health"):
                assert server.poll() is None, log.read_text()
                time.sleep(0.1)
            limits = {"max_output_tokens": 48, "max_turn_calls": 3, "max_child_calls": 1, "timeout": 400}
            yield {"base_url": f"http://127.0.0.1:{port}/v1", "model": "llamacpp:smol", **limits}
        finally:
            server.kill()


def healthy(url):
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=5):
        return True


def worked_turn(id, question, query, found, answer):
    return [
        HumanMessage(question),
        AIMessage("", tool_calls=[{"id": id, "name": "search", "args": {"query": query}}]),
        ToolMessage(found, tool_call_id=id),
        AIMessage(answer),
    ]


def test_a_tool_call_and_its_result_cross_the_wire(small):
    queries = []

    @tool(effect="read")
    def search(query: str) -> str:
        """Search for a fact."""
        queries.append(query)
        return "The Harlow Bridge opened in 1931."

    agent = Agent(name="clerk", instructions="Use the search tool to find facts, then answer briefly.", tools=[search])
    # Without two examples, this model calls no tool.
    messages = [
        *worked_turn("a", "How tall is the Kessler mast?", "Kessler mast height", "The mast is 12 m tall.", "12 m."),
        *worked_turn("b", "Where is the Brandt depot?", "Brandt depot location", "The depot is in Leeds.", "Leeds."),
        HumanMessage("When did the Harlow Bridge open?"),
    ]
    state = build_graph(Team(orchestrator=agent), Settings(**small, validation=False)).invoke({"messages": messages})

    assert "harlow" in queries[0].lower() and "1931" in state["messages"][-1].text
    first, second, *_ = (each for each in Run.open().call_rows if each["kind"] == "model")
    assert not first["error"] and not second["error"]
    assert second["cached_tokens"] > 0.9 * first["input_tokens"]


def ask(settings, status):
    """The result, and the model calls, each of which the server must have taken and counted."""
    write("docs/bridge.md", "# Harlow Bridge\n\nThe Harlow Bridge opened in 1931.")
    args = "ask", "When did the Harlow Bridge open?", "--docs", "docs", "--json"
    done = plangate(*args, env=environment(**settings), status=status, timeout=800)
    calls = [each for each in Run.open().call_rows if each["kind"] == "model"]
    assert calls and all(not each["error"] and each["input_tokens"] for each in calls)
    assert max(each["output_tokens"] for each in calls) <= settings["max_output_tokens"]
    return done, calls


def test_ask_reaches_the_critic_and_reports_its_verdict(small):
    """Either verdict will do: as its own critic, this model approves dates that it made up."""
    done, calls = ask(small, (0, 1))
    assert calls[0]["agent"] == "lead" and "critic" in [each["agent"] for each in calls]
    assert (done.returncode == 0) == done.json["validation"]["approved"] == Run.open().verdict["approved"]


def test_a_model_that_never_ends_a_sentence_fails_within_its_budget_and_says_so(small):
    done, calls = ask(small | {"max_output_tokens": 2}, 1)
    assert done.json["status"] == "unapproved" and "max_turn_calls" in done.out
    assert len(calls) <= small["max_turn_calls"] + 1
