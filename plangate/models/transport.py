"""Connections, and the chunks of a streamed reply."""

import asyncio
import json
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import Any
from weakref import WeakKeyDictionary

import httpx2
import openai
import orjson

LAST_BYTES = 0.5  # seconds to wait for the end of a response after its last chunk, so that its connection can be kept
_pools: WeakKeyDictionary[asyncio.AbstractEventLoop, tuple[Any, AsyncGenerator[Any]]] = WeakKeyDictionary()


async def pool() -> Any:
    """This event loop's connections. They die with the loop that made them, so no two loops share any."""
    loop = asyncio.get_running_loop()

    async def owner() -> AsyncGenerator[Any]:  # a loop closes its open generators when it shuts down
        try:
            async with openai.DefaultAioHttpClient() as client:
                yield client
        finally:
            _pools.pop(loop, None)

    if loop not in _pools:
        generator = owner()
        _pools[loop] = await anext(generator), generator
    return _pools[loop][0]


async def chunks(response: httpx2.Response) -> AsyncGenerator[list[Any]]:
    """As many at a time as have come. The SDK's own reader takes three times the CPU."""
    rest = b""
    async with aclosing(response.aiter_bytes()) as arrivals:
        async for arrived in arrivals:
            if (rest := rest + arrived).lstrip().startswith(b"{"):  # a server that can't stream sends one JSON body
                continue
            *lines, rest = rest.split(b"\n")
            texts = [line[5:].strip() for line in lines if line.startswith(b"data:")]
            if found := [_parsed(text) for text in texts if text not in (b"", b"[DONE]")]:
                yield found
            if b"[DONE]" in texts:
                with suppress(Exception):
                    async with asyncio.timeout(LAST_BYTES):
                        await anext(arrivals)
                return
    if rest.lstrip().startswith(b"{"):
        yield [_parsed(rest)]


def _parsed(text: bytes) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:  # it refuses half of a surrogate pair, whose other half is in the next chunk
        return json.loads(text)
