"""A team as a graph."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import orjson
from langchain_core.messages import convert_to_messages
from langchain_core.runnables import RunnableConfig
from langgraph.types import Checkpointer

from plangate.graph.loop import loop, wire
from plangate.graph.root import Kind, Root, new_build
from plangate.models.wire import clean
from plangate.prompts import prompt, sections
from plangate.record.recorder import Recorder
from plangate.runtime.messages import is_request
from plangate.runtime.model_call import bill
from plangate.runtime.role import Role, Tool
from plangate.runtime.scope import Decorator, Scope
from plangate.runtime.state import Modelled
from plangate.spec.errors import InputError, PlangateError
from plangate.spec.servers import Server, load_servers
from plangate.spec.settings import Settings
from plangate.spec.team import GENERIC, Agent, Team
from plangate.tools.files import FILES
from plangate.tools.knowledge import search_knowledge
from plangate.tools.snapshots import SNAPSHOTS
from plangate.tools.toolbox import add_servers, add_skills, toolbox
from plangate.validation.chat import Chat, Task


def build_graph(
    team: Team,
    settings: Settings | None = None,
    checkpointer: Checkpointer = None,
    *,
    around_model: Sequence[Decorator] = (),
    around_tool: Sequence[Decorator] = (),
    recorder: Recorder | None = None,
    context_schema: type | None = None,
    store: Any = None,
) -> Root:
    """Compile a team. `around_model` and `around_tool` take decorators of the form `async (call, proceed)`."""
    if problems := list(team.problems()):
        raise InputError("\n".join(problems))
    build = new_build(settings, recorder, around_model, around_tool, team.knowledge)
    lead = roles_of(team)[team.orchestrator.name]
    graph = wire(drawn(lead.delegates, build.settings.max_depth))
    graph.context_schema = context_schema
    compiled = graph.compile(checkpointer, name=lead.name, store=store)
    if team.reply:
        compiled.channels["structured_response"] = Modelled(team.reply, "structured_response")
    kind = Kind(build, lambda session: Scope(session, lead, Chat(team, team.orchestrator), "turn"), _admit)
    return Root.of(compiled, kind)


def roles_of(team: Team) -> dict[str, Role]:
    made: dict[int, Tool] = {}
    servers = load_servers(team.mcp_servers)
    roles = {agent.name: _role(team, place, agent, made, servers) for place, agent in team.places()}
    for place, agent in team.places():
        if GENERIC in agent.delegates:
            helper = agent.model_copy(update={"name": GENERIC, "description": prompt("generic"), "instructions": ""})
            roles[GENERIC] = _role(team, place, helper, made, servers)
        roles[agent.name].delegates = {name: roles[name] for name in sorted(agent.delegates)}
    return roles


def _role(team: Team, place: str, agent: Agent, made: dict[int, Tool], servers: Mapping[str, Server]) -> Role:
    role = Role(agent.name, lambda _, child: Task(team, agent, child["instructions"]), agent.description)
    if agent.graph is not None:
        role.graph, role.perform = agent.graph, partial(_own_graph, agent.graph)
        return role
    has_files, has_knowledge = agent.workspace or team.workspace, team.knowledge is not None
    given: list[Callable[..., Any]] = [*(FILES if has_files else ()), *([search_knowledge] if has_knowledge else ())]
    given += SNAPSHOTS if has_files or team.snapshotter is not None else ()
    role.tools, role.model = toolbox(place, agent.tools, given, made), agent.model
    leads = agent is team.orchestrator
    schema = orjson.dumps(team.reply.model_json_schema()).decode() if team.reply and leads else None
    role.system = sections(
        prompt("agent", name=agent.name, instructions=agent.instructions),
        prompt("knowledge") if has_knowledge else None,
        (schema and prompt("reply_schema", schema=schema)) if leads else prompt("reporting"),
    )
    add_skills(role, place, agent.skills)
    add_servers(role, place, agent.servers, servers)
    return role


async def _own_graph(graph: Any, scope: Scope, config: RunnableConfig) -> str:
    state = await graph.ainvoke({"messages": [{"role": "user", "content": scope.job.task}]}, config)
    messages = convert_to_messages(dict(state or {}).get("messages", ()))
    if not messages or messages[-1].type != "ai":
        raise PlangateError(f"The graph of {scope.role.name!r} must end with an AI message, last in `messages`.")
    for message in messages:
        if usage := getattr(message, "usage_metadata", None):
            bill(scope, usage)
    return str(messages[-1].text)


def drawn(delegates: Mapping[str, Role], depth: int) -> dict[str, Any] | None:
    """A named subgraph for each delegate, down to the depth limit, which also ends cycles."""
    roles: dict[int, Role] = {}

    @cache
    def subgraph(ids: tuple[int, ...], depth: int) -> Any:
        return wire(nodes([roles[id] for id in ids], depth)).compile() if ids and depth else loop(False)

    def nodes(members: list[Role], depth: int) -> dict[str, Any]:
        found = {}
        for role in members:
            roles.update({id(each): each for each in role.delegates.values()})
            found[role.name] = role.graph or subgraph(tuple(map(id, role.delegates.values())), depth - 1)
        return found

    return nodes(list(delegates.values()), depth) if delegates and depth else None


def _admit(input: Any) -> Any:
    """Refuse a request that has no user message."""
    given = dict(input).get("messages") if not isinstance(input, str | list) else None
    try:
        messages = convert_to_messages(given if isinstance(given, list) else [given] if given else [])
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"`messages` holds something that is no message: {str(error).splitlines()[0]}") from None
    last = next((each for each in reversed(messages) if each.type not in ("system", "remove")), None)
    if not (
        last and is_request(last) and (last.text.strip() or any(each["type"] != "text" for each in last.content_blocks))
    ):
        raise InputError('The request has no user message at its end. Send {"messages": [("user", "...")]}.')
    for number, each in enumerate(messages):
        if isinstance(each.content, str) and (text := clean(each.content)) != each.content:
            messages[number] = each.model_copy(update={"content": text})
    page = dict(input).get("page")
    return {"messages": messages} | ({"page": clean(str(page))} if page else {})
