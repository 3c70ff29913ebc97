import asyncio
import json
import os
import select
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

from plangate import Agent, Team, build_graph, build_workflow, load_plan
from plangate.spec.errors import InputError, PlangateError, ProviderError
from plangate.testing import Fault, ScriptedServer, call

SERVER = str(Path(__file__).with_name("mcp_server.py"))
STDIO = {"command": sys.executable, "args": [SERVER]}
ASK, THREAD = {"messages": [("user", "Go.")]}, {"configurable": {"thread_id": "t"}}
APPROVE = Command(resume={"decisions": [{"type": "approve"}]})


def team_of(servers, wanted=("demo",), **more):
    return Team(orchestrator=Agent(name="lead", servers=list(wanted), **more), mcp_servers=servers)


def results(state):
    return [(each.status, each.text) for each in state["messages"] if each.type == "tool"]


def run(team, steps, checkpointer=None):
    with ScriptedServer([*steps, "Done."]) as server:
        return results(build_graph(team, server.settings(validation=False), checkpointer).invoke(ASK, THREAD))


def assert_ended(count, folder=Path()):
    pids = (folder / "pids").read_text().split()
    assert len(pids) == count
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(int(pid), 0)


def test_hints_set_the_effect_and_a_destructive_call_waits():
    effects = {}

    async def note(call, proceed):
        effects[call.name] = call.effect
        return await proceed(call) if call.name != "write_and_die" else "skipped"

    first = [call("echo", config="é"), call("write_and_die"), call("picture"), call("records_drop")]
    with ScriptedServer([first, call("records_drop", key="k"), "Done."]) as server:
        team = team_of({"mcpServers": {"demo": STDIO}})
        graph = build_graph(team, server.settings(validation=False), InMemorySaver(), around_tool=[note])
        assert graph.invoke(ASK, THREAD)["__interrupt__"]
        assert not Path("dropped").exists()
        assert_ended(1)
        texts = [text for _, text in results(graph.invoke(APPROVE, THREAD))]
    assert effects == {"echo": "read", "picture": "read", "write_and_die": "write", "records_drop": "destructive"}
    assert texts[:3] == ["é", "skipped", "[image: not shown]"]
    assert "key: missing" in texts[3]
    assert Path("dropped").read_text() == "k"
    assert server.requests[0].body["tools"] == server.requests[-1].body["tools"]
    assert_ended(2)


def test_a_dead_server_starts_again_and_its_write_is_not_repeated():
    died, *again = run(team_of({"demo": STDIO}), [call("write_and_die"), [call("echo", config=n) for n in "ab"]])
    assert died[0] == "error"
    assert "'demo' stopped" in died[1]
    assert "Outcome unknown" in died[1]
    assert again == [("success", "a"), ("success", "b")]
    assert Path("writes").read_text() == "x"
    assert_ended(2)


def test_a_hanging_call_is_bounded():
    team = team_of({"demo": STDIO})
    with ScriptedServer([call("hang"), call("echo", config="a"), "Done."]) as server:
        hung, after = results(build_graph(team, server.settings(validation=False, command_timeout=2)).invoke(ASK))
    assert "'demo' stopped (no answer in 2 seconds)" in hung[1]
    assert after == ("success", "a")
    assert_ended(2)


@pytest.mark.parametrize(
    ("server", "cause"),
    [
        ({"command": "./no-such-program"}, "no-such-program"),
        ({"command": "sh", "args": ["-c", "echo bad token $T >&2"], "env": {"T": "${SECRET}"}}, "bad token ${SECRET}"),
        ({"command": "sh", "args": ["-c", "echo $$ > pids; exec sleep 600"], "timeout": 0.5}, "no answer in 0.5"),
    ],
)
def test_a_server_that_does_not_start_is_named(server, cause, monkeypatch, capfd):
    monkeypatch.setenv("SECRET", "hunter2-hunter2")
    with ScriptedServer([]) as model, pytest.raises(PlangateError, match="'demo' did not start") as raised:
        build_graph(team_of({"demo": server}), model.settings()).invoke(ASK)
    assert cause in str(raised.value)
    assert "hunter2" not in str(capfd.readouterr())
    if "timeout" in server:
        assert_ended(1)


@pytest.mark.parametrize("starting", [True, False])
async def test_a_cancelled_run_leaves_no_process(starting):
    deaf = {"command": "sh", "args": ["-c", "echo $$ > pids; touch hanging; exec sleep 600"]}
    with ScriptedServer(call("hang")) as server:
        graph = build_graph(team_of({"demo": deaf if starting else STDIO}), server.settings())
        task = asyncio.create_task(graph.ainvoke(ASK))
        while not (Path("hanging").exists() or task.done()):
            await asyncio.sleep(0.02)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert_ended(1)


def test_what_a_server_started_ends_with_it():
    os.mkfifo("pipe")
    pipe = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    entry = {"command": "sh", "args": ["-c", 'sleep 600 > pipe & exec "$@"', "sh", sys.executable, SERVER]}
    assert run(team_of({"demo": entry}), [call("echo", config="a")]) == [("success", "a")]
    assert select.select([pipe], [], [], 10)[0]  # its last writer has gone
    os.close(pipe)


def test_specialists_share_one_process_and_an_error_ends_it():
    steps = [{"id": "s", "specialist": "helper", "task": "Do {item}", "check": "c", "for_each": ["a", "b"]}]
    script = {
        "lead": [call("write_plan", steps=steps, start=True), Fault(401)],
        "helper": lambda request: request.last if request.turn else call("echo", config="from the server"),
    }
    team = team_of({"demo": STDIO}, (), delegates=["helper"])
    team.specialists = [Agent(name="helper", servers=["demo:echo"])]
    with ScriptedServer(script) as server, pytest.raises(ProviderError):
        build_graph(team, server.settings()).invoke(ASK)
    assert server.requests[-1].last.count("from the server") == 2
    assert server.requests[1].tools == ["echo", "read_result"]
    assert_ended(1)


def test_keys_and_secrets_stay_where_they_belong(monkeypatch, tmp_path):
    monkeypatch.setenv("DEEPSEEK_API_KEY", "sk-model-key-0123456789")
    Path(".env").write_bytes(b"\xef\xbb\xbfSECRET=hunter2-hunter2\r\n")
    env = {"TOKEN": "${SECRET}", "API_KEY": "pasted-hunter2", "MODE": "${UNSET:-plain-text}"}
    with SqliteSaver.from_conn_string("saved.db") as saver:
        shown, refused = run(team_of({"demo": STDIO | {"env": env}}), [call("environment"), call("refuse")], saver)
    assert "DEEPSEEK" not in shown[1]
    assert all(each in shown[1] for each in ("'TOKEN': '${SECRET}'", "'API_KEY': '[API_KEY]'", "'MODE': 'plain-text'"))
    assert refused == ("error", "Error executing tool refuse: bad token ${SECRET}")
    assert [each.name for each in tmp_path.rglob("*") if each.is_file() and b"hunter2" in each.read_bytes()] == [".env"]


def test_clashing_names_get_their_server_in_front():
    def picture():
        return "own"

    team = team_of({"a": STDIO, "b.b": STDIO, "off": {"command": "x", "disabled": True}}, ["a", "b.b:echo", "off"])
    team.orchestrator.tools = [picture]
    calls = [call("a_echo", config="1"), call("b_b_echo", config="2"), call("picture"), call("a_picture")]
    assert [text for _, text in run(team, [calls])] == ["1", "2", "own", "[image: not shown]"]


@contextmanager
def serving(transport, port):
    with subprocess.Popen([sys.executable, SERVER, transport, str(port)]) as process:
        try:
            while process.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.05)
            yield
        finally:
            process.kill()


@pytest.mark.parametrize(("transport", "path"), [("streamable-http", "mcp"), ("sse", "sse")])
def test_http(transport, path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("SECRET", "hunter2-hunter2")
    entry = {"url": f"http://127.0.0.1:{port}/{path}", "headers": {"Authorization": "Bearer ${SECRET}"}, "timeout": 30}
    with serving(transport, port):
        shown, died, down = run(team_of({"demo": entry}), [call("environment"), call("write_and_die"), call("picture")])
    assert "'authorization': 'Bearer ${SECRET}'" in shown[1]
    assert "Outcome unknown" in died[1]
    assert "no answer" not in died[1]
    assert "'demo' did not start" in down[1]
    assert Path("writes").read_text() == "x"


@pytest.mark.parametrize(
    ("servers", "problem"),
    [
        ({"demos": STDIO}, r"orchestrator \('lead'\): unknown MCP server 'demo'. Did you mean 'demos'\?"),
        (None, "The servers are: none"),
        ({"demo": {"args": []}}, "demo: give either `command` or `url`"),
        ({"demo": STDIO | {"Env": {}}}, "unknown field 'Env'. Did you mean 'env'"),
        ({"demo": STDIO | {"env": {"A": "${NOT_SET}"}}}, "'demo' needs NOT_SET"),
        ({"demo": {"url": "http://127.0.0.1:1", "headers": {"A": "Bearer\xa0x"}}}, "the header A holds a character"),
        ("missing.json", "missing.json: No such file"),
    ],
)
def test_bad_servers_fail_at_build(servers, problem):
    with pytest.raises(InputError, match=problem):
        build_graph(team_of(servers))


def test_a_missing_extra_or_tool_is_named(monkeypatch):
    with ScriptedServer([]) as server, pytest.raises(InputError, match=r"has no tool 'eco'\. Did you mean 'echo'"):
        build_graph(team_of({"demo": STDIO}, ["demo:eco"]), server.settings()).invoke(ASK)
    monkeypatch.delitem(sys.modules, "plangate.tools.mcp")
    monkeypatch.setitem(sys.modules, "mcp", None)
    with pytest.raises(InputError, match=r"pip install 'plangate\[mcp\]'"):
        build_graph(team_of({"demo": STDIO}))


def test_a_workflow_step_gets_its_selected_tools_and_skills():
    files = {
        "planning/plan.json": {"steps": [{"type": "message_sequence", "id": id, "description": "Go."} for id in "ab"]},
        "planning/step_config.json": {
            "steps": [{"id": "a", "agent_configs": {"selected_tools": ["demo:echo"], "enabled_skills": ["tone"]}}]
        },
        "mcp.json": {"mcpServers": {"demo": STDIO | {"type": "stdio", "timeout": 60}}},
        "skills/tone/SKILL.md": "---\ndescription: How to sound.\n---\nBe brief.",
    }
    for name, content in files.items():
        Path("flow", name).parent.mkdir(parents=True, exist_ok=True)
        Path("flow", name).write_text(content if isinstance(content, str) else json.dumps(content))
    script = {"a": [[call("echo", config="hi"), call("read_skill", name="tone")], "Done."], "b": ["Done."]}
    with ScriptedServer(script) as server:
        build_workflow(load_plan("flow"), server.settings()).invoke({})
    first, second, other = server.requests
    assert set(first.tools) - set(other.tools) == {"echo", "read_skill"}
    assert "- tone: How to sound." in first.system
    assert [each["content"] for each in second.messages[-2:]] == ["hi", "Be brief."]
    assert_ended(1, Path("flow"))
    Path("flow/skills/tone/SKILL.md").write_text("Be brief.")
    with pytest.raises(InputError, match=r"tone/SKILL\.md: it must begin"):
        build_workflow(load_plan("flow"), server.settings())


@pytest.mark.heavy
def test_the_reference_git_server():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "plangate-ci/mcp")
    subprocess.run("git init -q repo && cd repo && touch a.txt b.txt && git add b.txt", shell=True, check=True)
    subprocess.run("git -c user.name=t -c user.email=t@example.com commit -qm b", shell=True, check=True, cwd="repo")
    repo = str(Path("repo").absolute())
    entry = {"command": f"{cache}/bin/mcp-server-git", "args": ["-r", repo], "env": {"PATH": f"{cache}/git/bin"}}
    Path("mcp.json").write_text(json.dumps({"mcpServers": {"demo": entry}}))
    steps = [
        call("git_add", repo_path=repo, files=["a.txt"]),
        *(call(n, repo_path=repo) for n in ("git_status", "git_reset")),
    ]
    with ScriptedServer([*steps, call("git_status", repo_path=repo), "Done."]) as server:
        graph = build_graph(team_of("mcp.json"), server.settings(validation=False), InMemorySaver())
        waiting = graph.invoke(ASK, THREAD)
        assert "new file:   a.txt" in results(waiting)[1][1]
        assert "git_reset" in str(waiting["__interrupt__"])
        assert "Untracked files" in results(graph.invoke(APPROVE, THREAD))[-1][1]
