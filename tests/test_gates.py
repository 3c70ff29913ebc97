import json
import os
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plangate.spec.errors import ToolError
from plangate.spec.plan import Check, DbRule, FileRule, Schema
from plangate.spec.plan.matching import compile_query
from plangate.validation.gates import MAX_JSON_BYTES, check_gate
from plangate.workspace.sql import read_rows


def gate(folder, *files, db=(), stale=()):
    return check_gate(
        Schema(files=files, db=db),
        lambda name: folder / name,
        lambda sql: read_rows(folder / "db.sqlite", sql),
        lambda path: path.name not in stale,
    )


def problems(folder, document, **check):
    (folder / "a.json").write_text(json.dumps(document))
    return " ".join(gate(folder, FileRule(name="a.json", checks=(Check(**check),))).problems)


def versus(path, kind, other):
    return {"path": path, "consistency": kind, "compare_with_path": other}


DOCUMENT = {
    "name": "Ørsted",
    "count": 2,
    "text": "2",
    "flag": True,
    "none": [],
    "odd-key": 1.5,
    "ids": [1, 2],
    "rows": [
        {"id": 1, "parent": 2, "n": 1, "tags": ["a"], "pick": "a", "note": "x"},
        {"id": 2, "parent": 1, "n": 2, "tags": ["b", "c"], "pick": "a"},
    ],
}


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ({"path": "$.absent", "value_type": "string"}, ""),
        ({"path": "$.absent", "must_exist": True}, "$.absent is missing."),
        ({"path": "$.absent[*].id", "must_exist": True}, "$.absent is missing, for $.absent[*].id."),
        ({"path": "$.none[*].id", "must_exist": True}, ""),
        ({"path": "$.name[*]", "must_exist": True}, "$.name[0] is missing."),
        ({"path": "$.rows[*].note", "must_exist": True}, "$.rows[1].note is missing."),
        ({"path": "$.rows[-1].id", "must_exist": True, "min_value": 2}, ""),
        ({"path": "$.rows[2]", "must_exist": True}, "$.rows[2] is missing."),
        (
            {"path": "$.rows[?@.id > 2]", "must_exist": True},
            "$.rows[?@.id > 2] matches nothing, and must match something.",
        ),
        ({"path": "$..id", "max_value": 1}, "$.rows[1].id must be at most 1, not 2."),
        ({"path": "$.flag", "value_type": "number"}, "$.flag must be of type number, not true."),
        ({"path": "$.odd-key", "value_type": "integer"}, '$["odd-key"] must be of type integer, not 1.5.'),
        ({"path": "$.name", "min_length": 6, "max_length": 6}, ""),
        ({"path": "$.name", "max_length": 5}, "$.name has length 6, which must be at most 5."),
        ({"path": "$.none", "min_length": 1}, "$.none has length 0, which must be at least 1."),
        ({"path": "$.count", "min_length": 1}, "$.count must be a string or an array, not 2."),
        ({"path": "$.count", "min_value": 2, "max_value": 2}, ""),
        ({"path": "$.count", "max_value": 0}, "$.count must be at most 0, not 2."),
        ({"path": "$.text", "min_value": 1}, '$.text must be a number, not "2".'),
        ({"path": "$.name", "pattern": "st"}, ""),
        ({"path": "$.text", "pattern": r"^\\d$"}, ""),
        ({"path": "$.count", "pattern": "2"}, "$.count must be a string that matches /2/, not 2."),
        (versus("$.count", "equals", "$.text"), ""),
        (versus("$.count", "equals", "$.flag"), "$.count is 2, and must equal $.flag, which is true."),
        (versus("$.count", "equals", "$.absent"), "$.count can't be compared with $.absent, which is missing."),
        (versus("$.ids[*]", "equals", "$.rows[*].id"), ""),
        (versus("$.count", "equals", "$.rows[*].n"), "$.count is 2, and must equal $.rows[0].n, which is 1."),
        (versus("$.count", "greater_than", "$.ids[0]"), ""),
        (
            versus("$.ids[*]", "less_than", "$.count"),
            "$.ids[1] is 2, and must be a number less than $.count, which is 2.",
        ),
        (versus("$.count", "array_length", "$.rows"), ""),
        (versus("$.rows", "array_length", "$.count"), ""),
        (versus("$.count", "array_length", "$.rows[?@.id > 0]"), ""),
        (versus("$.rows[*].n", "array_length", "$.rows[*].tags"), ""),
        (
            versus("$.count", "array_length", "$.none"),
            "$.count is 2, and must agree, as an array and its length, with $.none, which is an array of 0.",
        ),
        (versus("$.count", "in_array", "$.ids"), ""),
        (versus("$.rows[*].parent", "in_array", "$.rows[*].id"), ""),
        (
            versus("$.rows[*].pick", "in_array", "$.rows[*].tags"),
            '$.rows[1].pick is "a", which is not in $.rows[*].tags.',
        ),
        (versus("$.count", "in_array", "$.text"), '$.count must be in $.text, which must be an array, not "2".'),
    ],
)
def test_json_checks(tmp_path, check, expected):
    assert problems(tmp_path, DOCUMENT, **check) == (expected and f"a.json: {expected}")


def test_every_problem_is_listed_and_counted(tmp_path):
    (tmp_path / "Report.md").write_text("x")
    (tmp_path / "a.json").write_text('{"n": 1}')
    checks = (Check(path="$.n", min_value=2), Check(path="$.m", must_exist=True), Check(path="$.n"))
    result = gate(tmp_path, FileRule(name="reports.md", must_exist=True), FileRule(name="a.json", checks=checks))
    assert result.problems == [
        "reports.md: does not exist. Write it under exactly that name. There is a 'Report.md'.",
        "a.json: $.n must be at least 2, not 1.",
        "a.json: $.m is missing.",
    ]
    assert (result.total_checks, result.files_checked) == (5, ["reports.md", "a.json"])
    assert gate(tmp_path) == ([], 0, [])


def test_a_file_from_an_earlier_run_is_absent(tmp_path):
    (tmp_path / "a.md").write_text("x")
    assert gate(tmp_path, FileRule(name="a.md", must_exist=True)).problems == []
    assert "earlier run" in gate(tmp_path, FileRule(name="a.md", must_exist=True), stale=["a.md"]).problems[0]
    assert gate(tmp_path, FileRule(name="a.md"), FileRule(name="b.md"), stale=["a.md"]).problems == []


def test_only_a_file_or_a_filled_folder_counts(tmp_path):
    for name in ("drafts", "empty", "report.md"):
        (tmp_path / name).mkdir()
    (tmp_path / "drafts/a").touch()
    os.mkfifo(tmp_path / "pipe")
    names = ("drafts", "empty", "report.md", "pipe")
    found = gate(tmp_path, *(FileRule(name=name, must_exist=True) for name in names)).problems
    assert [problem.split(":")[0] for problem in found] == ["empty", "report.md", "pipe"]


def test_a_refused_name_fails_even_an_optional_rule():
    def locate(name):
        raise ToolError("Not yours.")

    assert check_gate(Schema(files=(FileRule(name="a"),)), locate, None, None).problems == [
        "a: can't be checked. Not yours."
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b'\xef\xbb\xbf{\r\n"n": 1}\r\n', ""),
        (b"", "line 1 column 1"),
        (b'```json\n{"n": 1}\n```', "no code fence"),
        (b'{"n": NaN}', "NaN is no JSON number"),
        (b'{"n": "\xe9"}', "UTF-8"),
        (b'{"n": "\\ud800"}', 'not "?"'),
        (b"[" * 100_000, "not valid JSON"),
        (b"[" * 200 + b"]" * 200, "nested too deep"),
        (b'{"n": 1}'.ljust(MAX_JSON_BYTES), ""),
        (b'{"n": 1}'.ljust(MAX_JSON_BYTES + 1), "Make it smaller"),
    ],
    ids=range(10),
)
def test_files_as_they_come(tmp_path, content, expected):
    (tmp_path / "a.json").write_bytes(content)
    found = gate(tmp_path, FileRule(name="a.json", checks=(Check(path="$..n", must_exist=True, min_value=1),))).problems
    assert len(found) == bool(expected)
    assert expected in "".join(found)


def test_many_failures_make_a_short_message(tmp_path):
    found = problems(tmp_path, ["a" * 5000 + "!"] * 1000, path="$[*]", pattern="^(a+)+$")
    assert found.endswith("The check of $[*] fails 990 more times.")
    assert len(found) < 2000


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"sql": "SELECT * FROM t", "min_rows": 2, "max_rows": 2}, ""),
        (
            {"sql": "SELECT * FROM t", "name": "all", "max_rows": 1},
            "The query 'all': its row count is 2, and must be at most 1.",
        ),
        ({"sql": "SELECT * FROM t WHERE 0", "max_rows": 0}, ""),
        ({"sql": "SELECT * FROM t WHERE 0", "checks": (Check(path="$.n", min_value=1),)}, "must be at least 1."),
        (
            {
                "sql": "SELECT n, b FROM t ORDER BY n",
                "checks": (Check(path="$.n", max_value=1), Check(path="$.b", pattern="a")),
            },
            "",
        ),
        (
            {"sql": "SELECT sum(n) AS n FROM t", "checks": (Check(path="$.n", max_value=1),)},
            "$.n must be at most 1, not 3.",
        ),
        ({"sql": "SELECT * FROM absent"}, "no such table"),
    ],
)
def test_database_rules(tmp_path, rule, expected):
    with closing(sqlite3.connect(tmp_path / "db.sqlite")) as db:
        db.executescript("CREATE TABLE t (n, b); INSERT INTO t VALUES (1, x'61'), (2, NULL)")
    found = gate(tmp_path, db=(DbRule(**rule),)).problems
    assert len(found) == bool(expected)
    assert expected in "".join(found)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 3) | st.sampled_from(["", "a", 1.5]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=8,
)
SEGMENTS = st.sampled_from([".a", ".b", "[*]", "[0]", "[-1]", "..a", "[1:]", "[?@.a]", "['a','b']"])
PATHS = st.lists(SEGMENTS, max_size=3).map(lambda parts: "$" + "".join(parts))
KINDS = st.sampled_from(["equals", "greater_than", "less_than", "array_length", "in_array"])


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(VALUES, PATHS, KINDS, PATHS)
def test_a_check_sees_what_the_jsonpath_library_sees(tmp_path_factory, document, path, kind, other):
    folder = tmp_path_factory.getbasetemp()
    wrong = [value for value in compile_query(path).find(document).values() if not isinstance(value, str)]
    assert problems(folder, document, path=path, value_type="string").count("must be of type") == min(len(wrong), 10)
    assert "can't be checked" not in problems(folder, document, **versus(path, kind, other))
