from contextlib import asynccontextmanager

import jobs
from pydantic_ai import Agent, Tool
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider


@asynccontextmanager
async def team(url, names, folder):
    model = OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=url, api_key="none"))

    def agent(name, tools=()):
        return Agent(model, name=name, instructions=jobs.instructions(name), tools=[jobs.lookup, *tools])

    def as_tool(name):
        specialist = agent(name)

        async def run(input: str) -> str:
            return (await specialist.run(input)).output

        return Tool(run, name=name, description=jobs.description(name))

    lead, histories = agent("lead", [as_tool(name) for name in names]), {}

    async def ask(thread, question):
        result = await lead.run(question, message_history=histories.get(thread))
        histories[thread] = result.all_messages()
        return result.output

    yield ask
