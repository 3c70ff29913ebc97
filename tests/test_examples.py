"""The workflows in examples/, with their real scripts and files, and a scripted model."""

import shutil
from pathlib import Path

import pytest
from workflows import Flow, asked, batch, hand, plan, results, write

from plangate.testing import ScriptedServer, call, verdict


def example(name):
    source = Path(__file__).parents[1] / "examples" / name
    return Flow(root=shutil.copytree(source, name, ignore=shutil.ignore_patterns("runs", "db.sqlite*")))


def test_research_report():
    flow = example("research-report")
    finding = {"claim": "Sundays cost 410 euros a week."}
    replies = {
        "research": [
            [plan("reader", "figures"), hand("reader", "What do Sundays cost?"), hand("figures")],
            *("Waiting.", "I have what I need.", write("report.md", "Keep them."), "Written."),
        ],
        "reader": [
            *(
                call("search_knowledge", query="Sundays cost"),
                write("findings.json", {"findings": [finding]}),
                "Found.",
            ),
            *(write("findings.json", {"findings": [finding | {"source": "context/budget.md"}]}), finding["claim"]),
        ],
        "critic": [verdict()],
    }
    with ScriptedServer(replies) as server:
        flow.start(server)
    reader, reports = asked(server, "reader"), {each["route_id"]: each for each in batch(asked(server, "research")[2])}
    assert "410 euros" in results(reader[1])[0] and "source" in reader[3].last
    assert '{"Monday": 18.0, "Saturday": 37.0, "Sunday": 35.0}' in reports["figures"]["result"]
    assert flow.read("execution/research/report.md") == "Keep them."


def test_per_row():
    def label(request):
        if not request.last.startswith("Ticket "):
            return "Done."
        id, body = request.last.removeprefix("Ticket ").split(":", 1)
        kind = "question" if "?" in body else "billing" if "charged" in body or "invoice" in body else "bug"
        return call("update_store", sql=f"UPDATE tickets SET label = '{kind}' WHERE id = {id}")

    flow = example("per-row")
    with ScriptedServer(label) as server:
        flow.start(server)
    assert flow.read("execution/export/queues.md").startswith("# billing\n\n- 2: I was charged twice in March.\n- 5:")
    flow.write("db/tickets.csv", (flow.root / "db/tickets.csv").read_text() + "6,Is there a dark mode?\n")
    with ScriptedServer(label) as server:
        flow.start(server)
    assert len(server.requests) == 3 and flow.sql("SELECT label FROM tickets WHERE id = 6") == [("question",)]


PAYMENTS = {"sales": "826.20", "support": "159.98", "design": "520.00"}


@pytest.mark.parametrize("answer", ["yes", "no"])
def test_approval(answer):
    flow = example("approval")
    with ScriptedServer({"memo": [write("memo.md", "Two claims."), "Written."]}) as server:
        assert "over 500" in flow.start(server)["asks"][0]["question"] and "Font licence" in server.requests[0].last
        assert not (flow.run / "execution/pay").exists()
        flow.answer(server, answer)
    if answer == "yes":
        assert flow.read("execution/pay/payments.json") == PAYMENTS
    else:
        assert flow.ended[-1] == "approve" and not (flow.run / "execution/pay").exists()


def test_approval_is_not_needed_under_the_limit():
    flow = example("approval")
    with ScriptedServer([]) as server:
        flow.start(server, {"variables": {"LIMIT": "1000"}})
    assert flow.ended == ["audit", "triage", "pay"] and flow.read("execution/pay/payments.json") == PAYMENTS
