"""Between blocking code and the event loop, in both directions."""

import asyncio
import contextvars
import inspect
import queue
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from functools import cache
from typing import Any, TypeVar

import anyio

from plangate.spec.errors import InputError

T = TypeVar("T")


async def in_thread(function: Callable[..., T], *args: Any) -> T:
    """Run users' blocking code. It never queues behind other such code, and never holds up a cancellation."""
    return await anyio.to_thread.run_sync(function, *args, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))


async def call(function: Callable[..., Any], *args: Any) -> Any:
    """Call a user's function, sync or async."""
    result = function(*args) if inspect.iscoroutinefunction(function) else await in_thread(function, *args)
    return await result if inspect.isawaitable(result) else result


@cache
def background_loop() -> asyncio.AbstractEventLoop:
    """One for the process, so that sync calls keep their connections."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="plangate", daemon=True).start()
    return loop


def iterate(stream: AsyncGenerator[T], loop: asyncio.AbstractEventLoop) -> Iterator[T]:
    """Drive a stream on another thread's loop. Leaving early cancels it, and waits for it to clean up."""
    if loop is asyncio._get_running_loop():
        raise InputError("A blocking call from an async tool would wait for itself. Use `await graph.ainvoke(...)`.")
    items: queue.SimpleQueue[tuple[T] | None] = queue.SimpleQueue()
    ended, context = threading.Event(), contextvars.copy_context()

    async def pump() -> None:
        async with aclosing(stream):
            async for item in stream:
                items.put((item,))

    def end(_: object) -> None:
        items.put(None)
        ended.set()

    async def start() -> asyncio.Task[None]:
        task = asyncio.create_task(pump(), context=context)
        task.add_done_callback(end)
        return task

    task = asyncio.run_coroutine_threadsafe(start(), loop).result()
    try:
        while item := items.get():
            yield item[0]
    finally:
        loop.call_soon_threadsafe(task.cancel)
        ended.wait()
    task.result()
