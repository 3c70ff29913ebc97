"""A scripted LangChain chat model."""

import json
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, convert_to_openai_messages
from langchain_core.messages.tool import default_tool_parser, tool_call_chunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic import PrivateAttr

from plangate.spec.errors import ProviderError
from plangate.testing import wire
from plangate.testing.request import Json, Request, tokens
from plangate.testing.script import Player, Script
from plangate.testing.steps import POLL_SECONDS, Fault, Reply


class ScriptedModel(BaseChatModel):
    """Answers as the script says, with no HTTP. Any `Fault` is raised as a `ProviderError`."""

    _player: Player = PrivateAttr()
    _requests: list[Request] = PrivateAttr(default_factory=list)

    def __init__(self, script: Script, **fields: Any) -> None:
        super().__init__(**fields)
        self._player = Player(script)

    @property
    def requests(self) -> list[Request]:
        return self._requests

    def assert_done(self) -> None:
        """Raise `ScriptError` if a request had no step, a step raised, or steps are left."""
        self._player.assert_done()

    def bind_tools(self, tools: Sequence[Any], **kwargs: Any) -> Runnable[LanguageModelInput, AIMessage]:
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **kwargs)

    @property
    def _llm_type(self) -> str:
        return "scripted"

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: Any = None,
        run_manager: Any = None,
        **kw: Any,
    ) -> ChatResult:
        return _result(*self._wait(messages, kw))

    async def _agenerate(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kw: Any
    ) -> ChatResult:
        request, reply = self._answer(messages, kw)
        await reply.hold()
        return _result(request, reply)

    def _stream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kw: Any
    ) -> Iterator[ChatGenerationChunk]:
        return _chunks(*self._wait(messages, kw))

    async def _astream(
        self, messages: list[BaseMessage], stop: Any = None, run_manager: Any = None, **kw: Any
    ) -> AsyncIterator[ChatGenerationChunk]:
        request, reply = self._answer(messages, kw)
        await reply.hold()
        for chunk in _chunks(request, reply):
            yield chunk

    def _answer(self, messages: list[BaseMessage], options: Json) -> tuple[Request, Reply]:
        body = {"model": "scripted", "messages": convert_to_openai_messages(messages), **options}
        raw = json.dumps(body, default=str).encode()
        self._requests.append(request := Request(raw, prompt_tokens=tokens(len(raw))))
        answer = self._player.answer(request)
        if isinstance(answer, Fault):
            raise ProviderError(f"The scripted model failed ({answer.kind}): {answer.message}")
        return request, answer

    def _wait(self, messages: list[BaseMessage], options: Json) -> tuple[Request, Reply]:
        request, reply = self._answer(messages, options)
        while reply.when and not reply.when():
            time.sleep(POLL_SECONDS)
        time.sleep(reply.delay)
        return request, reply


def _result(request: Request, reply: Reply) -> ChatResult:
    extra = {key: value for key, value in wire.message(reply).items() if key not in ("role", "content")}
    valid, invalid = default_tool_parser(extra.pop("tool_calls", []))
    message = AIMessage(
        reply.text, tool_calls=valid, invalid_tool_calls=invalid, additional_kwargs=extra, **_ending(request, reply)
    )
    return ChatResult(generations=[ChatGeneration(message=message)])


def _chunks(request: Request, reply: Reply) -> Iterator[ChatGenerationChunk]:
    for _, delta in wire.deltas(reply):
        calls = [
            tool_call_chunk(
                name=each["function"].get("name"),
                args=each["function"]["arguments"],
                id=each.get("id"),
                index=each["index"],
            )
            for each in delta.pop("tool_calls", [])
        ]
        text = delta.pop("content", "")
        yield ChatGenerationChunk(message=AIMessageChunk(content=text, tool_call_chunks=calls, additional_kwargs=delta))
    yield ChatGenerationChunk(message=AIMessageChunk(content="", chunk_position="last", **_ending(request, reply)))


def _ending(request: Request, reply: Reply) -> Json:
    request.ended, request.completion_tokens = time.monotonic(), wire.completion_tokens(reply)
    ending: Json = {"response_metadata": {"finish_reason": reply.finish, "model_name": "scripted"}}
    if used := wire.usage(request, reply, request.completion_tokens):
        read, made = used["prompt_tokens"], used["completion_tokens"]
        ending["usage_metadata"] = {"input_tokens": read, "output_tokens": made, "total_tokens": read + made}
    return ending
