"""Teams as users write them."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from plangate.spec.errors import did_you_mean

GENERIC = "generic"
NAME = re.compile(r"[A-Za-z][A-Za-z0-9_-]{0,63}")
NODES = ("next_item", "orchestrator", "plan_gate", "spawn", "tools", "join", "validator", "reviser")

Folder = str | Path | Callable[[Any], Any]  # a function is given the request's context


class Agent(BaseModel, extra="forbid"):
    """One member of a team. Those who may call it see its `description`; it sees its `instructions`."""

    name: str
    description: str = ""
    instructions: str = ""
    tools: list[Any] = []
    delegates: list[str] = []
    model: Any = None
    graph: Any = None
    workspace: Folder | None = None
    servers: list[str] = []
    skills: list[Path] = []


class Team(BaseModel, extra="forbid"):
    """An orchestrator, the specialists that it may hand work to, and what they share."""

    orchestrator: Agent
    specialists: list[Agent] = []
    knowledge: Any = None
    workspace: Folder | None = None
    snapshotter: Any = None
    validators: list[Callable[..., Any]] = []
    reply: type[BaseModel] | None = None
    mcp_servers: dict[str, Any] | Path | None = None

    @classmethod
    def load(cls, path: str | Path) -> "Team":
        """Read a team from a YAML or JSON file."""
        from plangate.spec.team_file import load_team

        return load_team(Path(path))

    def places(self) -> Iterator[tuple[str, Agent]]:
        yield f"orchestrator ({self.orchestrator.name!r})", self.orchestrator
        for index, agent in enumerate(self.specialists):
            yield f"specialists[{index}] ({agent.name!r})", agent

    def problems(self) -> Iterator[str]:
        """What is wrong with the names, and with who calls whom."""
        specialists = [agent.name for agent in self.specialists]
        seen: dict[str, str] = {}
        source = self.knowledge
        if source == "" or not (
            isinstance(source, str | Path | None) or callable(source) or hasattr(source, "ainvoke")
        ):
            yield "knowledge: give one folder, or a LangChain retriever."
        for place, agent in self.places():
            leads = agent is self.orchestrator
            if not NAME.fullmatch(agent.name):
                yield f"{place}: a name is a letter, then up to 63 letters, digits, _ or -."
            elif not leads and agent.name in (*NODES, GENERIC):
                yield f"{place}: that name belongs to a part of the graph. Choose another."
            if agent.name in seen:
                yield f"{place}: duplicate name; {seen[agent.name]} has it too."
            seen.setdefault(agent.name, place)
            for name in agent.delegates:
                if name != GENERIC and name not in specialists:
                    known = f" The specialists are: {', '.join(sorted(specialists)) or 'none'}."
                    yield f"{place}: unknown delegate {name!r}.{did_you_mean(name, specialists) or known}"
            if not (agent.model is None or isinstance(agent.model, str) or hasattr(agent.model, "bind_tools")):
                yield f"{place}: `model` takes a model's name, or a LangChain chat model."
            if agent.graph is None:
                continue
            if leads or not hasattr(agent.graph, "ainvoke"):
                yield f"{place}: `graph` takes a compiled LangGraph graph, and only on a specialist."
            if extra := sorted(agent.model_dump(exclude_defaults=True).keys() - {"name", "description", "graph"}):
                yield f"{place}: an agent with its own graph can't also have {', '.join(extra)}."
