"""A script's parameters, checked against their JSON Schema."""

from collections.abc import Iterator
from typing import Any

from plangate.spec.errors import InputError, did_you_mean
from plangate.spec.plan.matching import compile_pattern


def schema_problem(schema: dict[str, Any]) -> str:
    """Why this is no JSON Schema, or nothing."""
    from jsonschema import Draft202012Validator, SchemaError

    try:
        Draft202012Validator.check_schema(schema)
    except SchemaError as error:
        return f"Not a valid JSON Schema, at {error.json_path}: {error.message[:200]}."
    return ""


def parameter_problems(schema: dict[str, Any], values: dict[str, Any]) -> list[str]:
    """All that is wrong with the values."""
    if not values and schema.keys() <= {"additionalProperties"}:
        return []
    from jsonschema import Draft202012Validator, ValidationError, validators
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    def pattern(_validator: object, wanted: str, value: object, _schema: object) -> Iterator[ValidationError]:
        if isinstance(value, str) and not compile_pattern(wanted)(value):
            yield ValidationError(f"{value!r} does not match {wanted!r}")

    # The stock `pattern` backtracks, and without a registry of our own a `$ref` would be fetched from the network.
    linear = validators.extend(Draft202012Validator, {"pattern": pattern})  # type: ignore[no-untyped-call]
    try:
        errors = list(linear(schema, registry=Registry()).iter_errors(values))
    except (Unresolvable, RecursionError) as error:
        raise InputError(f"A $ref in script_parameters_schema can't be followed: {error}") from None
    problems = []
    for each in errors[:20]:
        where = f"{each.json_path.removeprefix('$.')}: " if each.path else ""
        if each.validator == "additionalProperties" and not where:
            known = schema.get("properties", {})
            problems += [f"Unknown parameter {name!r}.{did_you_mean(name, known)}" for name in values.keys() - known]
        else:
            problems.append(f"{where}{each.message[:300]}.")
    return problems
