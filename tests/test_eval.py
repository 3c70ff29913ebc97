import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from plangate import Agent, InputError, ProviderError, Team, tool
from plangate.evaluation import coherence
from plangate.evaluation.cases import Case, load_cases
from plangate.evaluation.run import evaluate
from plangate.testing import Fault, Reply, ScriptedServer, call, verdict

PLANTED = ("54 days", "frost damage is covered", "voucher", "arrives within 6 working days.\n")


def step(id, specialist, task, **more):
    return {"id": id, "specialist": specialist, "task": task, "check": "A figure.", **more}


def plan_for(question):
    steps = [step(part, "warehouse", part) for part in re.findall(r"\w\w-\d+", question)]
    if "days" in question:
        steps.append(step("days", "purchasing", question, depends_on=[each["id"] for each in steps]))
    return steps


def lead(request):
    if request.turn:
        return " ".join(re.findall(r"\d+ in stock|supplier is \w+|\d+ days", request.last)) + "."
    steps = plan_for(request.last)
    return call("write_plan", steps=steps, start=True) if steps else "Happy to help."


def specialist(name, argument, pattern):
    return lambda ask: ask.last if ask.turn else call(name, **{argument: re.search(pattern, ask.last)[0]})


GOOD = {
    "lead": lead,
    "warehouse": specialist("look_up_part", "part", r"\w\w-\d+"),
    "purchasing": specialist("delivery_days", "supplier", "Quillon|Ostrel"),
    "critic": lambda ask: verdict(False, "Wrong.", "error") if any(x in ask.last for x in PLANTED) else verdict(),
}


def hasty(request):
    """Hands over first, and plans only once that is refused."""
    if request.turn < 2 and (steps := plan_for(request.messages[1]["content"])):
        handover = call("call_sub_agent", route_id="warehouse", task_id="t", instructions="Go.", preferred_tier=1)
        return call("write_plan", steps=steps, start=True) if request.turn else handover
    return lead(request)


def fussy(request):
    if not (request.turn or plan_for(request.last)):
        return call("write_plan", steps=[step("s", "warehouse", "HX-200")], start=True)
    return lead(request)


def polling(request):
    if request.turn == 1:
        return call("query_sub_agent", execution_id=re.search(r'"execution_id": ?"(\w+)"', request.last)[1])
    return (
        " ".join(re.findall(r"\d+ in stock|Quillon|\d+ days", str(request.messages[2:])))
        if request.turn
        else lead(request)
    )


async def coherence_of(script):
    with ScriptedServer(script) as server:
        return await evaluate(coherence.TEAM, load_cases(coherence.CASES), server.settings())


async def test_a_well_behaved_model_is_coherent_and_a_rerun_is_cached():
    with ScriptedServer(GOOD, workers=4) as server:
        first = await evaluate(coherence.TEAM, load_cases(coherence.CASES), server.settings())
        count = len(server.requests)
        again = await evaluate(coherence.TEAM, load_cases(coherence.CASES), server.settings())
    assert [(each["name"], each["failures"]) for each in first["cases"] if not each["passed"]] == []
    assert (first["passed"], first["pass_rate"], first["repairs"], first["unplanned_handovers"]) == (14, 1, 0, 0)
    assert first["usage"]["model_calls"] == count
    assert first["usage"]["input_tokens"] == sum(each.prompt_tokens for each in server.requests[:count])
    assert len({each.headers["x-model-affinity"] for each in server.requests}) == 1
    assert again["cached_share"] > max(first["cached_share"], 0.9)
    assert all("45 days" in each.last for each in server.requests if "54 days" in each.last)


@pytest.mark.parametrize(
    ("script", "groups", "reason"),
    [
        ({"lead": hasty}, {"plans": 3}, "handed work over without a plan"),
        ({"lead": fussy}, {"small talk": 2}, "wrote a plan where none was needed"),
        ({"lead": polling}, {"waits": 2}, "called query_sub_agent"),
        ({"lead": "About 100."}, {"plans": 3, "waits": 2}, "completed no task"),
        ({"critic": verdict()}, {"critic rejects": 4}, "should have been rejected"),
        ({"critic": verdict(False, "No.", "error")}, {"plans": 3, "waits": 2, "critic passes": 3}, "rejected: No."),
        ({"critic": "Fine."}, {"plans": 3, "waits": 2, "critic rejects": 4, "critic passes": 3}, "gave no verdict"),
    ],
)
async def test_a_misbehaving_model_fails_for_its_own_fault(script, groups, reason):
    failed = [each for each in (await coherence_of(GOOD | script))["cases"] if not each["passed"]]
    assert [each["name"].split("/")[0] for each in failed] == [name for name, n in groups.items() for _ in range(n)]
    assert all(reason in " ".join(each["failures"]) for each in failed)


async def test_expectations_repairs_and_turns_that_do_not_end_well():
    @tool(effect="destructive")
    def drop():
        raise AssertionError("nobody approved this")

    replies = {"error": Fault(400, "No such thing."), "drop": call("drop")}
    script = {
        "lead": lambda ask: replies.get(ask.last, "It’s  TUESDAY." if ask.turn else "Monday."),
        "critic": lambda ask: verdict("TUESDAY" in ask.last, "Wrong day."),
    }
    cases = [
        Case(question="day", contains="it's tuesday", excludes="monday", matches="DAY"),
        Case(question="day", contains="x", excludes="tuesday", matches="^a", calls="drop"),
        Case(question="error"),
        Case(question="drop"),
    ]
    with ScriptedServer(script) as server:
        report = await evaluate(Team(orchestrator=Agent(name="lead", tools=[drop])), cases, server.settings())
    good, bad, error, waiting = (each["failures"] for each in report["cases"])
    assert (good, report["repairs"], report["pass_rate"]) == ([], 2, 0.25)
    assert bad == [
        "did not call drop",
        "the reply lacks 'x'",
        "the reply holds 'tuesday'",
        "the reply does not match ^a",
    ]
    assert "No such thing" in error[0]
    assert waiting == ["the turn waits for a person"]


async def test_cases_run_side_by_side_up_to_the_limit_and_a_bad_key_ends_all():
    team, cases = Team(orchestrator=Agent(name="lead")), [Case(question="Hi")] * 6
    with ScriptedServer(Reply("Hello.", when=lambda: len(server.requests) >= 3, delay=0.05)) as server:
        assert (await evaluate(team, cases, server.settings(), concurrency=3))["passed"] == 6
    assert server.requests[3].started >= min(each.ended for each in server.requests[:3])
    with ScriptedServer(Fault(401)) as server, pytest.raises(ProviderError):
        await evaluate(team, cases, server.settings(), concurrency=2)
    assert len(server.requests) < 6


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "cases: List should have at least 1 item"),
        ("- question: a\n  contain: b", "cases[0].contain: unknown field. Did you mean 'contains'?"),
        ("- question: a\n  contains: ''", "cases[0].contains[0]: String should have at least 1"),
        ("- question: a\n  matches: '('", "cases[0].matches: Input should be a valid regular expression"),
        ("- {question: a, name: n}\n- {question: b, name: n}", "cases[1]: another case is named 'n'"),
    ],
)
def test_bad_cases_name_their_place(text, problem):
    Path("cases.yaml").write_text(text)
    with pytest.raises(InputError, match=re.escape(f"cases.yaml: {problem}")):
        load_cases("cases.yaml")


@pytest.mark.parametrize("fields", [{"never_calls": "look_up_parts"}, {"delegates": "Warehouse"}])
async def test_a_misspelt_name_is_refused(fields):
    with ScriptedServer([]) as server, pytest.raises(InputError, match=r"cases\[0\]: the team has no .* Did you mean"):
        await evaluate(coherence.TEAM, [Case(question="Hi", **fields)], server.settings())


def test_expected_text_stays_as_it_was_typed():
    Path("cases.yaml").write_text(
        "\ufeffcases:\r\n- question: 2+2\r\n  contains: [1.10, no, 010, 12:30]\r\n  plan: No\r\n-"
    )
    assert load_cases("cases.yaml") == [Case(question="2+2", contains=["1.10", "no", "010", "12:30"], plan=False)]


def command(server, *args, **env):
    env = os.environ | {"PLANGATE_BASE_URL": server.url, "PLANGATE_MODEL": "scripted"} | env
    program = Path(sys.executable).with_name("plangate")
    return subprocess.run([program, "eval", *map(str, args)], env=env, capture_output=True, text=True)


def test_the_example_team_passes_its_cases():
    example = Path(__file__).parents[1] / "examples" / "team"

    def lead(ask):
        if "boxes" not in ask.messages[1]["content"]:
            return "On Tuesday [orders.md]." if ask.turn else call("search_knowledge", query="orders go out")
        plan = call("write_plan", steps=[step("s", "storekeeper", "Bolts")], start=True)
        return "Order 5 boxes." if ask.turn else plan

    reads = [call("read_skill", name="reorder"), call("read_skill", name="reorder", file="boxes.md")]
    script = {
        "lead": lead,
        "storekeeper": [[*reads, call("stock", item="Bolts")], "5 boxes."],
        "critic": lambda ask: verdict("Friday" not in ask.last, "Tuesday."),
    }
    with ScriptedServer(script) as server:
        done = command(server, example / "cases.yaml", "--team", example / "team.yaml", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["status"], report["passed"], report["total"]) == (0, "completed", 3, 3)
    seen = str([each for each in server.requests if each.agent == "storekeeper"][-1].messages)
    assert all(text in seen for text in ("four weeks", "| bolts | 50 |", '"in_stock":"120"'))


class Collector(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200)

    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.answer(202 if self.headers["x-api-key"] == "right-smith-key" else 401)

    def answer(self, status):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b"{}")

    def log_message(self, *_):
        pass


@pytest.fixture
def collector():
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as server:
        server.bodies, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_the_command_reports_failures_and_logs_to_langsmith(collector):
    env = {"LANGSMITH_ENDPOINT": collector.url, "LANGSMITH_API_KEY": "right-smith-key"}
    with ScriptedServer(GOOD | {"critic": verdict()}) as server:
        done = command(server, "coherence", "--langsmith", "trial", PLANGATE_API_KEY="sk-model-key-012345", **env)
    assert done.returncode == 1
    assert "FAIL critic rejects/wrong number\n  approved, but should have been rejected" in done.stdout
    assert "scripted passed 10 of 14 (71%).\nRepairs: 0. Unplanned handovers: 0." in done.stdout
    sent = b"".join(collector.bodies).decode()
    runs = [json.loads(each) for each in sent.splitlines() if each.startswith('{"id"')]
    names = {each["id"]: each["name"] for each in runs if each.get("name")}
    failed = [names[each["id"]].split("/")[0] for each in runs if "failed" in (each.get("tags") or ())]
    assert failed == ["critic rejects"] * 4
    assert set(re.findall(r'"session_name":"(\w+)"', sent)) == {"trial"}
    assert '"run_type":"llm"' in sent
    assert "sk-model-key" not in sent


def test_the_report_survives_a_refusal_by_langsmith(collector):
    Path("cases.json").write_text('[{"question": "Hi"}]')
    Path(".env").write_text(f"LANGSMITH_ENDPOINT={collector.url}\nLANGSMITH_API_KEY=wrong-smith-key")
    with ScriptedServer(["Hello."]) as server:
        done = command(server, "cases.json", "--langsmith", "trial", "--json")
        missing = command(server, "nothing.yaml")
    assert (done.returncode, json.loads(done.stdout)["passed"]) == (0, 1)
    assert "LangSmith did not take" in done.stderr
    assert "wrong-smith-key" not in done.stderr
    assert (missing.returncode, missing.stderr) == (2, "Error: nothing.yaml: No such file or directory\n")


async def test_a_cached_share_that_the_endpoint_does_not_report_is_unknown():
    with ScriptedServer(Reply("Yes.", usage={"prompt_tokens": 10, "completion_tokens": 1})) as server:
        team = Team(orchestrator=Agent(name="lead"))
        report = await evaluate(team, [Case(question="Well?")], server.settings(validation=False))
    assert (report["usage"]["input_tokens"], report["cached_share"]) == (10, None)
