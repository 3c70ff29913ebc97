"""ask, chat, demo, the record's commands, and errors. The model is scripted."""

import json
import os
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest
from command import environment, plangate, start, status_of, terminal, write
from hypothesis import given, settings
from hypothesis import strategies as st

from plangate.cli.output import plain
from plangate.testing import Fault, Reply, ScriptedServer, call, verdict

HOSTILE = "[bold red]x[/] [/nothing] :smile: \x1b]0;title\x07\x1b[31mred\x9b2J"


def test_demo_needs_no_settings_and_leaves_a_run_to_show_and_view():
    env = environment(base_url="not a url", model="openai:x", validation="false", tiers="{", max_turn_calls=1)
    demo = plangate("demo", env=env)
    assert "too late for a refund" in demo.out and "60" not in demo.out
    for words in "scripted", "Refused a handover", "Rejected the draft", "Repair 1 passed", "Approved.":
        assert words in demo.err
    assert demo.err.rindex(": running") < demo.err.index(": completed")

    (run,) = plangate("runs", "--json").json
    assert run["id"] in plangate("runs").out
    assert "warranty (researcher): completed" in plangate("show", run["id"][:5]).out
    calls = plangate("show", "--json").json["calls"]
    assert any("24 months" in each["result"] for each in calls if each["name"] == "search_knowledge")
    plangate("view", "--export", "run.html")
    assert "too late for a refund" in Path("run.html").read_text("utf-8")
    with start("view", "--no-browser") as viewer:
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(viewer.stdout.readline()) as page:
                assert b"kettle" in page.read()
        finally:
            viewer.terminate()


def test_ask_answers_from_documents_and_names_what_it_cannot_read():
    write("docs/sky.md", "# Sky\nThe sky is green.")
    write("docs/broken.pdf", "no PDF")
    write("team/team.yaml", "knowledge: missing\norchestrator: {name: lead}")
    script = {"lead": [call("search_knowledge", query="sky"), "It is green [sky.md]."], "critic": [verdict()]}
    with ScriptedServer(script) as server:
        done = plangate("ask", "-", "--docs", "docs", "--team", "team/team.yaml", input="Sky?", env=environment(server))
    assert done.out == "It is green [sky.md].\n"
    assert "The sky is green." in server.requests[1].last
    assert "broken.pdf" in done.err and "Indexing" in done.err and "Approved." in done.err
    assert "\x1b" not in done.err


def test_a_thread_remembers_and_an_unapproved_answer_is_status_1():
    script = {"lead": ["Paris.", *["Lyon."] * 4], "critic": [verdict(), *[verdict(False, "Wrong.", "error")] * 4]}
    with ScriptedServer(script) as server:
        env = environment(server)
        first = plangate("ask", "Capital?", "--thread", "t", "--model", "other", "--json", env=env).json
        second = plangate("ask", "Sure?", "--thread", "t", env=env, status=1)
    assert (first["status"], first["answer"], first["validation"]["approved"]) == ("completed", "Paris.", True)
    assert (first["usage"]["model_calls"], server.requests[0].model) == (2, "other")
    assert [each["content"] for each in server.requests[2].messages[1:]] == ["Capital?", "Paris.", "Sure?"]
    assert second.out == "Lyon.\n" and "Not approved: Wrong." in second.err
    assert "No unfinished run" in plangate("resume", status=2).err


def test_unreported_usage_is_unknown_and_no_check_is_no_approval():
    with ScriptedServer([Reply("Four.", usage="absent")]) as server:
        done = plangate("ask", "2+2?", env=environment(server, validation="false"))
    assert "Not checked." in done.err and "Tokens: unknown. Cached: unknown." in done.err


def test_a_folder_with_no_documents_is_named():
    write("code/a.py", "pass")
    write("code/.venv/README.md", "Hidden.")
    with ScriptedServer("Nothing.") as server:
        env = environment(server, validation="false")
        assert "code holds no documents" in plangate("ask", "What?", "--docs", "code", env=env).err
        write("code/notes/A.MD", "Words.")
        assert "no documents" not in plangate("ask", "What?", "--docs", "code", env=env).err


def test_a_spent_budget_is_status_1():
    with ScriptedServer(lambda request: call("nothing", n=request.turn)) as server:
        done = plangate("ask", "Go", "--json", env=environment(server, max_turn_calls=2), status=1)
    assert "max_turn_calls" in done.out


@pytest.mark.parametrize("suggestions", [None, "false"])
def test_chat_keeps_one_thread_and_suggests_unless_told_not_to(suggestions):
    script = {"lead": ["One.", "Two."], "critic": lambda _: Reply(calls=[verdict()], delay=0.2), "*": "What next?"}
    with ScriptedServer(script) as server:
        env = environment(server, **{"suggestions": suggestions} if suggestions else {})
        done = plangate("chat", input="First?\r\n\nSecond?\n/quit\nThird?\n", env=env)
    assert done.out == "One.\nTwo.\n"
    assert ("You could ask: What next?" in done.err) == (suggestions is None)
    assert [each.turn for each in server.requests if each.agent == "lead"] == [0, 1]


def test_a_terminal_shows_the_live_tree_and_model_text_stays_text():
    seen = []
    steps = [
        {"id": "look", "specialist": "researcher", "task": HOSTILE, "check": "c", "for_each": [HOSTILE]},
        {"id": "weigh", "specialist": "analyst", "task": "t", "check": "c", "depends_on": ["look"]},
    ]
    script = {
        "lead": [call("write_plan", steps=steps, start=True), HOSTILE, HOSTILE],
        "critic": [verdict(False, HOSTILE, "error"), verdict()],
        "*": Reply("Report.", when=lambda: seen),
    }
    with ScriptedServer(script) as server, Path("screen").open("w", encoding="utf-8") as screen:
        child = terminal("chat", env=environment(server, suggestions="false"))
        child.logfile_read = screen
        child.expect_exact("> ")
        child.sendline("Go")
        child.expect(r"├── look:.*running.*\n└── weigh \(analyst\) \S*queued")
        seen.append(True)
        child.expect(r"(?s)weigh \(analyst\) \S*completed.*Approved\..*Tokens: [\d,]+ in.*Cached: \d+%.*> ")
        child.sendeof()
        assert status_of(child) == 0
    shown = Path("screen").read_text("utf-8")
    assert shown.count(r"[bold red]x[/] [/nothing] :smile: \x1b]0;title") >= 4
    assert not any(each in shown for each in ("\x1b]0", "\x07", "\x9b", "\x1b[31mred"))


@settings(derandomize=True, database=None)
@given(st.text())
def test_printed_text_holds_no_control_character_and_is_otherwise_unchanged(text):
    assert not any(ord(each) < 32 or 127 <= ord(each) < 160 for each in plain(text) if each not in "\n\t")
    assert plain(text) == text or not text.isprintable()


@pytest.mark.parametrize(
    ("args", "given", "words"),
    [
        (["ask"], {}, "QUESTION"),
        (["ask", "q", "--dcos", "x"], {}, "--docs"),
        (["ask", " "], {}, "empty"),
        (["ask", "q", "--docs", "nowhere"], {}, "nowhere does not exist"),
        (["ask", "q", "--team", "none.yaml"], {}, "none.yaml"),
        (["ask", "q", "--thread", ""], {}, "--thread"),
        (["ask", "q"], {"max_depth": "deep"}, "max_depth"),
        (["ask", "q"], {"tiers": "{"}, "tiers"),
        (["ask", "q"], {"base_url": "http://127.0.0.1:PORT/v1"}, "base_url"),
        (["run", "--from", "a", "--group", "b"], {}, "Leave out"),
        (["run", "--var", "x"], {}, "NAME=VALUE"),
        (["check", "nowhere"], {}, "No plan"),
        (["resume", "--approve", "--reject"], {}, "one of"),
        (["resume", "."], {}, "No run of"),
        (["show"], {}, "No run"),
        (["restore", "abc"], {}, "abc"),
    ],
)
def test_bad_input_is_status_2_and_json(args, given, words):
    done = plangate(*args, "--json", env=environment(**given), status=2)
    assert done.json["status"] == "invalid" and words in done.json["error"] and words in done.err


def test_env_file_in_another_encoding_is_named():
    Path(".env").write_text("PLANGATE_MODEL=x", encoding="utf-16")
    assert ".env" in plangate("ask", "q", status=2).err


def test_no_key_is_explained_in_two_lines():
    error = plangate("ask", "q", env=os.environ | {"OPENAI_API_KEY": "sk-of-another-provider"}, status=(1, 2)).err
    assert len(error.splitlines()) == 2 and "DEEPSEEK_API_KEY" in error and "--model openai:" in error


def test_a_refused_team_leaves_nothing_to_resume():
    write("team.yaml", "orchestrator: {name: lead, delegates: [nobody]}")
    assert "nobody" in plangate("ask", "q", "--team", "team.yaml", status=2).err
    assert "No unfinished run" in plangate("resume", status=2).err


def test_a_provider_failure_is_status_1_and_resumes_with_no_key_stored():
    with ScriptedServer({"lead": [Fault(402, "No credit"), "Four."], "critic": [verdict()]}) as server:
        env = environment(server, api_key="sk-a-secret-of-some-length")
        failed = plangate("ask", "2+2?", "--json", env=env, status=1).json
        assert failed["status"] == "failed" and "No credit" in failed["error"]
        assert "PLANGATE_BASE_URL" in plangate("resume", status=2).err
        del env["PLANGATE_MODEL"]
        assert plangate("resume", failed["run_id"][:6], env=env).out == "Four.\n"
    assert {each.model for each in server.requests} == {"scripted"}
    assert not any(b"a-secret" in each.read_bytes() for each in Path(".plangate").rglob("*") if each.is_file())


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_or_a_closed_pipe_loses_no_answer():
    with ScriptedServer({"lead": ["Four."], "critic": [verdict()]}) as server, Path("/dev/full").open("w") as full:
        env = environment(server)
        assert "No space left" in plangate("ask", "2+2?", stdout=full, env=env, status=1).err
        reader, writer = os.pipe()
        os.close(reader)
        assert plangate("resume", stdout=writer, env=env, status=1).err == ""
        assert plangate("resume", stderr=writer, env=env).out == "Four.\n"
        os.close(writer)


@pytest.mark.parametrize("damaged", ["home", "home/checkpoints.sqlite"])
def test_a_home_that_cannot_be_used_is_named(damaged):
    write(damaged, "not what it should be" * 100)
    assert "PLANGATE_HOME" in plangate("ask", "q", env=environment(home="home"), status=1).err


def test_several_processes_share_a_new_home():
    with ScriptedServer({"lead": lambda request: request.last, "critic": verdict()}) as server:
        running = [start("ask", f"Question {n}", "--json", env=environment(server)) for n in range(3)]
        answers = [json.loads(each.communicate()[0]).get("answer") for each in running]
    assert answers == [f"Question {n}" for n in range(3)]


@pytest.mark.parametrize("args", [["--help"], ["check"]])
def test_help_and_check_import_nothing_heavy(args):
    plangate("init")
    command = [sys.executable, "-X", "importtime", "-m", "plangate", *args]
    imported = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " typer" in imported
    assert not any(f" {name}" in imported for name in ("langgraph", "langchain", "rich", "openai"))


@pytest.mark.parametrize("args", [["ask", "Go"], ["eval", "cases.yaml"]], ids=["ask", "eval"])
def test_nothing_that_a_tool_prints_reaches_stdout(args):
    write(
        "noisy.py", "import os\nprint('on import')\ndef work():\n    print('in tool')\n    os.system('echo in child')"
    )
    write("team.yaml", "orchestrator: {name: lead, tools: [noisy:work]}")
    write("cases.yaml", "- question: Go")
    with ScriptedServer({"lead": [call("work"), "Done."], "critic": verdict()}) as server:
        done = plangate(*args, "--team", "team.yaml", "--json", env=environment(server))
    assert done.json["status"] == "completed"
    assert all(each in done.err for each in ("on import", "in tool", "in child"))
