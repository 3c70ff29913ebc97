"""The viewer over HTTP, on real runs against the scripted server."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urljoin, urlsplit

import pytest
from bs4 import BeautifulSoup
from langgraph.checkpoint.memory import InMemorySaver

from plangate import Agent, InputError, Run, Team, build_graph, build_workflow, load_plan, tool
from plangate.testing import Fault, Reply, ScriptedServer, call, verdict
from plangate.viewer import Viewer, export

HOME = ".plangate"
MARKUP = "\"'></template></script></title></pre><img src=data:, onerror=window.injected=1 id=injected>{{7*7}}"
DRAFT = "Renew with Birch: it costs 41,000 a year and can be ended with 30 days of notice."
REPAIR = "Renew with Birch: it costs 41,000 a year and can be ended with 90 days of notice (birch.md, section 7)."


def step(id, specialist, task, **more):
    return {"id": id, "specialist": specialist, "task": task, "check": "Names its source.", **more}


def record_turn(extra="", pace=0.0):
    """A refused handover, a plan, a retried call, a rejected draft and its repair. `extra` ends every text."""

    @tool(effect="read")
    async def read_contract(name: str) -> str:
        """Read one supplier's contract."""
        await asyncio.sleep(pace * 0.6)
        return f"{name}, section 7: either party may end this agreement with 90 days of notice.{extra}"

    def specialist(request):
        slow = "Birch" in str(request.messages[1])
        if request.turn == 0:
            return Reply(calls=[call("read_contract", name=f"birch.md{extra}")], delay=pace)
        return Reply(f"The terms are in section 7.{extra}", delay=pace * (3 if slow else 1.2))

    advice = "Quote the contract, and name the section that each fact comes from. " * 12
    team = Team(
        orchestrator=Agent(name="lead", instructions=advice + extra, delegates=["reader", "analyst"]),
        specialists=[
            Agent(name=name, description="Reads contracts.", instructions=advice, tools=[read_contract])
            for name in ("reader", "analyst")
        ],
    )
    steps = [
        step("terms", "reader", "Read the contract of {item}.", for_each=["Alder", "Birch", f"Cedar{extra}"]),
        step("spending", "analyst", f"Add up last year's invoices.{extra}"),
        step("compare", "analyst", "Compare cost and notice.", depends_on=["terms", "spending"]),
    ]
    early = call("call_sub_agent", route_id="reader", task_id="read", instructions="Read.", preferred_tier=1)
    script = {
        "lead": [
            Reply(calls=[early], delay=pace),
            Reply(calls=[call("write_plan", steps=steps, start=True)], delay=2 * pace),
            Fault(503, f"Overloaded.{extra}"),
            Reply(DRAFT + extra, delay=2 * pace),
            Reply(REPAIR + extra, delay=1.5 * pace),
        ],
        "critic": [
            Reply(calls=[verdict(False, f"The contract says 90 days, not 30.{extra}", "error")], delay=pace),
            Reply(calls=[verdict()], delay=pace),
        ],
        "*": specialist,
    }
    with ScriptedServer(script) as server:
        graph = build_graph(team, settings=server.settings(retry_delay=pace))
        graph.invoke({"messages": [("user", f"Which of our three suppliers should we renew with?{extra}")]})
    return server


def get(viewer, path="", method="GET", hosts=None):
    _, address, path, query, _ = urlsplit(path if path.startswith("http:") else viewer.url + path)
    connection = HTTPConnection(address)
    connection.putrequest(method, f"{path}?{query}", skip_host=True)
    for host in [address] if hosts is None else hosts:
        connection.putheader("Host", host)
    connection.endheaders()
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def html(viewer, path=""):
    status, text = get(viewer, path)
    assert status == 200, text
    return BeautifulSoup(text, "html.parser")


def pane(viewer, title):
    """A node's pane, with every part opened."""
    [box] = [each for each in html(viewer).select(".box > button") if each.b.text == title]
    found = html(viewer, box["data-node"])
    for part in found.select("[data-part]"):
        part.append(html(viewer, part["id"]))
    return found


def texts(within, selector):
    return [" ".join(each.text.split()) for each in within.select(selector)]


def states(page):
    return {box.b.text: box["class"][1] for box in page.select(".box")}


def test_the_overview_has_the_plan_every_call_and_the_tokens():
    server = record_turn(pace=0.1)
    with Viewer() as viewer:
        page = html(viewer)

    titles = ["lead", "terms", "terms:Alder", "terms:Birch", "terms:Cedar", "spending", "compare"]
    assert states(page) == dict.fromkeys(titles, "completed")
    assert texts(page, ".box .box .box b") == titles[2:5]
    assert len(page.select(".box > svg > path")) == 2
    assert texts(page, ".box.critical > button b") == ["terms:Birch", "compare"]
    assert len(page.select(".row i.model, .row i.side")) == len(server.requests) - 1
    assert len(page.select(".row i.error")) == 2  # the refused handover and the 503
    sent = [request for request in server.requests if request.agent == "reader"]
    tokens = [
        f"{sum(getattr(each, f'{kind}_tokens') for each in sent):,}" for kind in ("prompt", "cached", "completion")
    ]
    [row] = [row for row in page.select("tr") if row.td and next(row.td.stripped_strings) == "reader"]
    assert list(row.stripped_strings)[1:6] == ["6", "3", *tokens]
    assert not page.select(".miss")


def test_a_node_shows_its_drafts_gates_prompts_and_conversation():
    server = record_turn()
    with Viewer() as viewer:
        lead, child = pane(viewer, "lead"), pane(viewer, "compare")

    assert texts(lead, ".drafts p") == [DRAFT, REPAIR]
    assert (texts(lead, ".drafts del")[0], texts(lead, ".drafts ins")[0]) == ("30", "90")
    assert texts(lead, "[id^=events] .badge") == ["refused", "rejected", "approved"]
    assert server.requests[0].system in lead.text
    assert texts(lead, "article[id] p").count(DRAFT) == 1
    assert DRAFT not in texts(lead, ".said p")
    assert any("Overloaded." in each for each in texts(lead, "article.error"))
    assert [each["class"][0] for each in child.select("article")] == ["said", "model", "tool", "model"]
    assert texts(child, "p > button") == ["terms:Alder", "terms:Birch", "terms:Cedar", "spending"]


def test_failed_skipped_and_unstarted_steps_are_told_apart():
    team = Team(
        orchestrator=Agent(name="lead", instructions="Lead.", delegates=["reader"]),
        specialists=[Agent(name="reader", description="Reads.", instructions="Read.")],
    )
    started = [step("a", "reader", "Read."), step("b", "reader", "Read.", depends_on=["a"])]
    later = call("write_plan", steps=[step("c", "reader", "Read.")], start=False)
    script = {"lead": [call("write_plan", steps=started, start=True), later, "It failed."], "reader": Fault(400, "No.")}
    with ScriptedServer(script) as server:
        build_graph(team, settings=server.settings(validation=False)).invoke({"messages": [("user", "Read it.")]})
    with Viewer() as viewer:
        assert states(html(viewer)) == {"lead": "completed", "a": "failed", "b": "skipped", "c": "planned"}
        assert texts(pane(viewer, "b"), "h2") == ["b skipped"]


def test_a_miss_in_the_next_turn_shows_where_the_prompt_changed():
    saver = InMemorySaver()
    with ScriptedServer("Hello.") as server:
        for clock in "10:01", "10:02":
            team = Team(orchestrator=Agent(name="clerk", instructions=f"It is {clock}"))
            graph = build_graph(team, settings=server.settings(validation=False), checkpointer=saver)
            graph.invoke({"messages": [("user", "Hello?")]}, {"configurable": {"thread_id": "t"}})
    with Viewer() as viewer:
        page = html(viewer)
        assert not html(viewer, f"?run={Run.list()[1]['id']}").select(".miss")
    assert f"the system prompt, at character {server.requests[0].system.index('10:01') + 5}." in page.text
    assert (texts(page, ".miss del")[0][0], texts(page, ".miss ins")[0][0]) == ("1", "2")


def test_run_text_stays_text_in_an_export_and_in_a_notebook():
    record_turn(MARKUP)
    for text in export("run.html").read_text(encoding="utf-8"), Run.open()._repr_html_():
        page = BeautifulSoup(text, "html.parser")
        assert not page.select("#injected, [onerror], [src], a")
        assert f"terms:Cedar{MARKUP}" in states(page)
        assert page.select(".row i.model")


def test_data_frames_agree_with_the_server():
    server, run = record_turn(), Run.open()
    calls, steps = run.calls, run.steps
    assert calls.input_tokens.sum() == steps.input_tokens.sum() == run.usage["input_tokens"] > 0
    assert calls.output_tokens.sum() == sum(request.completion_tokens for request in server.requests)
    assert sorted(calls[calls.kind == "model"].agent) == sorted(request.agent for request in server.requests)
    assert set(calls.run_id) == set(steps.id)
    assert (steps.ended >= steps.started).all()
    assert list(steps.depth) == [0, 1, 1, 1, 1, 1]
    assert json.loads(json.dumps(run.to_dict()))["verdict"]["repairs"] == 1


def test_it_only_reads_and_only_under_its_own_name():
    record_turn()
    before = Path(HOME, "record.sqlite").read_bytes()
    with Viewer() as viewer:
        assert urlsplit(viewer.url).hostname == "127.0.0.1"
        for hosts in [], [""], ["other.test"], ["localhost.other.test"], ["127.0.0.1:1@other.test"], ["localhost", "x"]:
            status, text = get(viewer, hosts=hosts)
            assert (status, "suppliers" in text, viewer.secret in text) == (403, False, False)
        for path in "/", "/overview", "/guess/", f"/{viewer.secret[:-1]}/", f"/{viewer.secret}":
            status, text = get(viewer, urljoin(viewer.url, path))
            assert (status, "suppliers" in text, viewer.secret in text) == (403, False, False)
        assert get(viewer, hosts=["LocalHost:9000"])[0] == 200
        assert {get(viewer, method=method)[0] for method in ("POST", "PUT", "DELETE")} == {501}
        assert {get(viewer, path)[0] for path in ("../record.sqlite", "page.js", "?run=none", "node-0")} == {404}
    assert Path(HOME, "record.sqlite").read_bytes() == before
    assert Path(HOME, "record.sqlite").stat().st_mode & 0o077 == 0


def test_a_killed_run_is_shown_as_killed_where_that_can_be_told(monkeypatch):
    code = """
from plangate import Agent, Team, build_graph
team = Team(orchestrator=Agent(name="lead", delegates=["slow"]), specialists=[Agent(name="slow", description="Slow.")])
build_graph(team).invoke({"messages": [("user", "Take your time.")]})
"""
    plan = call("write_plan", steps=[step("s", "slow", "Wait.")], start=True)
    with ScriptedServer({"lead": plan, "slow": Reply("Late.", when=lambda: False)}) as server:
        env = os.environ | {"PLANGATE_BASE_URL": server.url}
        with subprocess.Popen([sys.executable, "-c", code], env=env) as process:
            try:
                while not Run.list() or [each.status for each in Run.open().executions] != ["running", "running"]:
                    assert process.poll() is None
                    time.sleep(0.1)
                with Viewer() as viewer:
                    version = get(viewer, "version")
                    assert html(viewer).h1.span.text == "running"
                    process.kill()
                    process.wait()
                    assert get(viewer, "version") != version
                    assert html(viewer).h1.span.text == "killed"
            finally:
                process.kill()
    assert [Run.list()[0]["status"], *Run.open().steps.status] == ["killed"] * 3
    monkeypatch.setattr("socket.gethostname", lambda: "another-machine")
    assert Run.open().status == "running"


def test_errors_name_their_cause():
    with pytest.raises(InputError, match="No run is recorded"):
        Viewer()
    record_turn()
    with Viewer() as viewer, pytest.raises(InputError, match="can't listen on port"):
        Viewer(port=urlsplit(viewer.url).port)
    with pytest.raises(InputError, match=r"missing.run\.html: No such file"):
        export("missing/run.html")


def test_serve_gives_its_address_and_ends_on_ctrl_c():
    record_turn()
    code = "import signal; signal.signal(2, signal.default_int_handler); from plangate.viewer import serve; "
    command = [sys.executable, "-uc", f"{code}serve(browser=False)"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.url = process.stdout.readline().strip()
        try:
            assert "suppliers" in html(process).h1.text
        finally:
            process.send_signal(signal.SIGINT)
        assert (process.communicate(), process.returncode) == (("", ""), 0)


def record_workflow(extra="", way="publish"):
    """A step with routes that fails its file gate once, a choice, and a step that the choice passes by."""

    def route(id):
        inner = {"type": "regular", "id": id, "title": id, "description": "Do as you are asked."}
        return {"route_id": id, "route_name": id, "condition": "When needed", "sub_agent_step": inner}

    ways = [{"route_id": id, "route_name": id, "condition": id, "next_step_id": id} for id in ("escalate", "publish")]
    steps = [
        {
            "type": "orchestrator",
            "id": "report",
            "title": f"Write the report{extra}",
            "description": "Have it drafted, then write report.md.",
            "validation_schema": {"files": [{"path": "report.md", "must_exist": True}]},
            "predefined_routes": [route("draft"), route("translate")],
        },
        {"type": "routing", "id": "choose", "title": "Choose", "routes": ways, "default_route_id": way},
        {"type": "regular", "id": "escalate", "title": "Escalate", "description": "Tell a person."},
        {"type": "regular", "id": "publish", "title": "Publish", "description": "Publish it."},
    ]
    Path("flow/planning").mkdir(parents=True)
    Path("flow/planning/plan.json").write_text(json.dumps({"steps": steps}))
    plan = call("write_plan", steps=[step("first", "draft", "Draft it.")], start=True)
    write = call("write_file", path="report.md", content=f"All is well.{extra}")
    with ScriptedServer({"report": [plan, "Done.", write, "Now it is written."], "*": "Done."}) as server:
        build_workflow(load_plan("flow"), settings=server.settings()).invoke({})


def test_a_workflow_shows_routes_choices_gates_and_files():
    record_workflow()
    with Viewer() as viewer:
        page, report, choose = html(viewer), pane(viewer, "Write the report"), pane(viewer, "Choose")

    assert list(states(page).items())[1:] == [
        ("Write the report", "completed"),
        ("first", "completed"),
        ("translate", "planned"),
        ("Choose", "completed"),
        ("Escalate", "planned"),
        ("Publish", "completed"),
    ]
    assert texts(page, ".box .box .box b") == ["first", "translate"]
    assert len(page.select(".box > svg > path:not([stroke-dasharray])")) == 2
    gates = [each for each in texts(report, "article header") if "File gate" in each]
    assert ["failed" in each for each in gates] == [True, False]
    assert "first → draft" in texts(report, "article b")
    assert "choose → publish" in texts(choose, "article b")
    assert "All is well." in texts(report, "[id^=files] pre")
    assert texts(report, "#written button") == ["report.md"]


def test_an_edge_between_two_steps_that_ran_is_dashed_if_it_was_not_taken():
    record_workflow(way="escalate")
    with Viewer() as viewer:
        assert sorted(each.has_attr("stroke-dasharray") for each in html(viewer).select(".box > svg > path")) == [
            0,
            0,
            0,
            1,
        ]


def test_files_are_text_bounded_and_never_from_outside_the_folder():
    record_workflow(MARKUP)
    [report] = Path("flow/runs").rglob("report.md")
    Path("flow/.env").write_text("SECRET")
    Path("flow/notes.txt").write_text("SECRET")
    report.with_name(".hidden").write_text("SECRET")
    report.with_name("link.txt").symlink_to(Path("flow/notes.txt").absolute())
    report.with_name("linked").symlink_to(Path("flow").absolute())
    report.with_name("long.txt").write_text("x" * 1_000_000)
    report.with_name("picture.png").write_bytes(b"\x89PNG\0")
    text = export("run.html").read_text(encoding="utf-8")
    assert ("SECRET" in text, "(not text)" in text, "1.0 MB, its beginning" in text) == (False, True, True)
    assert len(text) < 200_000
    assert not BeautifulSoup(text, "html.parser").select("#injected")


def test_runs_with_no_thread_are_not_compared():
    async def personal(call, proceed):
        call.system = f"{call.context} is asking. {call.system}"
        return await proceed(call)

    with ScriptedServer(Reply("Noted.", usage="absent")) as server:
        team = Team(orchestrator=Agent(name="clerk"))
        graph = build_graph(team, server.settings(validation=False), around_model=[personal])
        for name in "Annabel", "Robert":
            graph.invoke({"messages": [("user", f"{name} has a question.")]}, context=name)
    assert "Annabel" not in export("run.html").read_text()
    assert Run.open().cache_misses == []


def test_a_workflows_title_has_its_variables():
    steps = [{"type": "regular", "id": "a", "description": "Do it."}]
    Path("flow/planning").mkdir(parents=True)
    Path("flow/planning/plan.json").write_text(json.dumps({"objective": "Study {{TOPIC}}.", "steps": steps}))
    with ScriptedServer("Done.") as server:
        build_workflow(load_plan("flow", {"TOPIC": "bees"}), server.settings()).invoke({})
    assert Run.open().task == "Study bees."
