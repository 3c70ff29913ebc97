"""The jobs of a team: a chat turn, whose reply is validated, and a specialist's task."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from langchain_core.messages import HumanMessage
from pydantic import BaseModel, ValidationError

from plangate.children.recall import turn_messages
from plangate.knowledge.folder import check_folder
from plangate.prompts import clip, data, prompt, sections
from plangate.runtime import threads
from plangate.runtime.model_call import call_model
from plangate.runtime.role import Item, Job
from plangate.runtime.scope import Scope
from plangate.runtime.state import State, Update
from plangate.spec.errors import explain
from plangate.spec.team import Agent, Team
from plangate.spec.verdict import Draft, ValidationResult, not_validated, rejected
from plangate.validation.critic import judge
from plangate.validation.small_talk import is_small_talk
from plangate.workspace import Snapshots, Workspace

SUGGESTIONS_GRACE = 0.25  # seconds that they may take beyond the verdict
FENCED = re.compile(r"\A\s*```\w*\n(.*)```\s*\Z", re.DOTALL)


class Task(Job):
    def __init__(self, team: Team, agent: Agent, task: str = "") -> None:
        self.team, self.folder, self.task = team, agent.workspace or team.workspace, task

    async def workspace(self, scope: Scope) -> Workspace | None:
        if (folder := await scope.session.chosen(self.folder)) is None:
            return None
        settings = scope.settings
        return Workspace(Path(folder), hidden=settings.private_paths, confined=settings.sandbox)

    async def snapshotters(self, scope: Scope) -> list[Any]:
        workspace, own = await self.workspace(scope), await scope.session.chosen(self.team.snapshotter)
        files = workspace and Snapshots(scope.settings.home, [workspace.folder], workspace.hidden)
        return [each for each in (files, own) if each is not None]


class Chat(Task):
    async def item(self, scope: Scope, state: State, after: list[int] | None) -> Item | None:
        settings = scope.settings
        if isinstance(self.team.knowledge, str | Path):  # before a model call is paid for
            await asyncio.to_thread(check_folder, self.team.knowledge)
        checked = settings.validation or settings.suggestions or self.team.validators or self.team.reply
        return Item([0], checked=bool(checked), last=True)

    async def check(self, scope: Scope, state: State) -> tuple[ValidationResult | None, Update]:
        messages = turn_messages(state)
        draft = Draft(str(messages[0].text), str(messages[-1].text), state["messages"], scope.session.context)
        update, result = Update(), None
        if self.team.reply:
            result = _structured(self.team.reply, draft.reply, update)
        for validate in self.team.validators:
            if result is None or result.approved:
                result = await _by_user(scope, validate, draft)
        if result and not result.approved:
            return result, {}
        needs_critic = scope.settings.validation and not is_small_talk(messages)
        suggesting = asyncio.create_task(_suggestions(scope, draft))
        try:
            result = await judge(scope, state, draft.question, draft.reply) if needs_critic else result
            if result and not result.approved:
                return result, {}
            with suppress(TimeoutError):
                grace = SUGGESTIONS_GRACE if needs_critic else None
                update["suggestions"] = await asyncio.wait_for(suggesting, grace)
            return result, update
        finally:
            suggesting.cancel()
            await asyncio.wait([suggesting])


def _structured(model: type[BaseModel], reply: str, update: Update) -> ValidationResult:
    try:
        update["structured_response"] = model.model_validate_json(FENCED.sub(r"\1", reply))
    except ValidationError as error:
        return rejected(prompt("bad_reply", problems=explain(error)))
    return ValidationResult(approved=True)


async def _by_user(scope: Scope, validate: Callable[..., Any], draft: Draft) -> ValidationResult:
    name = getattr(validate, "__name__", repr(validate))
    try:
        said = await threads.call(validate, draft)
    except Exception as error:
        return not_validated(scope.session.build.models.redact(f"the validator {name} raised {error!r}."))
    if isinstance(said, ValidationResult):
        return said
    if said is None or said is True:
        return ValidationResult(approved=True)
    return rejected(said if said and isinstance(said, str) else f"The reply did not pass the check {name}.")


async def _suggestions(scope: Scope, draft: Draft) -> list[str]:
    if not scope.settings.suggestions:
        return []
    case = sections(data(clip(draft.question, 2000), "question"), data(clip(draft.reply, 4000), "answer"))
    try:
        reply = await call_model(scope, "suggestions", scope.model, prompt("suggestions"), [HumanMessage(case)])
    except Exception:  # they are an extra, and the record has the failure
        return []
    lines = (re.sub(r"^\s*([-*•]|\d+[.)])\s+", "", line).strip() for line in reply.text.splitlines())
    return [line for line in lines if line][:3]
