from contextlib import asynccontextmanager, closing

import jobs
from agents import Agent, OpenAIChatCompletionsModel, Runner, SQLiteSession, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

set_tracing_disabled(True)  # by default it sends traces to OpenAI


@asynccontextmanager
async def team(url, names, folder, session=False):
    model, lookup = (
        OpenAIChatCompletionsModel("scripted", AsyncOpenAI(base_url=url, api_key="none")),
        function_tool(jobs.lookup),
    )

    def agent(name, tools=()):
        return Agent(name=name, instructions=jobs.instructions(name), model=model, tools=[lookup, *tools])

    lead = agent("lead", [agent(name).as_tool(name, jobs.description(name), max_turns=50) for name in names])
    histories = {}

    async def ask(thread, question):
        if session:
            with closing(SQLiteSession(thread, folder / "sessions.sqlite")) as stored:
                return (await Runner.run(lead, question, session=stored)).final_output
        result = await Runner.run(lead, [*histories.get(thread, ()), {"role": "user", "content": question}])
        histories[thread] = result.to_input_list()
        return result.final_output

    yield ask
