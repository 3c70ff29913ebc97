"""The files of a workflow as authors write them, in every spelling. The JSON Schema is made from these."""

# ruff: noqa: RUF012 (pydantic copies defaults)
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, WithJsonSchema

from plangate.spec.plan import text
from plangate.spec.plan.reading import Written
from plangate.spec.plan.text import Pattern, Query, Sql, Text

_COMMON = {"description", "context_dependencies", "context_output", "validation_schema", "next_step_id"}
_CONVERSATION = _COMMON | {"items", "messages", "predefined_routes"}
_SCRIPT = _COMMON | {"script_parameters", "script_parameters_schema"}
_ROUTING = {"routes", "routing_question", "branch_question", "default_route_id", "route_source_file", "route_source"}
_ROUTING |= {"value_path", "value_cases", "description", "context_dependencies", "context_output", "next_step_id"}
_HUMAN = {"question", "response_type", "options", "variable_name", "option_routes"}
_HUMAN |= {"if_yes_next_step_id", "if_no_next_step_id", *_COMMON} - {"validation_schema"}
# The fields that mean something for each type. One that belongs only to other types is refused.
STEP_FIELDS = {
    **dict.fromkeys(["message_sequence", "agent"], _CONVERSATION),
    **dict.fromkeys(["orchestrator", "todo_task"], _CONVERSATION | {"todo_task_step"}),
    **dict.fromkeys(["regular", "scripted"], _SCRIPT),
    **dict.fromkeys(["routing", "branch"], _ROUTING),
    "human_input": _HUMAN,
}
ITEM_FIELDS = {
    **dict.fromkeys(["user_message", "message"], frozenset({"message"})),
    "prevalidation": {"validation_schema", "prevalidation", "message"},
    "foreach": {"source_sql", "message", "max_iterations"},
    "scripted": {"scripted_steps", "max_parallel", "message"},
}
ANSWER_FIELDS = {"if_yes_next_step_id": "yesno", "if_no_next_step_id": "yesno", "option_routes": "multiple_choice"}


def _listed(value: object) -> object:
    return [name for name in value.split(",") if name.strip()] if isinstance(value, str) else value


def _whole(value: object) -> object:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _number(value: object) -> object:
    if type(value) not in (int, float):
        raise ValueError("a number")
    return value


Count = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Number = Annotated[Any, BeforeValidator(_number), WithJsonSchema({"type": "number"})]
NameList = Annotated[list[str], BeforeValidator(_listed, json_schema_input_type=list[str] | str)]
_CONSTRAINT = (
    r"(min|max|must|not|is|exclusive|allow|allowed|expect|expected)(_.*)?|minimum|maximum|.*(checks?|schema|rules?)"
    r"|enum|const|equals?|values?|contains|required?(_.*)?|exists|unique.*|regex|matches|type|format|length|one_of"
)


class Rule(Written):
    refused: ClassVar = {_CONSTRAINT: "It is no rule that a gate can check here."}


class Consistency(Rule):
    type: Literal["equals", "greater_than", "less_than", "array_length", "in_array"] | None = None
    compare_with_path: Query = ""


class Check(Rule):
    """What the values at a JSONPath must be."""

    needs = ("path",)
    path: Query = ""
    must_exist: bool = False
    value_type: Literal["string", "number", "integer", "boolean", "array", "object"] | None = None
    min_length: Count | None = None
    max_length: Count | None = None
    min_value: Number = None
    max_value: Number = None
    pattern: Pattern = ""
    consistency_check: Consistency | None = None


class FileRule(Rule):
    """A file, named by `file_name` or `path`."""

    file_name: str = ""
    path: str = ""
    must_exist: bool = False
    json_checks: list[Check] = []


class DbRule(Rule):
    """A query on db/db.sqlite. `checks` apply to its first row."""

    needs = ("sql",)
    sql: Sql = ""
    name: Text = ""
    min_rows: Count | None = None
    max_rows: Count | None = None
    checks: list[Check] = []


class Schema(Rule):
    """What must be true of files and of the database."""

    refused: ClassVar = {f"{_CONSTRAINT}|properties|path|file_name|sql|database": "Rules go in 'files' or 'db'."}
    files: list[FileRule] = []
    db: list[DbRule] = []


class WriteAccess(Written):
    """The stores that a turn may write to."""

    refused: ClassVar = {".*": "write_access names whole stores: db, knowledgebase and learnings."}
    db: bool = False
    knowledgebase: bool = False
    learnings: bool = False


class Call(Written):
    """One run of a script in orphan_steps."""

    needs = ("step_id",)
    refused: ClassVar = {"params|args|arguments": "Did you mean 'parameters'?"}
    id: str = ""
    step_id: str = ""
    parameters: dict[str, Any] = {}


class Item(Written):
    """A turn, a gate, a turn for each row, or scripts."""

    refused: ClassVar = {
        "source|source_path|source_file": "A foreach reads its rows with 'source_sql'.",
        "limit|max_rows|max_items": "Did you mean 'max_iterations'?",
        "code|script|script_path|command|output_files": "Run code as a regular step or a scripted item.",
        "when|if|skip|disabled|next_step_id": "Every item runs, in order.",
    }
    type: str = "user_message"
    id: str = ""
    title: Text = ""
    kind: str = ""
    write_access: WriteAccess | None = None
    message: str = ""
    validation_schema: Schema | None = None
    prevalidation: Schema | None = None
    source_sql: Sql = ""
    max_iterations: Count = 0
    scripted_steps: list[Call] = []
    max_parallel: Annotated[int, Field(ge=0, le=8), BeforeValidator(_whole)] = 0


class Route(Written):
    """A specialist: an inline step, or one of orphan_steps."""

    needs = ("route_id",)
    route_id: str = ""
    route_name: Text = ""
    condition: Text = ""
    sub_agent_step: "Step | None" = None
    orphan_step_ref: str = ""


class Choice(Written):
    """One way out of a routing or branch step."""

    needs = ("route_id", "next_step_id")
    route_id: str = ""
    route_name: Text = ""
    condition: Text = ""
    next_step_id: str = ""


class Sharing(Written):
    """The steps that may use an orphan."""

    refused: ClassVar = {".*ids?|steps": "Did you mean 'orchestrator_ids'?"}
    orchestrator_ids: list[str] | None = None
    agent_ids: list[str] | None = None

    @property
    def ids(self) -> list[str]:
        return (self.orchestrator_ids or []) + (self.agent_ids or [])


class Parameter(Written):
    """One value in a script's STEP_PARAMS_JSON."""

    refused: ClassVar = {"min.*|max.*|pattern": "Use script_parameters_schema for such rules."}
    type: Literal["string", "number", "integer", "boolean", "array", "object"] | None = None
    description: str = ""
    required: bool = False
    default: Any = None
    enum: list[Any] = []


class Step(Written):
    """One step. Its type says which fields apply."""

    refused: ClassVar = {
        "next|then|goto": "Did you mean 'next_step_id'?",
        "depends_on|dependencies|inputs?": "Did you mean 'context_dependencies'?",
        "outputs?|output_files?": "Did you mean 'context_output'?",
        "validation|schema|gate|pre_?validation": "Did you mean 'validation_schema'?",
        "instructions?|prompt|message": "Put it in 'description', or in an item.",
        "has_loop|loop|loop_condition|for_?each": "Loop with a foreach item, or with next_step_id.",
        "has_condition|if_(true|false)_.*|when|if|skip|disabled": "Choose what runs with a routing or branch step.",
        "script|script_path|code|command": "A step's script is the main.py in the folder named after it.",
        "model|tools|execution_llm|execution_tier|critic|(db|learnings|knowledgebase)_access|declared_execution_mode"
        "|selected_(servers|tools)|enabled_skills": "It belongs in 'agent_configs', in planning/step_config.json.",
    }
    type: str = ""
    id: str = ""
    title: Text = ""
    description: Text = ""
    context_dependencies: NameList = []
    context_output: NameList = []
    validation_schema: Schema | None = None
    shared_with: Sharing | None = None
    next_step_id: str = ""
    agent_configs: "AgentConfig | None" = None
    items: list[Item] = []
    messages: list[Item] = []
    predefined_routes: list[Route] = []
    todo_task_step: "Step | None" = None
    script_parameters: dict[str, Parameter] = {}
    script_parameters_schema: dict[str, Any] = {}
    routing_question: Text = ""
    branch_question: Text = ""
    routes: list[Choice] = []
    default_route_id: str = ""
    route_source_file: str = ""
    route_source: Literal["human", "file"] | None = None
    value_path: str = ""
    value_cases: dict[str, str] = {}
    question: Text = ""
    response_type: Literal["text", "yesno", "multiple_choice"] = "text"
    options: Annotated[list[str], text.fill] = []
    variable_name: str = ""
    if_yes_next_step_id: str = ""
    if_no_next_step_id: str = ""
    option_routes: dict[str, str] = {}


class PlanFile(Written):
    """A plangate workflow: planning/plan.json."""

    needs = ("steps",)
    refused: ClassVar = {"variables|groups": "It belongs in variables/variables.json."}
    steps: list[Step] = []
    orphan_steps: list[Step] = []
    objective: Text = ""
    success_criteria: Text = ""


class Llm(Written):
    """The step's model, which outranks tiers."""

    refused: ClassVar = {
        "fallbacks|options": "Fallback models and model options are not supported for a step. Remove it.",
        "base_url|api_key|temperature": "Endpoints and their options come from the settings.",
    }
    provider: str = ""
    model_id: Text = ""


StoreAccess = Literal["none", "read", "write", "read-write"] | None


class AgentConfig(Written):
    """A step's model, tools and stores."""

    refused: ClassVar = {
        "model|model_id|llm|provider": "Did you mean 'execution_llm'?",
        "tools|servers|mcp_servers": "Did you mean 'selected_servers' or 'selected_tools'?",
        "skills": "Did you mean 'enabled_skills'?",
        "tier": "Did you mean 'execution_tier'?",
        "max_turns": "Did you mean 'execution_max_turns'?",
        "database_access|kb_access": "Did you mean 'db_access' or 'knowledgebase_access'?",
        "validation_schema": "It goes beside 'agent_configs', not in it.",
    }
    execution_llm: Llm | None = None
    execution_tier: Literal["high", "medium", "low"] | None = None
    execution_max_turns: Count = 0
    selected_servers: list[str] = []
    selected_tools: list[str] = []
    enabled_custom_tools: list[str] = []
    enabled_skills: list[str] = []
    additional_read_paths: list[str] = []
    db_access: StoreAccess = None
    learnings_access: StoreAccess = None
    knowledgebase_access: StoreAccess = None
    learning_objective: Text = ""
    knowledgebase_contribution: Text = ""
    declared_execution_mode: Literal["scripted", "learn_code", "agentic", "code_exec"] | None = None
    lock_learnings: bool = False
    disable_parallel_tool_execution: bool = False
    critic: bool = False


class StepConfig(Written):
    needs = ("id",)
    refused: ClassVar = {"|".join([*AgentConfig.model_fields, "config"]): "Settings go inside 'agent_configs'."}
    id: str = ""
    critic: bool = False
    agent_configs: AgentConfig | None = None
    validation_schema: Schema | None = None


class ConfigFile(Written):
    refused: ClassVar = {"agent_configs|defaults?": "Settings are given for each step, in 'steps'."}
    steps: list[StepConfig] = []


class Variable(Written):
    needs = ("name",)
    name: str = ""
    value: Any = None


class Group(Written):
    refused: ClassVar = {"disabled": 'Write "enabled": false.', "variables": "Did you mean 'values'?"}
    name: str = ""
    group_id: str = ""
    values: dict[str, Any] = {}
    enabled: bool = True


class VariablesFile(Written):
    variables: list[Variable] = []
    groups: list[Group] = []


class Manifest(Written):
    code_layout_version: Count = 0


class Server(Written):
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    url: str = ""
    headers: dict[str, str] = {}


class McpFile(Written):
    mcpServers: dict[str, Server] = {}
