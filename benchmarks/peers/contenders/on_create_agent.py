from contextlib import asynccontextmanager
from functools import cache

import jobs
from langchain.agents import create_agent
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver


def build(model, names, saver):
    """Sub-agents as tools, as LangChain's multi-agent guide has it."""

    def as_tool(name):
        agent = create_agent(model, [jobs.lookup], system_prompt=jobs.instructions(name), name=name)

        @tool(name, description=jobs.description(name))
        async def run(input: str) -> str:
            return (await agent.ainvoke({"messages": [("user", input)]}))["messages"][-1].text

        return run

    return create_agent(
        model, [jobs.lookup, *map(as_tool, names)], system_prompt=jobs.instructions("lead"), checkpointer=saver
    )


@asynccontextmanager
async def team(url, names, folder, pinned=False, build=build):
    async with AsyncSqliteSaver.from_conn_string(str(folder / "checkpoints.sqlite")) as saver:

        @cache
        def graph(pin):
            headers = {"X-Model-Affinity": pin} if pin else None
            return build(
                ChatOpenAI(model="scripted", base_url=url, api_key="none", default_headers=headers), names, saver
            )

        async def ask(thread, question):
            config = {"configurable": {"thread_id": thread}, "recursion_limit": 1000}
            state = await graph(pinned and thread).ainvoke({"messages": [("user", question)]}, config)
            return state["messages"][-1].text

        graph(False)
        yield ask
