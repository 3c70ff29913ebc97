import json
import re
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from plangate import Agent, InputError, Team, build_graph

FIELDS = {
    "orchestrator": {"name": "lead", "instructions": "Say é, or 😀.", "delegates": ["no"]},
    "specialists": [{"name": "no", "description": "1.10", "tools": ["team_tools:which"]}],
    "knowledge": "docs",
}
YAML = """\
orchestrator:
  name: lead
  instructions: Say é, or 😀.
  delegates: [no]
  tools:
specialists:
  - name: no
    description: 1.10
    tools: [team_tools.py:which]
  -
knowledge: docs
"""


@pytest.fixture(autouse=True)
def forget_tools():
    yield
    sys.modules.pop("team_tools", None)


def load(text, name="team.yaml", folder="a"):
    Path(folder, "docs").mkdir(parents=True, exist_ok=True)
    Path(folder, "team_tools.py").write_text(f"def which():\n    return {folder!r}\n")
    Path(folder, name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Team.load(Path(folder, name))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (YAML, "team.yaml"),
        ("\ufeff" + YAML.replace("\n", "\r\n"), "team.yml"),
        (json.dumps(FIELDS, indent="\t"), "TEAM.JSON"),
    ],
)
def test_yaml_and_json_give_the_same_team(text, name, tmp_path):
    team = load(text, name)
    assert team == Team(
        orchestrator=Agent(name="lead", instructions="Say é, or 😀.", delegates=["no"]),
        specialists=[Agent(name="no", description="1.10", tools=[sys.modules["team_tools"].which])],
        knowledge=tmp_path / "a" / "docs",
    )


def test_two_teams_keep_their_own_modules_of_one_name():
    before = list(sys.path)
    assert [load(YAML, folder=each).specialists[0].tools[0]() for each in "aba"] == ["a", "b", "a"]
    assert sys.path == before


def test_servers_start_in_the_files_folder(tmp_path):
    team = load("orchestrator: {name: a}\nmcp_servers:\n  s: {command: x, timeout: 5, disabled: no, env: {A: 010}}")
    server = team.mcp_servers["s"]
    assert (server.cwd, server.timeout, server.disabled, server.env) == (str(tmp_path / "a"), 5, False, {"A": "010"})


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "expected a mapping"),
        (YAML.replace("instructions", "instruction"), "orchestrator.instruction: unknown field. Did you mean 'instr"),
        (YAML + "tools: []", "tools: belongs at another level"),
        (YAML.replace("[no]", "[noo]"), "orchestrator ('lead'): unknown delegate 'noo'. Did you mean 'no'?"),
        (YAML.replace("[no]", "no"), "orchestrator.delegates: Input should be a valid list"),
        (YAML.replace(":which", ":witch"), "specialists[0].tools[0]: can't import 'team_tools:witch' (AttributeError"),
        (YAML.replace("docs", "dogs"), "dogs does not exist"),
        (YAML + "knowledge: docs", "line 12: 'knowledge' is given twice"),
        (YAML.replace("  name: lead", "\tname: lead"), "line 2: found character '\\t'"),
        (YAML + "reply: !!python/name:os.getcwd", "line 12: could not determine a constructor"),
        (YAML + "mcp_servers: {s: {}}", "mcp_servers: s: give either `command` or `url`"),
        (YAML.encode("cp1252", "ignore"), "is not UTF-8"),
        pytest.param("[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * 1_000_001, "at most 1,000,000 bytes", id="large"),
    ],
)
def test_errors_name_the_file_and_the_place(text, problem):
    with pytest.raises(InputError, match=f"^a/team.yaml: .*{re.escape(problem)}"):
        load(text)


NAMES = st.sampled_from([*Team.model_fields, *Agent.model_fields])
ANY = st.recursive(
    st.sampled_from([None, 1, "", "a", "docs", "\0", "~nobody-here"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES | st.just("url"), inner, max_size=2),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck))
@given(NAMES, ANY)
def test_any_value_in_any_field_builds_or_is_refused_by_name(field, value):
    fields = {"orchestrator": {"name": "lead"}}
    (fields if field in Team.model_fields else fields["orchestrator"])[field] = value
    try:
        assert build_graph(load(yaml.safe_dump(fields))).name in ("lead", "a", "docs")
    except InputError as error:
        assert re.search(f"team.yaml|orchestrator|{field}", str(error))


def write_plan():
    pass


@pytest.mark.parametrize(
    ("lead", "specialists", "problem"),
    [
        ({"delegates": ["x"]}, [], "unknown delegate 'x'. The specialists are: none"),
        ({}, [{"name": "lead"}], "specialists[0] ('lead'): duplicate name"),
        ({}, [{"name": "join"}], "belongs to a part of the graph"),
        ({}, [{"name": "two words"}], "a name is a letter"),
        ({}, [{"name": "a", "graph": 1, "instructions": "x"}], "can't also have instructions"),
        ({"tools": [write_plan]}, [], "tools[0] is a duplicate"),
        ({"tools": [lambda: 1]}, [], "tools[0] is named '<lambda>'"),
        ({"tools": ["text"]}, [], "tools[0] is no usable function"),
        ({"model": 3}, [], "`model` takes"),
    ],
)
def test_bad_teams_fail_at_build(lead, specialists, problem):
    team = Team(orchestrator=Agent(name="lead", **lead), specialists=specialists)
    with pytest.raises(InputError, match=re.escape(problem)):
        build_graph(team)
