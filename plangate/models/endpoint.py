"""The one client for OpenAI-compatible endpoints."""

import asyncio
import re
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import openai
import orjson
from langchain_core.callbacks import AsyncCallbackManagerForLLMRun
from langchain_core.messages import AIMessageChunk, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_openai.chat_models.base import BaseChatOpenAI
from pydantic import Field

from plangate.models.errors import SetupError, TransientError, failure
from plangate.models.providers import FAILED_FINISHES, PROVIDERS, UNKNOWN_FIELD, Effort, Provider
from plangate.models.wire import Assembly, clean, to_wire

T = TypeVar("T")
AFFINITY = "X-Model-Affinity"
_pools: WeakKeyDictionary[asyncio.AbstractEventLoop, tuple[Any, AsyncGenerator[Any]]] = WeakKeyDictionary()


async def _pool() -> Any:
    """This event loop's connections. They die with the loop that made them, so no two loops share any."""
    loop = asyncio.get_running_loop()

    async def owner() -> AsyncGenerator[Any]:  # a loop closes its open generators when it shuts down
        try:
            async with openai.DefaultAsyncHttpxClient() as client:
                yield client
        finally:
            _pools.pop(loop, None)

    if loop not in _pools:
        generator = owner()
        _pools[loop] = await anext(generator), generator
    return _pools[loop][0]


class Endpoint(BaseChatOpenAI):
    """Always streams, so that a stall is told from a long reply. It never retries a failure: a decorator does."""

    provider: Provider = Field(exclude=True)
    openai_api_base: str | None = Field(default=None, alias="base_url", repr=False)  # it may hold a password
    redact: Callable[[str, int], str] = Field(exclude=True, repr=False)
    key_setting: str
    missing_key: str | None = None  # raised at the first call, so that a graph can be drawn without a key
    patience: float
    refused: set[tuple[str, str]] = Field(default_factory=set, exclude=True)
    clients: dict[Any, openai.AsyncOpenAI] = Field(default_factory=dict, exclude=True, repr=False)

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **options: Any,
    ) -> ChatResult:
        reply = await self._translating(self._complete(messages, run_manager, **options))
        return ChatResult(generations=[ChatGeneration(message=reply)])

    async def embed(self, texts: list[str], headers: Mapping[str, str]) -> list[list[float]]:
        async def post() -> Any:
            body = {"model": self.model_name, "input": texts, "encoding_format": "float"}
            client = await self._client()
            return await client.post("/embeddings", cast_to=object, body=body, options={"headers": headers})

        rows = (await self._translating(post()))["data"]
        return [row["embedding"] for row in sorted(rows, key=lambda row: row["index"])]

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
        body["messages"] = [to_wire(message, reasoning) for message in messages]
        optional = {"stream_options": {"include_usage": True}, **provider.thinking[effort]}
        if AFFINITY in headers:
            optional |= {provider.pin_field: headers[AFFINITY]} if provider.pin_field else {}
            headers |= {provider.pin_header: headers[AFFINITY]} if provider.pin_header else {}
        while True:
            extras = {name: value for name, value in optional.items() if (effort, name) not in self.refused}
            try:
                return await self._stream_reply(body | extras, headers, listener)
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                # A server that doesn't know one of our optional fields gets the request without it, from now on.
                named = [name for name in extras if re.search(rf"\b{name}\b(?! mode)", error.message)]
                if not (unwanted := named or (list(extras) if UNKNOWN_FIELD.search(error.message) else [])):
                    raise
                self.refused.update((effort, name) for name in unwanted)

    async def _stream_reply(
        self, body: Mapping[str, Any], headers: Mapping[str, str], listener: AsyncCallbackManagerForLLMRun | None
    ) -> BaseMessage:
        client, reply, clock = await self._client(), Assembly(), asyncio.get_running_loop().time
        # Keep-alive comments would hold off a read timeout for ever, so the clock runs between chunks.
        async with asyncio.timeout(self.patience) as silence:
            stream = await client.post(
                "/chat/completions",
                cast_to=object,
                content=orjson.dumps(body),
                options={"headers": headers},
                stream=True,
                stream_cls=openai.AsyncStream[Any],
            )
            async with stream:
                async for chunk in stream:
                    silence.reschedule(clock() + self.patience)
                    text, thought = reply.add(chunk)
                    if listener and listener.handlers and (text or thought):
                        await _tell(listener, clean(text), clean(thought))
        if (finish := reply.metadata.get("finish_reason")) is None or finish in FAILED_FINISHES:
            raise failure(None, f"the reply ended early ({finish or 'no finish_reason'})", {}, self.shown_url, "")
        return reply.message()

    async def _client(self) -> openai.AsyncOpenAI:
        if self.missing_key:
            raise SetupError(self.missing_key)
        if (client := self.clients.get(pool := await _pool())) is None:
            client = self.root_async_client.with_options(http_client=pool)
            if self.provider is not PROVIDERS["openai"]:  # the SDK fills these in from OPENAI_* variables
                client.organization, client.project, client._custom_headers = None, None, {}
            self.clients = {each: kept for each, kept in self.clients.items() if not each.is_closed} | {pool: client}
        return client

    async def _translating(self, request: Awaitable[T]) -> T:
        """Errors leave here with no cause attached, since a cause may quote the key."""
        url = self.shown_url
        try:
            return await request
        except (TimeoutError, openai.APITimeoutError):
            problem = f"{url} timed out: silent for {self.patience:g} s.\nCheck the server, or raise PLANGATE_TIMEOUT."
        except openai.APIConnectionError:
            problem = f"Could not reach {url}.\nStart the server there, or set PLANGATE_BASE_URL to where it runs."
        except openai.APIError as error:
            said = self.redact(str(error.body or error.message), 5)
            status, headers = getattr(error, "status_code", None), getattr(error, "response", None)
            raise failure(status, said, headers.headers if headers else {}, url, self.key_setting) from None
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
