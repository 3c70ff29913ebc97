"""A plan as it runs: one frozen model for every spelling, with references resolved and defaults applied."""

import copy
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from plangate.spec.errors import InputError, did_you_mean
from plangate.spec.plan import text
from plangate.spec.plan.matching import compile_query, parameter_problems
from plangate.spec.plan.problems import PlanError, Problem
from plangate.spec.plan.text import Name, Names, Pattern, Query, Sql, Text, Texts, Variables

END = "end"
Store = Literal["db", "knowledgebase", "learnings"]
Access = Literal["none", "read", "write"]
STORES: tuple[Store, ...] = ("db", "knowledgebase", "learnings")
# A gate's file name that starts with one of these is relative to the workflow's root, not to the step's folder.
ROOT_FOLDERS = (*STORES, "planning", "variables", "memory", "output", "evaluation", "runs", "logs", "soul")


def store_of(name: str) -> Store | None:
    """The store that a dependency, output or gate names, as in `db/seen.json`."""
    return next((store for store in STORES if name.startswith(f"{store}/")), None)


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class Check(Frozen):
    """What the values at a JSONPath must be. `consistency` compares them with those at `compare_with_path`."""

    path: Query
    must_exist: bool = False
    value_type: str = ""
    min_length: int | None = None
    max_length: int | None = None
    min_value: int | float | None = None
    max_value: int | float | None = None
    pattern: Pattern = ""
    consistency: str = ""
    compare_with_path: Query = ""


class FileRule(Frozen):
    name: Name
    must_exist: bool = False
    checks: tuple[Check, ...] = ()


class DbRule(Frozen):
    """A query, bounds on its row count, and checks on its first row."""

    sql: Sql
    name: Text = ""
    min_rows: int | None = None
    max_rows: int | None = None
    checks: tuple[Check, ...] = ()


class Schema(Frozen):
    """A validation_schema. It is false when it has no rules."""

    files: tuple[FileRule, ...] = ()
    db: tuple[DbRule, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.files or self.db)


class Config(Frozen):
    """A step's entry in step_config.json. `tools` holds `server:tool` or `server:*`, for each of `servers`."""

    provider: str | None = None
    model: Annotated[str | None, text.fill] = None
    tier: Literal[1, 2, 3] | None = None
    max_turns: int | None = None
    servers: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    skills: tuple[str, ...] = ()
    read_paths: Names = ()
    learning_objective: Text = ""
    knowledgebase_contribution: Text = ""
    parallel_tools: bool = True
    critic: bool = False


class BaseItem(Frozen):
    """`writes` narrows the turn's writing to those of the step's writable stores; None leaves it as it is."""

    id: str
    title: Text = ""
    writes: tuple[Store, ...] | None = None


class Message(BaseItem):
    type: Literal["user_message"] = "user_message"
    message: Text


class Gate(BaseItem):
    type: Literal["prevalidation"] = "prevalidation"
    validation_schema: Schema


class Foreach(BaseItem):
    """One turn for each row. Filling the step leaves `message` alone, so that `render` can make a single pass."""

    type: Literal["foreach"] = "foreach"
    source_sql: Sql
    message: str
    max_iterations: int | None = None

    def render(self, row: Mapping[str, Any], variables: Variables) -> str:
        """The message for one row. An unknown column or variable is an InputError."""
        return text.fill_row(self.message, variables, row)


class Call(Frozen):
    id: str
    script: "Script"
    parameters: Annotated[dict[str, Any], text.fill] = {}


class Scripted(BaseItem):
    type: Literal["scripted"] = "scripted"
    calls: tuple[Call, ...]
    max_parallel: int = 1


class BaseStep(Frozen):
    """`next_step_id` is always a top-level step's id or END. In `access`, write includes read."""

    id: str
    title: Text = ""
    description: Text = ""
    dependencies: Names = ()
    outputs: Names = ()
    validation_schema: Schema = Schema.model_construct()
    config: Config = Config.model_construct()
    access: dict[Store, Access] = dict.fromkeys(STORES, "none")
    next_step_id: str = END
    is_filled: bool = False

    @property
    def final_gate(self) -> Schema:
        """The step's schema, in which every output must exist."""
        rules = self.validation_schema.files
        named = {rule.name for rule in rules}
        files = [rule.model_copy(update={"must_exist": rule.must_exist or rule.name in self.outputs}) for rule in rules]
        files += [FileRule(name=name, must_exist=True) for name in self.outputs if name not in named]
        return Schema(files=tuple(files), db=self.validation_schema.db)

    def filled(self, variables: Variables) -> Self:
        """This step with variables in all its text, its items' and its routes' too. A second call changes nothing."""
        step: Self = text.fill_all(self, variables, None)
        return step


class Route(Frozen):
    """A specialist. Its step has the route's id."""

    id: str
    name: Text = ""
    condition: Text = ""
    step: "Conversation | Script"


class Conversation(BaseStep):
    """One conversation: the description, which is never blank, and then `items`."""

    type: Literal["conversation"] = "conversation"
    items: "tuple[Item, ...]" = ()
    routes: tuple[Route, ...] = ()
    orchestrator: bool = False


class Script(BaseStep):
    """A script. `parameters` is a JSON Schema, or None if the step declares none."""

    type: Literal["script"] = "script"
    path: Path
    runs_in_own_folder: bool = False
    parameters: Annotated[dict[str, Any] | None, text.fill] = None

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The value of STEP_PARAMS_JSON: `given` and the defaults. An InputError lists all that is wrong."""
        schema = self.parameters or {"additionalProperties": False}
        declared = schema.get("properties", {}).items()
        defaults = {name: each["default"] for name, each in declared if isinstance(each, dict) and "default" in each}
        values = copy.deepcopy(defaults) | dict(given)
        if problems := parameter_problems(schema, values):
            raise InputError(f"Wrong parameters for the script {self.id!r}: {' '.join(problems)}")
        return values


class Choice(Frozen):
    id: str
    name: Text = ""
    condition: Text = ""
    next_step_id: str


class Routing(BaseStep):
    """A routing or branch step. `select` reads a file's JSON; `choice` reads a name, such as a person's answer."""

    type: Literal["routing"] = "routing"
    question: Text = ""
    routes: tuple[Choice, ...]
    default_route_id: str | None = None
    source_file: Annotated[str | None, text.fill_name] = None
    ask_human: bool = False
    value_path: Query = ""
    value_cases: dict[str, str] = {}

    def choice(self, name: str) -> Choice:
        """The one route with this id, or else this target or name."""
        for field in ("id", "next_step_id", "name"):
            found = [route for route in self.routes if getattr(route, field).casefold() == name.strip().casefold()]
            if len(found) == 1:
                return found[0]
        ids = [route.id for route in self.routes]
        raise InputError(f"{name!r} names no single route of {self.id!r}: {', '.join(ids)}.{did_you_mean(name, ids)}")

    def select(self, document: Any) -> Choice:
        """The route that a selection file or the source file picks."""
        values = compile_query(self.value_path).find(document).values() if self.value_path else []
        if len(values) > 1:
            raise InputError(f"The value_path {self.value_path} matches {len(values)} values, and must match one.")
        if values:
            value = text.printed(values[0]).strip()
            if not self.value_cases:
                return self.choice(value)
            if picked := self.value_cases.get(value, self.default_route_id):
                return self.choice(picked)
            raise InputError(f"The value {value!r} is not among the value_cases: {', '.join(self.value_cases)}.")
        keys = ("select_route", "route_id", "selected_route_id")
        if isinstance(document, dict) and (picked := next(filter(None, map(document.get, keys)), None)):
            return self.choice(text.printed(picked))
        raise InputError(f"The file picks no route: it has no {self.value_path or 'select_route'}.")


class HumanInput(BaseStep):
    """A question. `outputs[0]` records the answer; `targets` holds the next step for each of `options`."""

    type: Literal["human_input"] = "human_input"
    question: Text
    response_type: Literal["text", "yesno", "multiple_choice"] = "text"
    options: Texts = ()
    targets: tuple[str, ...] = ()
    variable_name: str | None = None

    def answer(self, given: object) -> tuple[str, str]:
        """The response to record and the next step's id. An answer that fits no option is an InputError."""
        said = "" if given is None else text.printed(given).strip()
        if self.response_type == "text" and said:
            return said, self.next_step_id
        spellings = [{option.strip().casefold()} for option in self.options]
        if self.response_type == "yesno":
            spellings = [{"yes", "y", "true", "approve", "approved"}, {"no", "n", "false", "reject", "rejected"}]
        for option, target, words in zip(self.options, self.targets, spellings, strict=True):
            if said.casefold() in words:
                return option, target
        wanted = f"one of: {', '.join(self.options)}" if self.options else "some text"
        raise InputError(f"{said!r} does not answer the step {self.id!r}. Give {wanted}.")


Item = Message | Gate | Foreach | Scripted
Step = Conversation | Script | Routing | HumanInput


class Plan(Frozen):
    """A checked workflow. Each of `groups` holds all its variables; `mcp_servers` holds the selected servers' JSON."""

    root: Path
    steps: tuple[Step, ...]
    objective: Text = ""
    success_criteria: Text = ""
    variables: dict[str, str] = {}
    groups: dict[str, dict[str, str]] = {"default": {}}
    mcp_servers: Annotated[dict[str, dict[str, Any]], Field(repr=False)] = {}

    def last_iteration(self) -> int:
        """The highest number among its runs' folders, or 0. Blocks."""
        numbers = (each.name.removeprefix("iteration-") for each in self.root.glob("runs/iteration-*"))
        return max(map(int, filter(str.isdecimal, numbers)), default=0)

    def overrides(self, given: Mapping[str, Any]) -> dict[str, str]:
        """The variables that a run is given, as text. A slip in a name would leave the default in force."""
        known = {*self.variables, *(name for values in self.groups.values() for name in values)}
        known |= {step.variable_name for step in self.steps if isinstance(step, HumanInput) and step.variable_name}
        for name, value in given.items():
            near = "" if name in known else did_you_mean(name, known - given.keys())
            if near or not text.VARIABLE.fullmatch(f"{{{{{name}}}}}") or "\0" in str(value):
                raise InputError(f"The variable {name!r} is unknown, or its name or value can't be used.{near}")
        return {name: text.printed(value) for name, value in given.items()}

    def verify(self) -> None:
        """Refuse what the loader would have, for a plan that was built or changed in code."""
        ids = [getattr(step, "id", None) for step in self.steps]
        problems = [problem for step in self.steps for problem in _faults(step, 0, {*ids, END})]
        if not ids or len(set(ids)) < len(ids):
            problems.append("A plan needs at least one step, and distinct step ids.")
        if problems:
            raise PlanError([Problem("plan", "$.steps", problem) for problem in problems])


def _faults(step: object, depth: int, targets: set[str | None]) -> Iterator[str]:
    if not isinstance(step, Conversation | Script if depth else Step):
        yield f"A {type(step).__name__} can't run as a {'route' if depth else 'step'}."
        return
    if not text.is_safe_id(step.id):
        yield f"The id {step.id!r} is not a safe folder name."
    jumps = [step.next_step_id, *getattr(step, "targets", ())]
    jumps += [route.next_step_id for route in step.routes] if isinstance(step, Routing) else []
    yield from (f"{step.id!r} leads to the unknown step {jump!r}." for jump in jumps if jump not in targets)
    # model_copy(update=...) checks nothing, and would leave a field that the model lacks unread.
    for name in sorted(vars(step).keys() - type(step).model_fields.keys()):
        yield f"The {step.type} step {step.id!r} can't have {name!r}: a step is scripted or an orchestrator, not both."
    if step.type != type(step).model_fields["type"].default:
        yield f"The {type(step).__name__} {step.id!r} can't be of type {step.type!r}."
    if isinstance(step, Conversation):
        for item in step.items:
            kind = item.get("type") if isinstance(item, dict) else getattr(item, "type", None)
            if not isinstance(item, Item) or kind != type(item).model_fields["type"].default:
                yield f"{step.id!r} has an item of type {kind!r}. Only Message, Gate, Foreach and Scripted items run."
        if step.routes and depth > 1:
            yield f"{step.id!r} is nested too deep: orchestrators nest one level."
            return
        for route in step.routes:
            yield from _faults(getattr(route, "step", route), depth + 1, targets)
