"""Workflow steps and their routes, as roles for the loop."""

from collections.abc import Mapping
from functools import partial
from typing import Any, cast

from langchain_core.runnables import RunnableConfig

from plangate.models.providers import PROVIDERS
from plangate.prompts import prompt
from plangate.runtime.role import Job, Role
from plangate.runtime.scope import Scope
from plangate.runtime.state import Child
from plangate.spec.errors import InputError, ToolError
from plangate.spec.plan import Conversation, Plan, Route, Script, Step
from plangate.spec.servers import load_servers
from plangate.spec.settings import Settings
from plangate.spec.team import GENERIC
from plangate.tools.files import FILES
from plangate.tools.knowledge import search_knowledge
from plangate.tools.snapshots import SNAPSHOTS
from plangate.tools.store import query_store, update_store
from plangate.tools.toolbox import add_servers, add_skills, toolbox
from plangate.workflow.conversation import Converse
from plangate.workflow.scripts import run_script


def role_of(plan: Plan, step: Conversation, name: str | None = None) -> Role:
    """Steps with the same skills have the same system prompt, so the provider's cache serves them all."""
    given = [*FILES, *SNAPSHOTS, query_store, update_store]
    given += [search_knowledge] if step.access["knowledgebase"] != "none" else []
    role = Role(name or step.id, partial(_conversation, step), system=prompt("step"), tools=toolbox("", (), given, {}))
    place = f"The step {step.id!r}"
    add_skills(role, place, [plan.root / "skills" / each for each in step.config.skills])
    servers = load_servers({each: plan.mcp_servers[each] for each in step.config.servers}, plan.root, "mcp.json")
    add_servers(role, place, step.config.tools, servers)
    routes = [_route(plan, route) for route in step.routes]
    if routes:
        blank = Conversation(
            id=GENERIC, description="", access=step.access, config=step.config.model_copy(update=PLAIN)
        )
        routes.insert(0, role_of(plan, blank))
        routes[0].description = prompt("generic")
    role.delegates = dict(sorted({each.name: each for each in routes}.items()))
    return role


PLAIN = {"tier": None, "critic": False, "learning_objective": "", "knowledgebase_contribution": ""}


def _route(plan: Plan, route: Route) -> Role:
    step = route.step
    about = ". ".join(each.rstrip(".") for each in (route.name or step.title, route.condition) if each)
    if isinstance(step, Script):
        role = Role(route.id, partial(ScriptCall, step), perform=_perform)
        role.parameters = partial(_parameters, step) if step.parameters else None
        role.description = prompt("script_route", about=about, what=step.description)
        role.description += f" {prompt('script_parameters', schema=step.parameters)}" if step.parameters else ""
        return role
    role = role_of(plan, step, route.id)
    role.description, role.continues = about or step.description[:200], not step.orchestrator
    return role


def _conversation(step: Conversation, parent: Scope, child: Child) -> Job:
    caller = cast(Converse, parent.job)
    site = caller.site.call(step, "agents", child["route"], child["id"])
    return Converse(site, model_of(step, parent.settings) or caller.llm, child["instructions"])


class ScriptCall(Job):
    def __init__(self, step: Script, parent: Scope, child: Child) -> None:
        self.site = cast(Converse, parent.job).site.call(step, "scripts/routes", child["route"], child["id"])
        self.task, self.details = child["instructions"], {"folder": str(self.site.folder)}
        self.step, self.child = step, child


async def _perform(scope: Scope, config: RunnableConfig) -> str:
    job = cast(ScriptCall, scope.job)
    told = {"INSTRUCTIONS": job.task, "ROUTE_ID": job.child["route"]} | dict.fromkeys(
        ("TODO_ID", "TASK_ID"), job.child["task_id"]
    )
    delegation = {f"STEP_DELEGATION_{name}": value for name, value in told.items()}
    return await run_script(scope, job.site, _parameters(job.step, job.child.get("parameters", {})), delegation)


def _parameters(step: Script, given: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return step.arguments(given)
    except InputError as error:
        raise ToolError(str(error)) from None


def model_of(step: Step, settings: Settings) -> str | None:
    """The model of a step's `execution_llm`. A provider that we don't know is never guessed at."""
    model, provider = step.config.model, step.config.provider
    where = settings.providers.get(provider, provider).lower() if model and provider else "default"
    if where != "default" and where not in PROVIDERS:
        raise InputError(
            f"The step {step.id!r} asks for the provider {provider!r}, which is not set up. Set PLANGATE_PROVIDERS to "
            f'{{"{provider}": "default"}} to use your own endpoint, or map it to one of: {", ".join(PROVIDERS)}.'
        )
    return model if where == "default" else f"{where}:{model}"
