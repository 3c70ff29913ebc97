"""What `langgraph dev` serves from a checkout. Building reads files, which the server forbids on its event loop."""

import asyncio
from functools import cache
from pathlib import Path

from plangate.graph.root import Root
from plangate.graph.team import build_graph
from plangate.graph.workflow import build_workflow
from plangate.spec.plan import load_plan
from plangate.spec.team import Agent, Team


async def chat() -> Root:
    return await asyncio.to_thread(_chat)


async def workflow() -> Root:
    return await asyncio.to_thread(_workflow)


@cache
def _chat() -> Root:
    (notes := Path("examples/studio/notes").absolute()).mkdir(exist_ok=True)
    lead = Agent(name="lead", instructions="Answer questions about plangate.", delegates=["researcher", "writer"])
    researcher = Agent(name="researcher", description="Finds facts in plangate's manual.")
    writer = Agent(name="writer", description="Writes notes to files, and can undo that.", workspace=notes)
    return build_graph(Team(orchestrator=lead, specialists=[researcher, writer], knowledge=Path("docs").absolute()))


@cache
def _workflow() -> Root:
    return build_workflow(load_plan("examples/studio"))
