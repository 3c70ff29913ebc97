import copy
import json
import random
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import jsonschema
import pytest

from plangate import InputError, load_plan
from plangate.spec.plan import Conversation, PlanError, Script, fill, written
from plangate.spec.plan.matching import compile_pattern

DOCS = Path(__file__).parents[1] / "docs"
PLAN, CONFIG, VARIABLES = "planning/plan.json", "planning/step_config.json", "variables/variables.json"


def talk(id="a", **fields):
    return {"type": "message_sequence", "id": id, "description": "Work."} | fields


def route(id, **fields):
    return {"route_id": id, "sub_agent_step": talk(id, **fields)}


def gate(*checks, name="a.json"):
    return {"files": [{"path": name, "json_checks": list(checks)}]}


def ways(*targets):
    return [{"route_id": f"to-{target}", "next_step_id": target} for target in targets]


FILES = {
    PLAN: {
        "objective": "Stock {{SHOP}}.",
        "steps": [
            {"type": "regular", "id": "count", "context_output": "stock.json, db/seen.json"},
            {
                "type": "todo_task",
                "id": "order",
                "todo_task_step": {"id": "order", "description": "Order for {{SHOP}}."},
                "context_dependencies": ["execution/count/stock.json"],
                "context_output": ["order.json"],
                "validation_schema": gate(
                    {"path": "$.shop", "pattern": "^{{SHOP}}$", "value_type": "string", "min_length": 1},
                    {"path": "$.n", "consistency_check": {"type": "array_length", "compare_with_path": "$.lines"}},
                    name="order.json",
                ),
                "predefined_routes": [
                    route("buyer", type="orchestrator", predefined_routes=[route("clerk")]),
                    {"route_id": "audit", "route_name": "Auditor", "orphan_step_ref": "auditor"},
                ],
                "messages": [
                    {"type": "message", "message": "Note it.", "kind": "learning"},
                    {
                        "type": "foreach",
                        "source_sql": "SELECT item FROM low WHERE shop = '{{SHOP}}'",
                        "message": "Order {{.item}} for {{SHOP}}.",
                        "max_iterations": 5,
                    },
                    {"type": "scripted", "scripted_steps": [{"step_id": "label", "parameters": {"to": "{{SHOP}}"}}]},
                    {"type": "prevalidation", "prevalidation": {"db": [{"sql": "SELECT 1", "min_rows": 1}]}},
                ],
            },
            {
                "type": "branch",
                "id": "size",
                "routes": ways("ask", "end"),
                "route_source_file": "order.json",
                "value_path": "$.large",
                "value_cases": {"true": "to-ask"},
                "default_route_id": "to-end",
            },
            {
                "type": "human_input",
                "id": "ask",
                "question": "Send it?",
                "response_type": "multiple_choice",
                "options": ["Send", "Redo"],
                "option_routes": {"0": "end", "Redo": "order"},
                "variable_name": "ANSWER",
            },
        ],
        "orphan_steps": [
            talk("auditor", shared_with={"orchestrator_ids": ["order"]}),
            {
                "type": "scripted",
                "id": "label",
                "script_parameters": {"to": {"type": "string", "required": True}, "by": {"default": "{{SHOP}}"}},
            },
        ],
    },
    CONFIG: {
        "steps": [
            {
                "id": "order",
                "agent_configs": {
                    "execution_llm": {"provider": "deepseek", "model_id": "big"},
                    "selected_servers": ["till"],
                    "enabled_skills": ["haggle"],
                    "knowledgebase_access": "read",
                    "critic": True,
                },
            },
            {"id": "auditor", "agent_configs": {"execution_tier": "low"}},
        ]
    },
    VARIABLES: {
        "variables": [{"name": "SHOP", "value": "Zoë's (old)"}],
        "groups": [{"name": "one"}, {"name": "two", "values": {"SHOP": 2}}, {"name": "off", "enabled": False}],
    },
    "mcp.json": {"mcpServers": {"till": {"command": "till", "args": ["-q"], "env": {"KEY": "hush"}}}},
    "skills/haggle/SKILL.md": "---\ndescription: Haggle.\n---",
    "learnings/count/main.py": "",
    "learnings/label/main.py": "",
}


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = content if isinstance(content, str | bytes) else json.dumps(content, indent=1, ensure_ascii=False)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def problems(folder, *steps, files=(), variables=None):
    try:
        load_plan(save(folder, {PLAN: {"steps": steps}} | dict(files)), variables)
    except PlanError as error:
        return error.problems
    return []


@pytest.fixture
def plan(tmp_path):
    return load_plan(save(tmp_path, FILES))


def test_every_spelling_becomes_one_model(plan):
    count, order, _, ask = plan.steps
    plan.verify()
    assert [step.next_step_id for step in plan.steps] == ["order", "size", "ask", "end"]
    assert (type(count), count.outputs) == (Script, ("stock.json", "db/seen.json"))
    assert count.access == {"db": "write", "knowledgebase": "none", "learnings": "none"}
    assert order.access == {"db": "write", "knowledgebase": "read", "learnings": "write"}
    assert [item.type for item in order.items] == ["user_message", "foreach", "scripted", "prevalidation"]
    assert (order.config.model, order.config.tools, order.config.critic) == ("big", ("till:*",), True)
    assert [(rule.name, rule.must_exist) for rule in order.final_gate.files] == [("order.json", True)]
    audit = order.routes[1].step
    assert (audit.id, audit.title, audit.config.tier) == ("audit", "Auditor", 3)
    assert ask.outputs == ("step-4.json",)
    assert plan.groups == {"one": {"SHOP": "Zoë's (old)"}, "two": {"SHOP": "2"}}
    assert plan.mcp_servers == FILES["mcp.json"]["mcpServers"]
    assert "hush" not in repr(plan)


@pytest.mark.parametrize("value", ["Zoë's (old)", "' OR 1=1 --", "{{SHOP}} {{.item}}", "a\\d.*"])
def test_a_value_stays_text(plan, value):
    order = plan.steps[1].filled({"SHOP": value}).filled({"SHOP": "again"})
    _, rows, scripts, _ = order.items
    assert order.description == f"Order for {value}."
    assert rows.render({"item": "{{SHOP}}"}, {"SHOP": value}) == f"Order {{{{SHOP}}}} for {value}."
    assert scripts.calls[0].script.arguments(scripts.calls[0].parameters) == {"to": value, "by": value}
    matches = compile_pattern(order.validation_schema.files[0].checks[0].pattern)
    assert matches(value) and not matches("a1")
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE TABLE low AS SELECT 'tea' AS item, ? AS shop UNION SELECT 'jam', 'other'", [value])
        assert db.execute(rows.source_sql).fetchall() == [("tea",)]


def test_what_steps_decide_at_run_time(plan):
    _, order, size, ask = plan.steps
    assert [size.select(each).id for each in ({"large": True}, {"large": 0})] == ["to-ask", "to-end"]
    assert size.select({"select_route": "ask"}).id == "to-ask"
    assert [ask.answer(" send"), ask.answer("Redo")] == [("Send", "end"), ("Redo", "order")]
    assert fill('{{"{{"}}A}} {{"a": 1}}', {}) == '{{A}} {{"a": 1}}'
    for wrong, said in [
        (lambda: size.select({}), "picks no route"),
        (lambda: ask.answer(None), "one of: Send, Redo"),
        (lambda: order.items[1].render({"items": 1}, {"SHOP": ""}), "Did you mean 'items'"),
        (lambda: order.items[2].calls[0].script.arguments({"too": 1}), "required.*Unknown parameter 'too'"),
    ]:
        with pytest.raises(InputError, match=said):
            wrong()


ASK = {"type": "human_input", "id": "a", "question": "Go?", "next_step_id": "end"}
DEEP = [route("b", predefined_routes=[route("c", predefined_routes=[route("d")])])]
CHECK = ".validation_schema.files[0].json_checks[0]"
WRONG = [
    (talk("draft", next_step_id="drat"), ".next_step_id", "Did you mean 'draft'?"),
    (talk(type="todo-task"), ".type", "Did you mean 'todo_task'?"),
    (talk(type="decision"), ".type", "not supported"),
    (talk("../a"), ".id", "not a safe folder name"),
    (talk("End"), ".id", "is kept"),
    (talk(title=3), ".title", "Must be text, not 3."),
    (talk(context_ouput="a"), ".context_ouput", "Did you mean 'context_output'?"),
    (talk(has_loop=True), ".has_loop", "would be ignored"),
    (talk(question="Why?"), ".question", "is for human_input"),
    (talk(context_output="../a"), ".context_output[0]", "not a safe file name"),
    (talk(context_dependencies=["execution/b/x"]), ".context_dependencies[0]", "Unknown step 'b'"),
    (talk(description="{{WHO}}"), ".description", "--var WHO=VALUE"),
    (talk(description="{{if .a}}"), ".description", "not supported"),
    (talk(items=[{"type": "code"}]), ".items[0].type", "not supported"),
    (talk(items=[{"type": "file"}]), ".items[0].type", "not supported"),
    (talk(items=[{"type": "prevalidation"}]), ".items[0]", "nothing to check"),
    (talk(items=[{"message": "a", "write_access": {"paths": ["a"]}}]), ".items[0].write_access.paths", "whole stores"),
    (
        talk(items=[{"type": "foreach", "message": "a", "source_sql": "DELETE FROM t"}]),
        ".items[0].source_sql",
        "SELECT",
    ),
    (
        talk(items=[{"type": "foreach", "message": "a", "source_sql": "SELECT FROM"}]),
        ".items[0].source_sql",
        "Invalid SQL",
    ),
    (talk(validation_schema=gate({"path": "$.a["})), f"{CHECK}.path", "Invalid JSONPath"),
    (talk(validation_schema=gate({"path": "$", "pattern": "("})), f"{CHECK}.pattern", "Invalid pattern"),
    (talk(validation_schema=gate({"path": "$", "enum": [1]})), f"{CHECK}.enum", "no rule"),
    (
        talk(validation_schema=gate({"path": "$", "min_value": 2, "max_value": 1})),
        f"{CHECK}.min_value",
        "Nothing can pass",
    ),
    (
        talk(predefined_routes=[{"route_id": "b", "orphan_step_ref": "c"}]),
        ".predefined_routes[0].orphan_step_ref",
        "Unknown",
    ),
    (talk(predefined_routes=[{"route_id": "b"}]), ".predefined_routes[0]", "exactly one"),
    (talk(predefined_routes=[route("A")]), ".predefined_routes[0].sub_agent_step.id", "only by case"),
    (talk(predefined_routes=DEEP), ".predefined_routes[0].sub_agent_step" * 2, "Nested too deep: a > b > c"),
    ({"type": "scripted", "id": "a"}, "", "learnings/a/main.py is missing"),
    ({"type": "routing", "id": "a", "routes": ways("end")}, ".routes", "two or more"),
    (
        {"type": "routing", "id": "a", "routes": ways("a", "end"), "default_route_id": "to-ed"},
        ".default_route_id",
        "'to-end'?",
    ),
    (ASK | {"if_no_next_step_id": "end"}, ".if_no_next_step_id", "unless response_type is 'yesno'"),
]


@pytest.mark.parametrize(("step", "path", "said"), WRONG)
def test_a_fault_is_reported_once_with_its_place(tmp_path, step, path, said):
    [problem] = problems(tmp_path, step)
    assert (problem.file, problem.path) == (PLAN, f"$.steps[0]{path}")
    assert said in problem.message


def test_all_faults_are_reported_at_once(tmp_path):
    found = {problem.path for problem in problems(tmp_path, *(step for step, _, _ in WRONG))}
    assert found >= {f"$.steps[{index}]{path}" for index, (_, path, _) in enumerate(WRONG)}


def config(**settings):
    return {CONFIG: {"steps": [{"id": "a", "agent_configs": settings}]}}


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (config(declared_execution_mode="scripted"), "can't be scripted"),
        (config(execution_tier="hihg"), "Did you mean 'high'?"),
        (config(enabled_skills=["haggle"]) | {"skills/haggle/SKILL.md": "Haggle."}, "SKILL.md: it must begin with"),
        (config(enabled_skills=["hagle"]) | {"skills/haggle/SKILL.md": ""}, "Did you mean 'haggle'?"),
        (config(selected_tools=["til:sum"]) | {"mcp.json": FILES["mcp.json"]}, "Did you mean 'till'?"),
        (config(execution_llm={"model_id": "a", "fallbacks": [{}]}), "not supported"),
        ({"mcp.json": {"mcpServers": {"till": {}}}}, "till.command: 'command' or 'url' is required"),
        ({"mcp.json": {"mcpServers": {"till": {"url": "a", "headers": "hush"}}}}, "till.headers: Must be an object"),
        ({"mcp.json": {"mcpServers": {"till": "hush"}}}, "$.mcpServers.till: Must be an object"),
        ({CONFIG: {"steps": [{"id": "b"}]}}, "Unknown step 'b'"),
        (config(execution_llm={"model_id": "{{MODEL}}"}), "{{MODEL}} has no value"),
        ({CONFIG: ""}, "The file is empty"),
        ({CONFIG: '{"steps": [],\n}'}, "line 2, column 1"),
        ({CONFIG: '{"steps": [], "steps": []}'}, "Duplicate key"),
        ({VARIABLES: "{}".encode("utf-16")}, "Save it as UTF-8"),
        ({VARIABLES: {"groups": [{"name": "a", "enabled": False}]}}, "must be enabled"),
        ({"workflow.json": {"code_layout_version": 2}}, "newer"),
    ],
)
def test_faults_in_the_other_files(tmp_path, files, said):
    [problem] = problems(tmp_path, talk(), files=files)
    assert said in str(problem)
    assert "hush" not in str(problem)


def test_a_critic_is_asked_for_in_the_config_of_a_conversation(tmp_path):
    files = {PLAN: {"steps": [talk(type="regular")]}, CONFIG: {"steps": [{"id": "a", "critic": True}]}}
    [step] = load_plan(save(tmp_path, files)).steps
    assert (type(step), step.config.critic) == (Conversation, True)
    [problem] = problems(tmp_path, files=files | {"learnings/a/main.py": ""})
    assert "no reply" in problem.message


def test_an_orphan_is_held_to_its_allow_list(tmp_path):
    files = copy.deepcopy(FILES)
    files[PLAN]["orphan_steps"][0]["shared_with"] = {"agent_ids": ["count"]}
    [problem] = problems(tmp_path, files=files)
    assert "not shared with 'order'" in problem.message


def test_given_variables_win_and_a_slip_is_caught(tmp_path):
    assert load_plan(save(tmp_path, FILES), {"SHOP": "x"}).groups == {"one": {"SHOP": "x"}, "two": {"SHOP": "x"}}
    assert "Did you mean 'SHOP'?" in problems(tmp_path, files=FILES, variables={"shop": "x"})[0].message


def test_harmless_fields_and_windows_files_change_nothing(plan, tmp_path):
    files = copy.deepcopy(FILES)
    files[PLAN]["steps"][0] |= {"notes": "x", "has_loop": False, "validation_schema": None, "next_step_id": ""}
    for name in (PLAN, CONFIG, VARIABLES):
        files[name] = "\ufeff" + json.dumps(files[name], indent="\t").replace("\n", "\r\n")
    assert load_plan(save(tmp_path, files) / PLAN) == plan


def test_no_plan(tmp_path):
    with pytest.raises(PlanError, match="No plan is here"):
        load_plan(tmp_path / "absent")


@pytest.mark.parametrize("kind", ["code", "file"])
def test_verify_rejects_items_that_came_in_after_the_check(plan, kind):
    order = plan.steps[1]
    for item in ({"type": kind}, order.items[0].model_copy(update={"type": kind})):
        steps = (plan.steps[0], order.model_copy(update={"items": (item,)}), *plan.steps[2:])
        with pytest.raises(PlanError, match=f"item of type '{kind}'"):
            plan.model_copy(update={"steps": steps}).verify()


def nested(depth):
    return [nested(depth - 1)] if depth else 0


@pytest.mark.parametrize(
    ("limit", "make"),
    [
        (20, lambda n: [talk(validation_schema={"files": [{"path": f"{i}"} for i in range(n)]})]),
        (100, lambda n: [talk(validation_schema=gate(*[{"path": "$"}] * n))]),
        (500, lambda n: [talk(validation_schema=gate({"path": "$.".ljust(n, "a")}))]),
        (120, lambda n: [talk("a" * n)]),
        (255, lambda n: [talk(context_output="a" * n)]),
        (
            8,
            lambda n: [
                talk(
                    items=[
                        {"message": "a", "max_parallel": n} | {"type": "scripted", "scripted_steps": [{"step_id": "s"}]}
                    ]
                )
            ],
        ),
        (5000, lambda n: [talk(f"a{i}") for i in range(n - 1)]),
        (40, lambda n: {"notes": nested(n)}),
        (200, lambda n: {VARIABLES: {"groups": [{"name": f"g{i}"} for i in range(n)]}}),
        (5 * 2**20, lambda n: {VARIABLES: "{}".ljust(n)}),
    ],
)
def test_each_limit(tmp_path, limit, make):
    def check(size):
        made = make(size)
        steps, more = (made, {}) if isinstance(made, list) else ([talk()], made)
        plan = {"steps": steps, "orphan_steps": [{"type": "regular", "id": "s"}], "notes": more.pop("notes", 0)}
        return problems(tmp_path, files={PLAN: plan, "learnings/s/main.py": ""} | more)

    assert check(limit) == []
    assert re.search(rf"\b({limit}|{limit >> 20} MiB)\b", check(limit + 1)[0].message)


def test_the_list_of_problems_ends(tmp_path):
    found = problems(tmp_path, *(talk(f"a{n}", title=1) for n in range(1001)))
    assert (len(found), found[0].message) == (1001, "Only the first 1000 problems are listed.")


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


JUNK = [
    None,
    True,
    -1,
    0,
    1.5,
    10**30,
    "",
    " ",
    "\0",
    "..",
    "é" * 300,
    "{{",
    "{{X}}",
    "$[",
    [],
    [[]],
    [None],
    [1],
    {},
    {"": {}},
]
FIELDS = sorted({name for model in vars(written).values() for name in getattr(model, "model_fields", ())})


def test_a_damaged_plan_loads_or_gets_a_plan_error(tmp_path):
    rng, loaded = random.Random(1), 0
    whole = {name: content for name, content in FILES.items() if isinstance(content, dict)}
    values = [holder[key] for holder, key in places(whole)] + list(written.STEP_FIELDS)
    save(tmp_path, FILES)
    for _ in range(300):
        files = copy.deepcopy(whole)
        for _ in range(rng.randint(1, 3)):
            holder, key = rng.choice(list(places(files)))
            if holder is not files and rng.random() < 0.15:
                del holder[key]
                continue
            key = rng.choice(FIELDS) if holder is not files and isinstance(holder, dict) and rng.random() < 0.3 else key
            holder[key] = copy.deepcopy(rng.choice(rng.choice([JUNK, values])))
        try:
            plan = load_plan(save(tmp_path, files))
        except PlanError as error:
            assert error.problems
            assert all(each.file in files and each.path[0] == "$" and each.message for each in error.problems)
        else:
            loaded += 1
            plan.verify()
            for variables in plan.groups.values():
                assert all(step.filled({"ANSWER": "a"} | variables).is_filled for step in plan.steps)
    assert loaded > 10


def test_loading_imports_no_model_library(tmp_path):
    code = "import sys, plangate; plangate.load_plan(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, save(tmp_path, FILES)], text=True).split()
    assert "plangate.spec.plan" in modules
    assert not [name for name in modules if name.startswith(("lang", "openai", "numpy", "httpx"))]


def test_the_published_schema_accepts_what_loads():
    jsonschema.validate(FILES[PLAN], json.loads((DOCS / "plan.schema.json").read_text()))


def test_the_example_in_the_reference_loads(tmp_path):
    blocks = re.findall(r"`(\S+\.json)`:\n\n```json\n(.*?)```", (DOCS / "plan-format.md").read_text(), re.DOTALL)
    assert len(blocks) == 4
    assert [step.id for step in load_plan(save(tmp_path, dict(blocks))).steps] == ["summarise", "approve"]
