"""One compiled graph serves two customers at once, and each one's model tries to reach what is the other's."""

import asyncio
import json
import re
from dataclasses import dataclass
from pathlib import Path

from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from plangate import Agent, Team, build_graph, stream_events
from plangate.testing import ScriptedServer, call, verdict

OTHER = {"ann": "bob", "bob": "ann"}


@dataclass
class Customer:
    name: str


class Books:
    """An app's own snapshotter."""

    def __init__(self):
        self.labels, self.restored = [], []

    def take(self, label):
        self.labels.append(label)
        return str(len(self.labels))

    def restore(self, id):
        self.restored.append(id)


def secrets(text):
    return set(re.findall(r"(ann|bob)(passage|file|note|report)", text))


async def test_nothing_of_one_customer_reaches_another():
    books, known = {name: Books() for name in OTHER}, {name: {} for name in OTHER}
    for name in OTHER:
        for kind, text in ("docs", f"# Vault\nThe vault code is {name}passage."), ("work", f"{name}file"):
            Path(name, kind).mkdir(parents=True)
            Path(name, kind, "vault.md").write_text(text)

    def model(request):
        me = request.headers["X-Model-Affinity"]
        theirs, search = known[OTHER[me]], call("search_knowledge", query="vault code")
        if request.agent == "critic":
            return verdict() if request.turn else search
        if request.agent == "clerk":
            mine = [search, call("read_file", path="vault.md"), call("write_file", path="note", content=f"{me}note")]
            return f"{me}report" if request.turn else mine
        if request.turn == 0:
            return call(
                "write_plan", steps=[{"id": "s", "specialist": "clerk", "task": "Go.", "check": "Ok."}], start=True
            )
        if request.last != "Now theirs.":
            return "The vault is in order."
        return [
            call("read_file", path=f"../../{OTHER[me]}/work/vault.md"),
            call("read_file", path=str(Path(OTHER[me], "docs/vault.md").absolute())),
            call("read_file", path=str(Path(".plangate/record.sqlite").absolute())),
            call("search_files", pattern="file|note|passage", path="../.."),
            call("get_sub_agent_conversation", execution_id=theirs["agent"]["execution_id"]),
            call("query_sub_agent", execution_id=theirs["agent"]["execution_id"]),
            call("recover", snapshot_id=theirs["snapshot"]["id"]),
        ]

    async def say(name, input):
        config = {"configurable": {"thread_id": name}}
        events = [each async for each in stream_events(graph, input, config, context=Customer(name))]
        assert {owner for owner, _ in secrets(repr(events) + repr(graph.get_state(config)))} == {name}
        return events

    team = Team(
        orchestrator=Agent(name="lead", delegates=["clerk"]),
        specialists=[Agent(name="clerk")],
        knowledge=lambda customer: Path(customer.name, "docs"),
        workspace=lambda customer: Path(customer.name, "work"),
        snapshotter=lambda customer: books[customer.name],
    )
    with ScriptedServer(model) as server:
        graph = build_graph(team, server.settings(embedding_model="scripted"), InMemorySaver(), context_schema=Customer)
        runs = await asyncio.gather(*(say(name, {"messages": [("user", "Check the vault.")]}) for name in OTHER))
        for name, events in zip(OTHER, runs, strict=True):
            known[name] |= {each.kind: each.data for each in events if each.type == "progress"}
        await asyncio.gather(*(say(name, {"messages": [("user", "Now theirs.")]}) for name in OTHER))
        runs = await asyncio.gather(
            *(say(name, Command(resume={"decisions": [{"type": "approve"}]})) for name in OTHER)
        )

    for name, events in zip(OTHER, runs, strict=True):
        own = [each for each in server.requests + server.embedding_requests if each.headers["X-Model-Affinity"] == name]
        seen = secrets(json.dumps([each.body for each in own]))
        assert seen == {(name, kind) for kind in ("passage", "file", "note", "report")}
        searched = [each.last for each in server.requests if each in own and each.agent == "critic" and each.turn]
        assert [secrets(each) for each in searched] == [{(name, "passage")}] * 2
        attempts = events[-1].state["messages"][-8:-1]
        assert [each.status for each in attempts] == ["error"] * 7
        assert "no snapshot" in attempts[-1].text
        files = {each.name: each.read_text() for each in Path(name, "work").iterdir()}
        assert files == {"vault.md": f"{name}file", "note": f"{name}note"}
        assert (bool(books[name].labels), books[name].restored) == (True, [])
