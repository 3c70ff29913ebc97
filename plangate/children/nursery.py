"""The live children of one agent. The ledger in the state says which ought to be running; this makes it so."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from plangate.prompts import prompt
from plangate.runtime.state import Child, Status

LIVE = ("queued", "running", "waiting")
# Runs a child, given the children that it waited for, and fills its entry in. It raises only what ends the run.
Launch = Callable[[Child, list[Child]], Awaitable[None]]


class Nursery:
    def __init__(self, fan_out: int, emit: Callable[..., None]) -> None:
        self.children: dict[str, Child] = {}  # ahead of the ledger
        self.scopes: dict[str, Any] = {}
        self.asks: dict[str, Sequence[Interrupt[Any]]] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._slots, self._emit = asyncio.Semaphore(fan_out), emit
        self._fatal: BaseException | None = None

    def ensure(self, ledger: Mapping[str, Child], ids: Iterable[str], launch: Launch) -> None:
        """Start those that should be running and are not. That is also all there is to crash recovery."""
        for id in ids:
            if id not in self.children and ledger[id]["status"] in LIVE:
                self.children[id] = ledger[id].copy()
                self._announce(self.children[id], "queued")
            child, task = self.children.get(id), self._tasks.get(id)
            if child and child["status"] == "queued" and (task is None or task.done()):  # done: it was held up
                after = [self.children.get(each) or ledger[each] for each in child.get("after", ())]
                self._tasks[id] = asyncio.create_task(self._run(child, after, self._ahead_of(child), launch))

    def _ahead_of(self, child: Child) -> list[Child]:
        if "conversation" not in child:
            return []
        earlier = takewhile(lambda each: each is not child, self.children.values())
        return [each for each in earlier if each["route"] == child["route"] and each["status"] in LIVE]

    async def _run(self, child: Child, after: list[Child], ahead: list[Child], launch: Launch) -> None:
        if tasks := [self._tasks[each["id"]] for each in after + ahead if each["id"] in self._tasks]:
            await asyncio.wait(tasks)
        if failed := next((each for each in after if each["status"] not in (*LIVE, "completed")), None):
            child["error"] = prompt("skipped", step=failed["task_id"])
            return self._announce(child, "skipped")
        if any(each["status"] in LIVE for each in after + ahead):  # held up by one that waits for a person
            return None
        async with self._slots:
            if self._fatal:
                return None
            child["started"] = time.time()
            self._announce(child, "running")
            try:
                await launch(child, after)
            except GraphInterrupt as asked:
                self.asks[child["id"]] = asked.args[0]
                return self._announce(child, "waiting")
            except Exception as error:
                self._fatal = self._fatal or error
                raise
        child["ended"] = time.time()
        return self._announce(child, child["status"])

    def _announce(self, child: Child, status: Status) -> None:
        child["status"] = status
        names = {"execution_id": child["id"], "route_id": child["route"], "task_id": child["task_id"]}
        self._emit("agent", **names, status=status, **({"after": child.get("after", [])} if status == "queued" else {}))

    def raise_fatal(self) -> None:
        if self._fatal:
            raise self._fatal

    async def settle(self, deadline: float, patient_with: type[BaseException] | tuple[()] = ()) -> bool:
        """Wait until each child has ended or waits for a person. False if the deadline came first."""
        timeout = max(deadline - asyncio.get_running_loop().time(), 0)
        if pending := [task for task in self._tasks.values() if not task.done()]:
            if not self._fatal:
                _, pending = await asyncio.wait(pending, timeout=timeout, return_when=asyncio.FIRST_EXCEPTION)  # type: ignore[assignment]
            if pending and isinstance(self._fatal, patient_with):
                await asyncio.wait(pending, timeout=timeout)
        self.raise_fatal()
        return not pending

    async def stop(self, ids: Iterable[str], error: str, status: Status = "stopped") -> None:
        """End those of them that have not ended. Their own children end with them."""
        children = [self.children[id] for id in ids if id in self.children and self.children[id]["status"] in LIVE]
        for child in children:
            child["error"], child["ended"] = error, time.time()
            self._announce(child, status)
        await self._cancel([self._tasks[child["id"]] for child in children], "stopped")

    def forget(self, ids: Iterable[str]) -> None:
        """They are reported, and the ledger has their results."""
        for id in ids:
            self.children.pop(id, None)
            self._tasks.pop(id, None)

    async def close(self) -> None:
        await self._cancel(list(self._tasks.values()), "closed")

    @staticmethod
    async def _cancel(tasks: list[asyncio.Task[None]], why: str) -> None:
        for task in tasks:
            task.cancel(why)
        await asyncio.gather(*tasks, return_exceptions=True)
