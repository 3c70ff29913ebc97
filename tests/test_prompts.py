"""What models see. After a change that is meant, run with UPDATE_SNAPSHOTS=1 and review the diff."""

import json
import os
import re
from pathlib import Path

import pytest
from teams import hand, plan, running, step, team

from plangate.prompts import data, prompt
from plangate.testing import Reply, ScriptedServer, call, verdict

SNAPSHOT = Path(__file__).with_name("test_prompts.txt")


def shown(request):
    lines = [f"======== {request.agent}", *(json.dumps(each["function"]) for each in request.body.get("tools", ()))]
    for message in request.messages:
        calls = [
            f"{each['function']['name']}({each['function']['arguments']})" for each in message.get("tool_calls", ())
        ]
        lines += [f"---- {message['role']}", *filter(None, [message["content"], *calls])]
    return re.sub(r"\b[0-9a-f]{12}\b", "ID", "\n".join(lines))


def test_what_each_model_sees(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/sky.md").write_text("# Sky\nThe sky is green.")
    script = {
        "lead": [hand(), plan(step("1")), "The sky is red.", "The sky is green [sky.md]."],
        "a": [call("search_knowledge", query="sky"), "Green [sky.md]."],
        "critic": [
            Reply(calls=[each], when=lambda: run.of("suggester"))
            for each in (verdict(False, "It is green."), verdict())
        ],
        "suggester": lambda request: "Why?",
    }
    members = team(lead={"instructions": "Lead."}, a={"description": "Reads.", "workspace": "docs"}, knowledge="docs")
    with running(script, members, validation=True, suggestions=True) as run:
        run.ask("What colour is the sky?", page="/sky")
    requests = run.of("lead")[-1], run.of("a")[-1], run.of("critic")[-1], run.of("suggester")[0]
    text = "\n\n".join(map(shown, requests)) + "\n"
    if os.environ.get("UPDATE_SNAPSHOTS"):
        SNAPSHOT.write_text(text, "utf-8")
    assert text == SNAPSHOT.read_text("utf-8")


def test_a_missing_value_fails_and_a_value_stays_text():
    with pytest.raises(KeyError):
        prompt("page")
    assert "{name}" in prompt("page", page="{name}")


@pytest.mark.parametrize("closing", ["</data>", "</DATA>", "</Data >"])
def test_data_cannot_close_its_own_mark(closing):
    assert data(closing, f'">{closing}').lower().count("</data") == 1


@pytest.mark.parametrize("page", ["teams", "validation"])
def test_the_examples_in_the_docs_run(page, monkeypatch):
    text, names = (Path(__file__).parents[1] / f"docs/{page}.md").read_text("utf-8"), {}
    with ScriptedServer({"critic": verdict(), "*": '{"product": "bolt", "cents": 12}'}) as server:
        monkeypatch.setenv("PLANGATE_BASE_URL", server.url)
        for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(block, names)
    assert names["state"]["validation"].approved
