from functools import partial

import jobs
from contenders import on_create_agent
from deepagents import create_deep_agent


def build(model, names, saver):
    subagents = [
        {
            "name": name,
            "description": jobs.description(name),
            "system_prompt": jobs.instructions(name),
            "tools": [jobs.lookup],
        }
        for name in names
    ]
    prompt = jobs.instructions("lead")
    return create_deep_agent(model, [jobs.lookup], system_prompt=prompt, subagents=subagents, checkpointer=saver)


team = partial(on_create_agent.team, build=build)
