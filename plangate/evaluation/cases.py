"""A cases file: questions, and what is expected of each turn."""

import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from plangate.spec.errors import InputError
from plangate.spec.files import errors_in, read_data

Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[
    list[Text], BeforeValidator(lambda given: [each for each in _listed(given) if each is not None]), Field(default=[])
]


def _listed(given: Any) -> list[Any]:
    return given if isinstance(given, list) else [given]


class Case(BaseModel, extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True):
    """docs/evaluation.md describes each field."""

    question: Text
    name: str = ""
    page: str | None = None
    draft: Text | None = None
    contains: Texts
    excludes: Texts
    matches: re.Pattern[str] | None = None
    calls: Texts
    never_calls: Texts
    delegates: Texts
    plan: bool | None = None
    approved: bool = True

    @model_validator(mode="before")
    @classmethod
    def _blank_is_absent(cls, given: Any) -> Any:
        return {key: each for key, each in given.items() if each is not None} if isinstance(given, dict) else given


class Suite(BaseModel, extra="forbid"):
    cases: list[Case] = Field(min_length=1)


def load_cases(path: str | Path) -> list[Case]:
    with errors_in(path, Case, Suite):
        given = read_data(Path(path))
        fields = given if isinstance(given, dict) else {"cases": given or []}
        if isinstance(fields.get("cases"), list):
            fields["cases"] = [each for each in fields["cases"] if each is not None]
        cases, names = Suite.model_validate(fields).cases, set()
        for number, case in enumerate(cases):
            if case.name and case.name in names:
                raise InputError(f"cases[{number}]: another case is named {case.name!r}")
            names.add(case.name)
    return cases
