"""Written steps into the models that run, checking what they say of each other."""

import json
from typing import Any

from plangate.spec.plan import items, models, text, written
from plangate.spec.plan.matching import schema_problem
from plangate.spec.plan.models import END
from plangate.spec.plan.problems import Place, PlanError
from plangate.spec.plan.workspace import Workspace, distinct

MAX_STEPS = 5000
_ORCHESTRATORS = ("orchestrator", "todo_task")
_TOP_LEVEL_ONLY = ("routing", "branch", "human_input")


class Steps:
    """Builds the steps of one plan. A step that can't be built is reported, and comes back as None."""

    def __init__(self, workspace: Workspace, plan: written.PlanFile, every: list[written.Step]) -> None:
        self.workspace = workspace
        self.top = dict.fromkeys(step.id for step in plan.steps)
        self.every = {step.id: step for step in every}
        self.orphans = {step.id: step for step in plan.orphan_steps}
        self.used: set[str] = set()
        self._scripts: dict[str, models.Step | None] = {}
        self._count = 0

    def build(self, source: written.Step, id: str, callers: tuple[str, ...], following: str = "") -> models.Step | None:
        """`callers` holds the ids of the steps above. Only a top-level step has a `following` one."""
        self._count += 1
        if self._count > MAX_STEPS:
            source.at.report(f"A plan may have at most {MAX_STEPS} steps, counting each use of an orphan.")
            raise PlanError(self.workspace.found)
        kind = source.type or ("regular" if callers else "")
        if not self._runs(source, kind, callers):
            return None
        entry = self.workspace.configs.get(id) or self.workspace.configs.get(source.id)
        config = (entry and entry.agent_configs) or source.agent_configs
        gate = items.schema(self.workspace, source.validation_schema)
        if entry and entry.validation_schema:
            gate = items.schema(self.workspace, entry.validation_schema)
            if gate and kind in _TOP_LEVEL_ONLY:
                (entry.at / "validation_schema").report(f"A {kind} step has no gate.")
        common: dict[str, Any] = {
            "id": id,
            "title": source.title,
            "description": source.description,
            "dependencies": self.workspace.names(source.at / "context_dependencies", source.context_dependencies),
            "outputs": self.workspace.names(source.at / "context_output", source.context_output),
            "validation_schema": gate,
            "config": self.workspace.config(config, bool(entry and entry.critic)),
            "next_step_id": self._target(source.at / "next_step_id", following and source.next_step_id, following),
        }
        for index, name in enumerate(common["dependencies"]):
            folder, _, rest = name.partition("/")
            maker = rest.partition("/")[0]
            if folder == "execution" and maker and maker not in self.top and "{{" not in maker:
                (source.at / "context_dependencies" / index).unknown("step", maker, self.top)
        step: models.Step | None
        if kind in _TOP_LEVEL_ONLY:
            step = self._human(source, common) if kind == "human_input" else self._routing(source, common)
        else:
            step = self._worker(source, kind, common, config, callers)
        if step and step.config.critic and not isinstance(step, models.Conversation):
            (entry or source).at.report(f"The step {id!r} calls no model, so a critic has no reply to judge.")
        return step and step.model_copy(update={"access": items.access(step, source, config)})

    def _runs(self, source: written.Step, kind: str, callers: tuple[str, ...]) -> bool:
        at = source.at / "type"
        if not kind:
            source.need("type")
        elif kind in ("conditional", "decision", "crew"):
            at.report(f"Steps of type {kind!r} are not supported. Use routing, branch or predefined_routes.")
        elif callers and kind in _TOP_LEVEL_ONLY:
            at.report(f"A {kind} step can't be called by another step. Put it in 'steps'.")
        elif len(callers) > 1 and (kind in _ORCHESTRATORS or source.predefined_routes):
            chain = " > ".join([*callers, source.id])
            fault = "The routes form a cycle" if source.id in callers else "Nested too deep"
            source.at.report(f"{fault}: {chain}. Orchestrators nest one level.")
        else:
            return items.typed(source, kind, written.STEP_FIELDS, "step")
        return False

    def _target(self, at: Place, id: str, otherwise: str = "") -> str:
        if id.lower() == END:
            return END
        if id and id not in self.top:
            advice = "It is an orphan or a route's step, and only 'steps' can be jumped to." if id in self.every else ""
            at.unknown("step", id, [*self.top, END], advice)
        return id or otherwise or END

    def _worker(
        self,
        source: written.Step,
        kind: str,
        common: dict[str, Any],
        config: written.AgentConfig | None,
        callers: tuple[str, ...],
    ) -> models.Conversation | models.Script | None:
        mode = config and config.declared_execution_mode
        scripted = mode in ("scripted", "learn_code")
        if kind == "scripted" or (kind == "regular" and (scripted or not mode)):
            ids, layout, parameters = (common["id"], source.id), self.workspace.layout, _parameters(source)
            self.workspace.check(source.at, repr(parameters), lambda _, v: text.fill_all(parameters, v, text.fill))
            if path := self.workspace.script(ids, layout):
                return models.Script(**common, path=path, runs_in_own_folder=layout > 0, parameters=parameters)
            misplaced = self.workspace.script(ids, not layout)
            if misplaced or scripted or kind == "scripted" or parameters:
                hint = f" Or set code_layout_version to {int(not layout)} in workflow.json." if misplaced else ""
                source.at.report(f"The script {'code' if layout else 'learnings'}/{ids[0]}/main.py is missing.{hint}")
                return None
        elif config and scripted:
            (config.at / "declared_execution_mode").report(
                f"The {kind} step {source.id!r} is a conversation, and can't be scripted. Use a regular step."
            )
        if source.items and source.messages:
            (source.at / "messages").report("Give 'items' or 'messages', not both.")
        sources = source.items + source.messages
        if not sources:
            source.need("description", "items", "messages")
        common["description"] = (source.description.strip() and source.description) or source.title.strip() or source.id
        own = items.items(self.workspace, sources, common["validation_schema"], lambda call: self._called(call, source))
        distinct("route id", ((route.route_id, route.at / "route_id") for route in source.predefined_routes))
        routes = [self._route(route, source, (*callers, source.id)) for route in source.predefined_routes]
        common["orchestrator"] = kind in _ORCHESTRATORS
        return models.Conversation(**common, items=tuple(own), routes=tuple(filter(None, routes)))

    def _orphan(self, at: Place, id: str, caller: written.Step) -> written.Step | None:
        orphan = self.orphans.get(id)
        if orphan is None:
            at.unknown("orphan step", id, self.orphans, "It must be in 'orphan_steps'." if id in self.every else "")
            return None
        self.used.add(id)
        sharing = orphan.shared_with
        if sharing and sharing.model_fields_set and caller.id not in sharing.ids:
            at.report(f"The orphan {id!r} is not shared with {caller.id!r}. Add that id to its 'shared_with'.")
        return orphan

    def _route(self, route: written.Route, parent: written.Step, callers: tuple[str, ...]) -> models.Route | None:
        id, source = route.route_id, route.sub_agent_step
        if route.has("sub_agent_step") == route.has("orphan_step_ref"):
            route.at.report("A route needs exactly one of 'sub_agent_step' and 'orphan_step_ref'.")
        if id.lower() == "generic":
            (route.at / "route_id").report("The route id 'generic' is kept for call_generic_agent.")
        if source and id and source.id and source.id != id:
            (source.at / "id").report(f"A route's step must have the route's id, {id!r}, not {source.id!r}.")
        if route.orphan_step_ref:
            source = self._orphan(route.at / "orphan_step_ref", route.orphan_step_ref, parent)
            if source and self.every.get(id, source).id != source.id:
                (route.at / "route_id").report(f"Duplicate id {id!r}: it is also at {self.every[id].at.path}.")
        step = source and self.build(source, id, callers)
        if not isinstance(step, models.Conversation | models.Script):
            return None
        step = step.model_copy(update={"title": step.title or route.route_name})
        return models.Route(id=id, name=route.route_name or step.title or id, condition=route.condition, step=step)

    def _called(self, call: written.Call, caller: written.Step) -> models.Script | None:
        source = self._orphan(call.at / "step_id", call.step_id, caller) if call.step_id else None
        if source is None:
            return None
        if source.type in ("regular", "scripted", "") and source.id not in self._scripts:
            self._scripts[source.id] = None
            self._scripts[source.id] = self.build(source, source.id, (caller.id,))
        step = self._scripts.get(source.id, source)
        if step is not None and not isinstance(step, models.Script):
            (call.at / "step_id").report(f"{source.id!r} must be a regular step with a script, its main.py.")
            return None
        return step

    def _routing(self, source: written.Step, common: dict[str, Any]) -> models.Routing:
        at = source.at
        if len(source.routes) < 2:
            (at / "routes").report(f"A {source.type} step needs two or more routes.")
        distinct("route id", ((route.route_id, route.at / "route_id") for route in source.routes), folders=False)
        routes = {
            route.route_id: models.Choice(
                id=route.route_id,
                name=route.route_name or route.route_id,
                condition=route.condition,
                next_step_id=self._target(route.at / "next_step_id", route.next_step_id),
            )
            for route in source.routes
        }
        named = [(at / "value_cases" / value, id) for value, id in source.value_cases.items()]
        for place, id in named + [(at / "default_route_id", source.default_route_id)] * bool(source.default_route_id):
            if id not in routes:
                place.unknown("route", id, routes)
        if source.value_cases:
            source.need("value_path")
        path = source.value_path if source.value_path[:1] in ("", "$") else f"$.{source.value_path}"
        return models.Routing(
            **common,
            question=source.routing_question or source.branch_question,
            routes=tuple(routes.values()),
            default_route_id=source.default_route_id or None,
            source_file=self.workspace.name(at / "route_source_file", source.route_source_file) or None,
            ask_human=source.route_source == "human",
            value_path=self.workspace.check(at / "value_path", path, text.fill_query),
            value_cases=source.value_cases,
        )

    def _human(self, source: written.Step, common: dict[str, Any]) -> models.HumanInput:
        at, kind, fallback = source.at, source.response_type, common["next_step_id"]
        source.need("question")
        source.need("next_step_id", "if_yes_next_step_id", "if_no_next_step_id", "option_routes")
        for name, owner in written.ANSWER_FIELDS.items():
            if source.has(name) and kind != owner:
                (at / name).report(f"{name!r} would be ignored unless response_type is {owner!r}.")
        if source.variable_name and not text.VARIABLE.fullmatch(f"{{{{{source.variable_name}}}}}"):
            (at / "variable_name").report("A variable's name has letters, digits and '_', and starts with a letter.")
        options, targets = [], []
        if kind == "yesno":
            options = ["yes", "no"]
            fields = ("if_yes_next_step_id", "if_no_next_step_id")
            targets = [self._target(at / field, getattr(source, field), fallback) for field in fields]
            if source.if_yes_next_step_id == fallback and not (source.if_no_next_step_id or source.next_step_id):
                (at / fields[1]).report(f"A 'no' would go on to {fallback!r} just as a 'yes' does. Say where it leads.")
        elif kind == "multiple_choice":
            source.need("options")
            options = source.options
            distinct("option", ((option, at / "options" / n) for n, option in enumerate(options)), folders=False)
            keys = {*options, *map(str, range(len(options)))}
            routes = {
                key: self._target(at / "option_routes" / key, id, fallback) for key, id in source.option_routes.items()
            }
            for key in sorted(routes.keys() - keys):
                (at / "option_routes" / key).unknown("option", key, options, "A key is an option, or its index from 0.")
            targets = [routes.get(str(n), routes.get(option, fallback)) for n, option in enumerate(options)]
        if len(common["outputs"]) > 1:
            (at / "context_output").report("A human_input step writes one file.")
        number = list(self.top).index(source.id) + 1 if source.id in self.top else 0
        common["outputs"] = common["outputs"] or (f"step-{number}.json",)
        return models.HumanInput(
            **common,
            question=source.question,
            response_type=kind,
            options=tuple(options),
            targets=tuple(targets),
            variable_name=source.variable_name or None,
        )


def _parameters(source: written.Step) -> dict[str, Any] | None:
    """Either spelling of a script's parameters, as a JSON Schema."""
    schema, declared = source.script_parameters_schema, source.script_parameters
    if schema and (problem := "Give it or 'script_parameters', not both." if declared else schema_problem(schema)):
        (source.at / "script_parameters_schema").report(problem)
        return {"type": "object"}
    if declared:
        schema = {
            "type": "object",
            "properties": {n: p.model_dump(exclude={"required"}, exclude_defaults=True) for n, p in declared.items()},
            "required": [name for name, each in declared.items() if each.required],
            "additionalProperties": False,
        }
    return json.loads(json.dumps(schema)) or None
