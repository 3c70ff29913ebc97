from contextlib import asynccontextmanager

import jobs
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

from plangate import Agent, Settings, Team, build_graph, tool

lookup = tool(jobs.lookup, effect="read")


@asynccontextmanager
async def team(url, names, folder, validation=False, **settings):
    def agent(name, **more):
        return Agent(
            name=name, description=jobs.description(name), instructions=jobs.instructions(name), tools=[lookup], **more
        )

    members = Team(orchestrator=agent("lead", delegates=names), specialists=[agent(name) for name in names])
    settings = Settings(base_url=url, model="scripted", home=folder, validation=validation, _env_file=None, **settings)
    async with AsyncSqliteSaver.from_conn_string(str(folder / "checkpoints.sqlite")) as saver:
        graph = build_graph(members, settings=settings, checkpointer=saver)

        async def ask(thread, question):
            state = await graph.ainvoke({"messages": [("user", question)]}, {"configurable": {"thread_id": thread}})
            return state["messages"][-1].text

        yield ask
