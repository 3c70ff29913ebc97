"""The one client for OpenAI-compatible endpoints."""

import asyncio
import re
from base64 import b64encode
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import aiohttp
import httpx2
import orjson
from langchain_core.callbacks import AsyncCallbackManagerForLLMRun
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_openai.chat_models.base import BaseChatOpenAI
from pydantic import Field

from plangate.models import transport
from plangate.models.errors import SetupError, TransientError, failure
from plangate.models.providers import FAILED_FINISHES, PROVIDERS, UNKNOWN_FIELD, Effort, Provider
from plangate.models.wire import Assembly, clean, encoded

T = TypeVar("T")
AFFINITY = "X-Model-Affinity"


@dataclass
class _Refusal(Exception):
    status: int | None  # an error inside a stream has none
    said: str
    headers: Any


class Endpoint(BaseChatOpenAI):
    """Always streams, so that a stall is told from a long reply. It never retries a failure: a decorator does."""

    provider: Provider = Field(exclude=True)
    openai_api_base: str | None = Field(default=None, alias="base_url", repr=False)  # it may hold a password
    redact: Callable[[str, int], str] = Field(exclude=True, repr=False)
    key_setting: str
    missing_key: str | None = None  # raised at the first call, so that a graph can be drawn without a key
    patience: float
    refused: set[tuple[str, str]] = Field(default_factory=set, exclude=True)

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **options: Any,
    ) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=await self.reply(messages, run_manager, **options))])

    async def reply(self, messages: list[BaseMessage], listener: Any = None, **options: Any) -> BaseMessage:
        return await self._translating(self._complete(messages, listener, **options))

    async def embed(self, texts: list[str], headers: Mapping[str, str]) -> list[list[float]]:
        async def post() -> list[list[float]]:
            body = {"model": self.model_name, "input": texts, "encoding_format": "float"}
            async with asyncio.timeout(self.patience), self._post("embeddings", body, headers) as response:
                rows = orjson.loads(await response.aread())["data"]
            return [row["embedding"] for row in sorted(rows, key=lambda row: row.get("index", 0))]

        return await self._translating(post())

    async def _complete(
        self,
        messages: list[BaseMessage],
        listener: AsyncCallbackManagerForLLMRun | None,
        tools: Sequence[Mapping[str, Any]] = (),
        effort: Effort = "off",
        extra_headers: Mapping[str, str] | None = None,
    ) -> BaseMessage:
        provider, headers = self.provider, dict(extra_headers or {})
        reasoning = "sent" if provider.reasoning == "always" and effort == "off" else provider.reasoning
        body: dict[str, Any] = {"model": self.model_name, "stream": True}
        body |= {"tools": tools} if tools else {}
        body |= {provider.max_tokens: self.max_tokens} if self.max_tokens else {}
        body["messages"] = [encoded(message, reasoning) for message in messages]
        optional = {"stream_options": {"include_usage": True}, **provider.thinking[effort]}
        if AFFINITY in headers:
            optional |= {provider.pin_field: headers[AFFINITY]} if provider.pin_field else {}
            headers |= {provider.pin_header: headers[AFFINITY]} if provider.pin_header else {}
        while True:
            extras = {name: value for name, value in optional.items() if (effort, name) not in self.refused}
            try:
                return await self._stream_reply(body | extras, headers, listener)
            except _Refusal as error:
                if error.status not in (400, 422):
                    raise
                # A server that doesn't know one of our optional fields gets the request without it, from now on.
                named = [name for name in extras if re.search(rf"\b{name}\b(?! mode)", error.said)]
                if not (unwanted := named or (list(extras) if UNKNOWN_FIELD.search(error.said) else [])):
                    raise
                self.refused.update((effort, name) for name in unwanted)

    async def _stream_reply(
        self, body: Mapping[str, Any], headers: Mapping[str, str], listener: AsyncCallbackManagerForLLMRun | None
    ) -> BaseMessage:
        reply, clock = Assembly(), asyncio.get_running_loop().time
        # Keep-alive comments would hold off a read timeout for ever, so the clock runs between chunks.
        async with (
            asyncio.timeout(self.patience) as silence,
            self._post("chat/completions", body, headers) as response,
            aclosing(transport.chunks(response)) as arrivals,
        ):
            async for chunks in arrivals:
                silence.reschedule(clock() + self.patience)
                for chunk in chunks:
                    if error := chunk.get("error"):
                        raise _Refusal(None, str(error), {})
                    text, thought = reply.add(chunk)
                    if listener and listener.handlers and (text or thought):
                        await _tell(listener, clean(text), clean(thought))
        if (finish := reply.metadata.get("finish_reason")) is None or finish in FAILED_FINISHES:
            raise failure(None, f"the reply ended early ({finish or 'no finish_reason'})", {}, self.shown_url, "")
        return reply.message()

    @asynccontextmanager
    async def _post(self, path: str, body: Any, headers: Mapping[str, str]) -> AsyncIterator[httpx2.Response]:
        """Sent on the SDK's HTTP client. Its own request path would add a tenth to the CPU of a whole model call."""
        if self.missing_key:
            raise SetupError(self.missing_key)
        url, own = self._addressing[path]
        request = httpx2.Request("POST", url, headers={**own, **headers}, content=orjson.dumps(body))
        async with aclosing(await (await transport.pool()).send(request, stream=True)) as response:
            if response.is_error:
                await response.aread()
                raise _Refusal(response.status_code, response.text, response.headers)
            yield response

    @cached_property
    def _addressing(self) -> dict[str, tuple[httpx2.URL, dict[str, str]]]:
        sdk, base = self.root_async_client, httpx2.URL(self.openai_api_base or "")
        headers = {"Content-Type": "application/json", "User-Agent": sdk.user_agent}
        if self.provider is PROVIDERS["openai"]:  # the SDK fills some in from OPENAI_* variables
            headers |= {name: value for name, value in sdk.default_headers.items() if isinstance(value, str)}
        login = b64encode(f"{base.username}:{base.password}".encode()).decode()
        headers["Authorization"] = f"Basic {login}" if base.userinfo else f"Bearer {sdk.api_key}"
        return {
            path: (base.copy_with(userinfo=b"", path=f"{base.path.rstrip('/')}/{path}"), headers)
            for path in ("chat/completions", "embeddings")
        }

    async def _translating(self, request: Awaitable[T]) -> T:
        """Errors leave here with no cause attached, since a cause may quote the key."""
        url = self.shown_url
        try:
            return await request
        except TimeoutError:
            problem = f"{url} timed out: silent for {self.patience:g} s.\nCheck the server, or raise PLANGATE_TIMEOUT."
        except (httpx2.HTTPError, aiohttp.ClientError, OSError):
            problem = f"Could not reach {url}.\nStart the server there, or set PLANGATE_BASE_URL to where it runs."
        except _Refusal as error:
            raise failure(error.status, self.redact(error.said, 5), error.headers, url, self.key_setting) from None
        except (ValueError, LookupError, AttributeError):
            problem = f"{url} sent something that is no chat completion.\nCheck PLANGATE_BASE_URL."
        raise TransientError(problem)

    @property
    def shown_url(self) -> str:
        return re.sub(r"(?<=//)[^/]*@|\?.*", "", self.openai_api_base or "")


async def _tell(listener: AsyncCallbackManagerForLLMRun, text: str, thought: str) -> None:
    # The id is the one that LangChain gives the whole reply, so that streams don't show it twice.
    extra = {"reasoning_content": thought} if thought else {}
    chunk = AIMessageChunk(content=text, additional_kwargs=extra, id=reply_id(listener))
    await listener.on_llm_new_token(text, chunk=ChatGenerationChunk(message=chunk))


def reply_id(listener: AsyncCallbackManagerForLLMRun) -> str:
    return f"lc_run--{listener.run_id}-0"
