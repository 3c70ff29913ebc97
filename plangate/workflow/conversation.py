"""A conversational step or route, as the job that it gives the loop."""

import asyncio
import re
import zlib
from contextlib import suppress
from typing import Any

from plangate.children.recall import turn_messages
from plangate.prompts import clip, data, prompt, sections
from plangate.runtime.messages import is_reply, is_request
from plangate.runtime.role import Item, Job
from plangate.runtime.scope import Scope
from plangate.runtime.state import Child, State, Update
from plangate.spec.errors import InputError, StepError
from plangate.spec.plan import Conversation, Foreach, Gate, Message, Scripted
from plangate.spec.team import GENERIC
from plangate.spec.verdict import ValidationResult, rejected
from plangate.validation.critic import judge
from plangate.workflow import logs
from plangate.workflow.context import brief
from plangate.workflow.gate import failures
from plangate.workflow.rows import Rows, rows_of
from plangate.workflow.scripts import outputs_of, run_script
from plangate.workflow.site import Site
from plangate.workspace import Workspace
from plangate.workspace.disk import text_of

# After Markdown or an emoji, but not after a quote, as in JSON.
FAILED = re.compile(
    r"(?im)^(?:[^\S\n]|[*#>_`\u2600-\u27bf\ufe0f\U0001f300-\U0001faff-])*STATUS[*_` ]*:[\s*_`]*FAILED.*"
)
FINAL, REFLECTION = "__automatic_final_validation__", "__reflection__"
TIERS = {1: "high", 2: "medium", 3: "low"}
MAX_TURNS = 500  # the format's default, which a user's own setting outranks


class Converse(Job):
    """The cursor is the item's number, the row's, and checksums of the description as seen and of the item's id."""

    def __init__(self, site: Site, llm: str | None, instructions: str | None = None) -> None:
        assert isinstance(site.step, Conversation)
        self.site, self.step, self.llm, self.instructions = site, site.step, llm, instructions
        self.task, config = instructions or site.step.description, site.step.config
        self.model = llm or (config.tier and site.settings.tiers.get(config.tier, site.settings.model))
        is_set = f"max_{'child' if site.parent else 'turn'}_calls" in site.settings.model_fields_set
        self.max_calls = config.max_turns or (None if is_set else MAX_TURNS)
        self.serial, self.details = not config.parallel_tools, {"folder": str(site.folder)}
        self.log = logs.TurnLog(site, 0 if site.step.orchestrator or site.step.routes else 1)
        self.rows: dict[str, Rows] = {}

    def _items(self, state: State) -> list[Any]:
        step, is_first = self.step, state["turn"]["start"] == 0
        items: list[Any] = [Message(id="__description__", message=step.description), *(step.items if is_first else ())]
        repeated = isinstance(items[-1], Gate) and items[-1].validation_schema == step.final_gate
        if step.config.critic or (step.final_gate and not repeated):
            items.append(Gate(id=FINAL, validation_schema=step.final_gate))
        aims = {"learnings": step.config.learning_objective, "knowledgebase": step.config.knowledgebase_contribution}
        asks = [
            prompt(f"reflect_{store}", aim=aim)
            for store, aim in aims.items()
            if aim and store in self.site.stores("write")
        ]
        if asks and is_first:
            items.append(Message(id=REFLECTION, message=sections(prompt("reflect"), *asks)))
        return items

    async def item(self, scope: Scope, state: State, after: list[int] | None) -> Item | None:
        try:
            return await self._item(scope, state, after)
        except (StepError, InputError):
            with suppress(StepError):
                await asyncio.to_thread(logs.save_session, self.site, scope.conversation, "failed", state["messages"])
            raise

    async def _item(self, scope: Scope, state: State, after: list[int] | None) -> Item | None:
        items, seen = self._items(state), _sum(self.step.description)
        await asyncio.to_thread(self.log.write, state, scope.memo.pop("spans", []))
        if after is None:
            return Item([0, 0, seen, 0], await asyncio.to_thread(self._open, scope, state), last=len(items) == 1)
        changed = prompt("description_changed", text=self.step.description) if after[2] != seen else None
        at, is_there = _find(items, after)
        for number in range(at, len(items)):
            item, row = items[number], after[1] + 1 if number == at and is_there else 0
            cursor, last = [number, row, seen, _sum(item.id)], number == len(items) - 1
            if isinstance(item, Foreach):
                if row < len(rows := await self._rows(scope, item, row, "error" in state["turn"])):
                    return Item(cursor, item.render(rows[row], self.site.variables), changed)
            elif row == 0 and isinstance(item, Scripted):
                return Item(cursor, note=sections(changed, await self._scripts(scope, item)), last=last)
            elif row == 0:
                return Item(cursor, getattr(item, "message", None), changed, isinstance(item, Gate), last)
        return None

    def _open(self, scope: Scope, state: State) -> str:
        site, is_first = self.site, state["turn"]["start"] == 0
        text = sections(self.step.description if is_first else None, self.instructions, brief(site, is_first))
        with site.opened(site.folder), suppress(FileExistsError):
            (site.top.folder / "shared").mkdir()
        prompts = {"system_prompt": scope.system, "user_message": text, "model": scope.model, "saved_at": logs.when()}
        logs.save(site.logs / "execution" / "todo-task-prompts.json", site.labels | prompts)
        logs.save_session(site, scope.conversation, "running", state["messages"])
        return text

    async def _rows(self, scope: Scope, item: Foreach, done: int, failed: bool) -> Rows:
        if item.id not in self.rows:
            rows = await asyncio.to_thread(rows_of, self.site, item, done, failed)
            self.rows[item.id] = rows[: item.max_iterations or None]
            if dropped := len(rows) - len(self.rows[item.id]):
                scope.emit("rows_dropped", **self.site.labels, item_id=item.id, dropped=dropped, total=len(rows))
        return self.rows[item.id]

    async def _scripts(self, scope: Scope, item: Scripted) -> str:
        slots = asyncio.Semaphore(max(item.max_parallel, 1))
        stopped: list[StepError] = []

        async def run(call: Any) -> str:
            site = self.site.call(call.script, "scripts/items", item.id, call.id).narrowed(item.writes)
            async with slots:
                try:  # after a failure, those that run may finish, and no other starts
                    return "" if stopped else await run_script(scope, site, call.script.arguments(call.parameters))
                except StepError as error:
                    stopped.append(error)
                    return ""

        results = await asyncio.gather(*map(run, item.calls))
        if stopped:
            raise stopped[0]
        said = (data(text, f"script {call.id}") for call, text in zip(item.calls, results, strict=True))
        return sections(prompt("scripts_ran"), *said)

    def _current(self, state: State) -> Any:
        items = self._items(state)
        return items[min(_find(items, state["turn"]["cursor"])[0], len(items) - 1)]

    async def check(self, scope: Scope, state: State) -> tuple[ValidationResult | None, Update]:
        await asyncio.to_thread(self.log.write, state, scope.memo.pop("spans", []))
        if not isinstance(gate := self._current(state), Gate):  # the plan was changed under a resumed run
            return None, {}
        if gate.validation_schema and (problems := await failures(scope, self.site, gate.validation_schema)):
            return rejected(problems, "omission" if "does not exist" in problems else "error"), {}
        if gate.id == FINAL and self.step.config.critic and scope.settings.validation:
            asked = sections(*(clip(each.text, 4000) for each in turn_messages(state) if is_request(each)))
            work = await asyncio.to_thread(self._outputs)
            return await judge(scope, state, asked, sections(_last_reply(state), *work)), {}
        return ValidationResult(approved=True), {}

    def _outputs(self) -> list[str]:
        texts = {name: text_of(self.site.locate(name)) for name in self.step.outputs}
        return [f"{name}:\n{text}" for name, text in texts.items() if text is not None]

    def failure(self, reply: str) -> str | None:
        found = FAILED.search(reply)
        return f"the agent reported: {clip(reply[found.start() :].strip(), 2000)}" if found else None

    def handed_over(self, scope: Scope, child: Child) -> None:
        names = {route.id: route.name for route in self.step.routes}
        scope.emit(
            "todo_task_route_selected",
            **self.site.labels,
            iteration=self.log.number,
            next_action="delegate",
            execution_id=child["id"],
            selected_route_id=child["route"],
            selected_route_name=names.get(child["route"], ""),
            use_generic_agent=child["route"] not in names,
            task_id=child["task_id"],
            todo_id_to_execute=child["task_id"],
            todo_title=child["task_id"],
            instructions_to_sub_agent=child["instructions"],
            preferred_tier=child["tier"],
            preferred_tier_label=TIERS.get(child["tier"] or 0),
        )

    async def workspace(self, scope: Scope) -> Workspace:
        site = self.site.narrowed(self._current(scope.state).writes)
        if self.step.id == GENERIC and scope.parent and isinstance(caller := scope.parent.job, Converse):
            site = site.narrowed(caller._current(scope.parent.state).writes)  # it has its caller's rights, no more
        return await asyncio.to_thread(site.workspace)

    async def snapshotters(self, scope: Scope) -> list[Any]:
        return [self.site.snapshots()]

    async def finish(self, scope: Scope, state: State, report: str) -> str:
        def write() -> str:
            status = "failed" if "error" in state["turn"] else "completed"
            result = sections(report if status == "failed" else _last_reply(state), outputs_of(self.site))
            self.log.write(state, scope.memo.pop("spans", []))
            logs.save_session(self.site, scope.conversation, status, state["messages"])
            summary = {"schema_version": 1, "status": status, "execution_result": result, "completed_at": logs.when()}
            logs.save(self.site.logs / "execution" / "execution-final-summary.json", self.site.labels | summary)
            return result

        return await asyncio.to_thread(write)


def _sum(text: str) -> int:
    return zlib.crc32(text.encode())


def _find(items: list[Any], cursor: list[int]) -> tuple[int, bool]:
    """Where the cursor's item is now, since a person may have edited the plan, and whether it is still there."""
    found = (number for number, item in enumerate(items) if not cursor[0] or _sum(item.id) == cursor[3])
    return next(((number, True) for number in found), (cursor[0], False))


def _last_reply(state: State) -> str:
    """The last one about the work: what the agent says as it reflects is no result."""
    reply = ""
    for message in turn_messages(state):
        if is_request(message) and message.text.startswith(prompt("reflect")):
            break
        reply = str(message.text) if is_reply(message) else reply
    return reply
