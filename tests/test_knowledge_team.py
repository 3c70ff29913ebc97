"""Knowledge as a team uses it, with a scripted model."""

import pytest

from plangate import Agent, InputError, Team, build_graph
from plangate.testing import ScriptedServer, call

ASK = {"messages": [("user", "How long do refunds take?")]}


def searcher(request):
    return request.last if request.messages[-1]["role"] == "tool" else call("search_knowledge", query="refund")


@pytest.mark.parametrize("model", [None, "embedder", pytest.param("local", marks=pytest.mark.heavy)])
async def test_each_customer_searches_their_own_folder(tmp_path, model):
    for user, days in {"a": 30, "b": 90}.items():
        (tmp_path / user).mkdir()
        (tmp_path / user / "refunds.md").write_text(f"A refund takes {days} days.")
    team = Team(orchestrator=Agent(name="lead"), knowledge=lambda context: tmp_path / context["user"])
    with ScriptedServer(searcher) as server:
        graph = build_graph(
            team, settings=server.settings(home=tmp_path / "home", embedding_model=model, validation=False)
        )
        for user, own, other in ("a", "30 days", "90 days"), ("b", "90 days", "30 days"):
            state = await graph.ainvoke(ASK, {"configurable": {"thread_id": user}}, context={"user": user})
            assert own in state["messages"][-1].text and other not in state["messages"][-1].text
    pins = [request.headers["x-model-affinity"] for request in server.embedding_requests]
    assert pins == (["a", "a", "b", "b"] if model == "embedder" else [])


async def test_progress_and_unreadable_files_reach_the_stream(tmp_path):
    (tmp_path / "refunds.md").write_text("A refund takes 30 days.")
    (tmp_path / "cut.pdf").write_text("%PDF-1.7")
    with ScriptedServer(searcher) as server:
        team = Team(orchestrator=Agent(name="lead"), knowledge=tmp_path)
        graph = build_graph(team, settings=server.settings(home=tmp_path / "home", validation=False))
        events = {event["type"]: event async for event in graph.astream(ASK, stream_mode="custom")}
    assert (events["indexing"]["done"], events["indexing"]["total"]) == (2, 2)
    assert [line.partition(":")[0] for line in events["unreadable"]["files"]] == ["cut.pdf"]


@pytest.mark.parametrize(
    ("knowledge", "words"), [("dogs", "dogs does not exist"), ("", "one folder"), (5, "one folder")]
)
def test_unusable_knowledge_is_refused_before_any_model_call(knowledge, words):
    with ScriptedServer([]) as server, pytest.raises(InputError, match=words):
        build_graph(Team(orchestrator=Agent(name="lead"), knowledge=knowledge), server.settings()).invoke(ASK)
