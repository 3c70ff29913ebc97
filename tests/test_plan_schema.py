"""docs/plan.schema.json is made from the loader's models. Run this file to write it again."""

import json
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from plangate.spec.plan import written

PUBLISHED = Path(__file__).parents[1] / "docs/plan.schema.json"


def make_schema():
    schema = {"$schema": Draft202012Validator.META_SCHEMA["$id"], **written.PlanFile.model_json_schema()}
    models = schema["$defs"]
    models["Step"]["properties"]["type"]["enum"] = list(written.STEP_FIELDS)
    models["Item"]["properties"]["type"]["enum"] = list(written.ITEM_FIELDS)
    for name, model in [("PlanFile", schema), *models.items()]:
        if needs := getattr(written, name).needs:
            model["required"] = list(needs)
        for key, field in model["properties"].items():
            field.pop("title", None)
            if not field.get("default"):
                field.pop("default", None)
            # The loader reads null as absent.
            if "type" in field and "enum" not in field and key not in needs:
                field["type"] = [field["type"], "null"]
    schema["properties"]["steps"] |= {"minItems": 1, "items": {"$ref": "#/$defs/Step", "required": ["type", "id"]}}
    return schema


def test_the_published_schema_is_in_step():
    schema = json.loads(PUBLISHED.read_text())
    assert schema == make_schema(), "Run: python tests/test_plan_schema.py"
    Draft202012Validator.check_schema(schema)


@pytest.mark.parametrize(
    "wrong",
    [
        {"type": "decision"},
        {"items": [{"type": "code"}]},
        {"items": [{"max_iterations": -1}]},
        {"items": [{"max_parallel": 9}]},
        {"context_output": 1},
        {"validation_schema": {"files": [{"json_checks": [{}]}]}},
    ],
)
def test_an_editor_would_flag(wrong):
    validator = Draft202012Validator(json.loads(PUBLISHED.read_text()))
    step = {"type": "message_sequence", "id": "a", "title": None}
    assert validator.is_valid({"steps": [step]})
    assert not validator.is_valid({"steps": [step | wrong]})


if __name__ == "__main__":
    PUBLISHED.write_text(json.dumps(make_schema(), indent=2) + "\n")
