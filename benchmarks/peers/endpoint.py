"""A scripted model that makes each framework's best moves, and checks that the work was really done."""

import re

import jobs

from plangate.testing import Request, call, verdict


def respond(request: Request):
    if request.agent == "critic":
        return verdict()
    system = " ".join(text(each) for each in request.messages[:2] if each["role"] == "system")
    return lead(request) if "<lead>" in system else specialist(request)


def text(message: dict) -> str:
    content = message.get("content") or ""
    return content if isinstance(content, str) else "".join(part["text"] for part in content)


def specialist(request: Request):
    brief = next(text(each) for each in request.messages if each["role"] == "user")
    key, id = re.search(r"\[([\w-]+) (\w+)\]", brief).groups()
    task, by_file = jobs.tasks(key)[id], passes_files(request, key)
    reads = bool(by_file and task.after)
    if reads and not request.turn:
        return call("read_file", file_path=path(key, task.after))
    if task.after and not key.startswith("ordered"):
        assert jobs.report(key, task.after) in " ".join(map(text, request.messages)), "a report did not reach its step"
    # Each lookup follows from the one before, so they can't be made at once.
    if (done := request.turn - reads) < task.calls:
        return call("lookup", key=f"{key}/{id}/{done}")
    if by_file and task.wave < jobs.LAST_WAVE:
        return (
            call("write_file", file_path=path(key, id), content=jobs.report(key, id)) if done == task.calls else "Done."
        )
    return jobs.report(key, id)


def passes_files(request: Request, key: str) -> bool:
    """Agents that share files, as deepagents' do, need no lead to write each report out again."""
    return "write_file" in request.tools and key.startswith(("pipeline", "unlike"))


def path(key: str, id: str) -> str:
    return f"/{key.rpartition('-')[2]}-{id}"


def lead(request: Request):
    messages = request.messages
    start = next(
        n
        for n in reversed(range(len(messages)))
        if messages[n]["role"] == "user" and re.match(r"\[\w+-\d", text(messages[n]))
    )
    key, since = jobs.key_in(text(messages[start])), messages[start:]
    tasks, moves = jobs.tasks(key), sum(each["role"] == "assistant" for each in since)
    if not tasks:
        return jobs.answer(key) if moves else call("lookup", key=key)
    if "write_plan" in request.tools:
        if not moves:
            return call("write_plan", steps=plan(key), start=True)
    elif wave := [task for task in tasks.values() if task.wave == moves]:
        filed = passes_files(request, key) and moves == jobs.LAST_WAVE
        reads = [
            call("read_file", file_path=path(key, id)) for id, task in tasks.items() if filed and task.wave < moves
        ]
        return [hand_over(request, key, task) for task in wave] + reads
    heard = " ".join(map(text, since))
    assert all(jobs.report(key, id) in heard for id in tasks), "a report did not reach the lead"
    return jobs.answer(key)


def plan(key: str) -> list[dict]:
    steps = []
    for task in jobs.tasks(key).values():
        step = {"id": task.id, "specialist": task.specialist, "task": task.text, "check": "Gives the figures."}
        if not key.startswith("pipeline"):
            steps.append(step | ({"depends_on": [task.after]} if task.after else {}))
        elif task.id.endswith("a"):
            step |= {"id": str(task.wave), "task": task.text.replace(f"{task.id}]", f"{task.wave}{{item}}]")}
            steps.append(
                step | {"for_each": list("abcd")} | ({"depends_on": [str(task.wave - 1)]} if task.wave else {})
            )
    return steps


def hand_over(request: Request, key: str, task: jobs.Task):
    """All that are ready go in one message. Without files, a report gets on only if the lead writes it out."""
    brief = task.text
    if passes_files(request, key):
        brief += f" Read {path(key, task.after)}." if task.after else ""
        brief += f" Report to {path(key, task.id)}." if task.wave < jobs.LAST_WAVE else ""
    elif task.after and not key.startswith("ordered"):
        brief += f" {jobs.report(key, task.after)}"
    if "task" in request.tools:
        return call("task", description=brief, subagent_type=task.specialist)
    return call(task.specialist, input=brief)


def critical_path(requests: list[Request], seconds) -> float:
    """The model's own time along the longest chain, given `seconds(request)`. No runtime can take less."""
    own, chains = 0.0, {}
    for request in requests:
        if "<lead>" in request.system:
            own += seconds(request)
        else:
            item = re.search(r" \d(\w)\]", text(request.messages[1]))[1]
            chains[item] = chains.get(item, 0) + seconds(request)
    return own + max(chains.values())
