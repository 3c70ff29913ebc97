"""The notebooks, in a real kernel and with no key."""

from pathlib import Path

import nbformat
import pytest
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from nbclient import NotebookClient

from plangate import Agent, Team, build_graph
from plangate.testing import ScriptedServer

FOLDER = Path(__file__).parents[1] / "notebooks"
# What each must have shown, and what must hold at its end.
EXPECTED = {
    "1-first-team": ("[completed] 42 in all", "event.state['usage']['model_calls'] == 7"),
    "2-explore-a-run": ("<svg", "'12 and 30 make 42.' in run.request(last)['messages'][-1]['content']"),
    "3-fork-a-checkpoint": ("['We have 42.', 'Wir haben 42.']", "len(graph.get_state(thread).values['children']) == 2"),
    "4-what-the-cache-saves": (
        "system prompt",
        "total.share_of_full_price.plain < 0.5 < total.share_of_full_price.clock",
    ),
}


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_stored_clean_and_runs(path, tmp_path):
    notebook, (shown, holds) = nbformat.read(path, 4), EXPECTED[path.stem]
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)
    notebook.cells.append(nbformat.v4.new_code_cell(f"assert {holds}"))
    NotebookClient(notebook, timeout=120).execute(cwd=tmp_path)
    outputs = [each for cell in notebook.cells for each in cell.get("outputs", ())]
    assert shown in "".join(each.get("text") or "".join(each["data"].values()) for each in outputs)
    assert [each for each in outputs if each.get("name") == "stderr"] == []


async def test_sync_calls_work_on_the_loop_that_owns_the_checkpointer():
    ask, thread = {"messages": [("user", "Who?")]}, {"configurable": {"thread_id": "t"}}
    with ScriptedServer(["One.", "Two."]) as server:
        async with AsyncSqliteSaver.from_conn_string("threads.sqlite") as saver:
            graph = build_graph(Team(orchestrator=Agent(name="lead")), server.settings(validation=False), saver)
            await graph.ainvoke(ask, thread)
            assert [each.text for each in graph.invoke(ask, thread)["messages"]] == ["Who?", "One.", "Who?", "Two."]
            assert len(graph.get_state(thread, subgraphs=True).values["messages"]) == 4
