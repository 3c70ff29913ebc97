"""The one way to call a model, and the decorators around it."""

import asyncio
import random
import time
from collections.abc import Mapping, Sequence
from typing import Any, cast

from langchain_core.exceptions import ContextOverflowError, ModelAuthenticationError, ModelNotFoundError
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage
from langchain_core.runnables import RunnableConfig
from langchain_openai.chat_models.base import BaseChatOpenAI
from langgraph.constants import TAG_NOSTREAM

from plangate.models.endpoint import AFFINITY
from plangate.models.errors import SetupError, TooLongError, TransientError
from plangate.record.recorder import ModelCalled
from plangate.runtime.budget import within_cap
from plangate.runtime.calls import ModelCall, Proceed, Purpose, decorated
from plangate.runtime.scope import Scope, is_watched
from plangate.spec.errors import ProviderError

LONGEST_WAIT = 120
AGENTS = {"critic": "critic", "suggestions": "suggester", "summary": "summariser"}


async def call_model(
    scope: Scope,
    purpose: Purpose,
    model: Any,
    system: str,
    messages: Sequence[BaseMessage],
    tools: Sequence[Mapping[str, Any]] = (),
) -> AIMessage:
    session = scope.session
    call = ModelCall(
        AGENTS.get(purpose, scope.role.name), purpose, model, system, messages, tools, session.context, scope
    )
    decorators = (*session.build.around_model, _pinned, _retried, within_cap, _recorded)
    return cast(AIMessage, await decorated(_send, decorators)(call))


async def _pinned(call: ModelCall, proceed: Proceed) -> Any:
    call.headers[AFFINITY] = call.scope.session.affinity
    return await proceed(call)


async def _retried(call: ModelCall, proceed: Proceed) -> Any:
    return await retrying(call.scope, lambda: proceed(call))


async def retrying(scope: Scope, attempt: Any) -> Any:
    """The only retries there are. A user's own chat model raises no TransientError, and keeps its own."""
    settings, failures = scope.settings, 0
    while True:
        try:
            return await attempt()
        except TransientError as error:
            if error.wait and error.wait > LONGEST_WAIT:
                raise ProviderError(f"{error} It asks for a pause of {error.wait:.0f} s.") from None
            if failures == settings.max_retries:
                raise
            backoff = min(settings.retry_delay * 2**failures, 30) * random.uniform(0.5, 1)
            failures += 1
            await asyncio.sleep(max(error.wait or 0, backoff))


async def _recorded(call: ModelCall, proceed: Proceed) -> Any:
    scope, started, reply, problem = call.scope, time.time(), None, None
    try:
        return (reply := await proceed(call))
    except BaseException as error:
        problem = scope.session.build.models.redact(str(error)) if isinstance(error, Exception) else "cancelled"
        raise
    finally:
        usage = (reply and reply.usage_metadata) or {}
        scope.session.build.recorder.model_call(
            ModelCalled(
                run_id=scope.id,
                root_id=scope.session.id,
                agent=call.agent,
                purpose=call.purpose,
                conversation=scope.conversation + ("" if call.purpose == "agent" else f"/{call.purpose}"),
                model=call.model_name,
                system=call.system,
                tools=call.tools,
                messages=call.messages,
                reply=reply,
                error=problem,
                input_tokens=usage.get("input_tokens"),
                output_tokens=usage.get("output_tokens"),
                cached_tokens=usage.get("input_token_details", {}).get("cache_read"),
                started=started,
                ended=time.time(),
            )
        )
        if reply is not None:
            bill(scope, usage)


def bill(scope: Scope, usage: Mapping[str, Any]) -> None:
    sent, received = usage.get("input_tokens", 0), usage.get("output_tokens", 0)
    scope.unbilled.append(
        {
            "input_tokens": sent,
            "cached_tokens": usage.get("input_token_details", {}).get("cache_read") or 0,
            "output_tokens": received,
            "total_tokens": sent + received,
            "model_calls": 1,
            "unreported_calls": int(not usage),
        }
    )


async def _send(call: ModelCall) -> Any:
    build, ours = call.scope.session.build, call.purpose == "agent"
    # Providers take one system message, so any that the caller sent goes as the user's.
    said = [HumanMessage(each.content) if each.type == "system" else each for each in call.messages]
    messages = [SystemMessage(call.system), *said]
    config: RunnableConfig = {"run_name": call.agent, "metadata": {"plangate_agent": call.agent}}
    config["metadata"]["plangate_run"] = call.scope.id
    config["tags"] = [] if ours else [TAG_NOSTREAM]
    if isinstance(call.model, str):
        effort = "low" if call.purpose == "critic" else "on" if ours and build.settings.thinking else "off"
        endpoint = build.models[call.model]
        options: Any = {"tools": call.tools, "effort": effort, "extra_headers": call.headers}
        if is_watched():
            return await endpoint.ainvoke(messages, config, **options)
        return await endpoint.reply(messages, **options)
    try:
        model = call.model.bind_tools(call.tools) if call.tools else call.model
    except NotImplementedError:
        raise SetupError(f"The model of {call.agent!r} can't call tools: it must implement bind_tools.") from None
    headers = {"extra_headers": call.headers} if isinstance(getattr(model, "bound", model), BaseChatOpenAI) else {}
    try:
        return await model.ainvoke(messages, config, **headers)
    except ContextOverflowError as error:
        raise TooLongError(build.models.redact(str(error))) from None
    except (ModelAuthenticationError, ModelNotFoundError) as error:
        raise SetupError(f"The model of {call.agent!r} refused: {build.models.redact(str(error))}") from None
