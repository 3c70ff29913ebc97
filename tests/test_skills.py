from pathlib import Path

import pytest

from plangate import Agent, InputError, Team, build_graph
from plangate.testing import ScriptedServer, call

GOOD = "---\nname: tone\ndescription: How to sound.\n---\nBe brief.\n\n---\nNo {jargon}.\n"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())


def run(folders, *calls):
    with ScriptedServer([list(calls), "Done."]) as server:
        graph = build_graph(Team(orchestrator=Agent(name="lead", skills=folders)), server.settings(validation=False))
        state = graph.invoke({"messages": [("user", "Go.")]})
    return server.requests[0].system, [each for each in state["messages"] if each.type == "tool"]


def test_the_prompt_lists_skills_and_the_rest_is_read_on_demand(tmp_path):
    write({"all/z/SKILL.md": GOOD, "all/z/ref/words.md": "Plain words.", "audit/SKILL.md": "---\ndescription: no\n---"})
    calls = call("read_skill", name="tone"), call("read_skill", name="tone", file="./ref/words.md")
    system, (body, other) = run(["all", "audit", "all/z"], *calls)
    assert system.endswith("\n- audit: no\n- tone: How to sound.")
    assert "Be brief" not in system
    assert str(tmp_path) not in system
    assert body.text == "Be brief.\n\n---\nNo {jargon}.\n\nThis skill's other files, for read_skill: ref/words.md"
    assert other.text == "Plain words."


def test_only_a_skills_own_visible_text_can_be_read(tmp_path):
    write({"s/SKILL.md": GOOD, "s/.env": "private", "outside": "private", "s/big": "private" * 200_000, "s/a": b"\xff"})
    Path("s/link").symlink_to("../outside")
    Path("s/inner").symlink_to(".env")
    files = ["../outside", str(tmp_path / "outside"), ".env", "link", "inner", "big", "a"]
    _, results = run(["s"], call("read_skill", name="x"), *(call("read_skill", name="tone", file=f) for f in files))
    assert [each.status for each in results] == ["error"] * 8
    assert "Yours are: tone" in results[0].text
    assert not any("private" in each.text for each in results)


@pytest.mark.parametrize(
    ("name", "text"),
    [("SKILL.md", "\ufeff" + GOOD.replace("\n", "\r\n")), ("skill.md", "\n" + GOOD.replace("\n", " \n", 4))],
)
def test_a_file_as_people_save_it(name, text):
    write({f"s/{name}": text})
    system, (body,) = run(["s"], call("read_skill", name="tone"))
    assert system.endswith("- tone: How to sound.")
    assert body.text == "Be brief.\n\n---\nNo {jargon}."


@pytest.mark.parametrize(
    ("files", "problem"),
    [
        ({"s/notes.md": ""}, r"orchestrator \('lead'\): there is no SKILL.md in s"),
        ({"s/SKILL.md": "Be brief."}, "s/SKILL.md: it must begin with"),
        ({"s/SKILL.md": "---\nname: a\n---\n"}, "s/SKILL.md: description: Field required"),
        ({"s/SKILL.md": "---\nname: a\ndescription: Use: always\n---\n"}, "s/SKILL.md: line 3: .* put quotes"),
        ({"s/SKILL.md": GOOD.encode("utf-16")}, "s/SKILL.md: byte 0 is not UTF-8"),
        ({"s/a/SKILL.md": GOOD, "s/b/SKILL.md": GOOD}, "s/b/SKILL.md: the skill in .*s/a is named 'tone' too"),
    ],
)
def test_bad_skills_fail_at_build(files, problem):
    write(files)
    with pytest.raises(InputError, match=problem):
        build_graph(Team(orchestrator=Agent(name="lead", skills=["s"])))
