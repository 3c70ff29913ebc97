"""Turns a plain function or a LangChain tool into a tool of the loop."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import orjson
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import get_async_callback_manager_for_config
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.config import get_config
from langgraph.prebuilt import InjectedState, InjectedStore, ToolRuntime
from langgraph.runtime import Runtime, get_runtime
from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo

from plangate.prompts import prompt
from plangate.runtime import threads
from plangate.runtime.calls import ToolCall
from plangate.runtime.role import Tool
from plangate.runtime.scope import is_watched
from plangate.spec.errors import ToolError, explain
from plangate.spec.tool import effect_of

Supply = Callable[[ToolCall], Any]


def as_tool(target: Any) -> Tool:
    return _from_langchain(target) if isinstance(target, BaseTool) else _from_function(target)


def _from_function(function: Callable[..., Any]) -> Tool:
    plain = function.func if isinstance(function, partial) else function
    name, hints = getattr(plain, "__name__", type(plain).__name__), _hints(function)
    supplied, fields = _supplies(hints), dict[str, Any]()
    for number, parameter in enumerate(inspect.signature(function).parameters.values()):
        bound = parameter.name in getattr(function, "keywords", ())
        if not (bound or parameter.name in supplied or parameter.kind.name.startswith("VAR_")):
            fields[f"field{number}"] = _field(parameter, hints.get(parameter.name, Any))
    model = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)

    async def run(call: ToolCall) -> str:
        parsed = parse(model, call.args)
        arguments = {str(field.alias): getattr(parsed, key) for key, field in model.model_fields.items()}
        arguments |= {key: supply(call) for key, supply in supplied.items()}
        return as_text(await threads.call(partial(function, **arguments)))

    schema = schema_of(model, name, inspect.getdoc(plain) or "")
    return Tool(name, schema, effect_of(function), partial(traced, run), partial(parse, model))


def _hints(function: Any) -> dict[str, Any]:
    plain: Any = function.func if isinstance(function, partial) else function
    return get_type_hints(plain if hasattr(plain, "__name__") else plain.__call__, include_extras=True)


def _field(parameter: inspect.Parameter, hint: Any) -> tuple[Any, Any]:
    """Under an alias, since a parameter may have a name that pydantic keeps for itself."""
    described = [Field(description=each) for each in getattr(hint, "__metadata__", ()) if isinstance(each, str)]
    default = ... if parameter.default is parameter.empty else parameter.default
    if isinstance(default, FieldInfo):
        return Annotated[hint, *described, default], Field(alias=parameter.name)
    return Annotated[hint, *described, None], Field(default, alias=parameter.name)


async def traced(run: Callable[[ToolCall], Any], call: ToolCall) -> Any:
    """Show the call to tracers and streams, as a LangChain tool does."""
    if not is_watched():
        return await run(call)
    span = await get_async_callback_manager_for_config(get_config()).on_tool_start(
        {"name": call.name}, str(call.args), name=call.name, inputs=call.args, tool_call_id=call.id
    )
    try:
        result = await run(call)
    except BaseException as error:
        await span.on_tool_error(ToolError(call.scope.session.build.models.redact(repr(error))))
        raise
    await span.on_tool_end(call.scope.session.build.models.redact(result))
    return result


def _from_langchain(tool: BaseTool) -> Tool:
    model = tool.tool_call_schema
    check: Callable[[Mapping[str, Any]], object] = partial(parse, model) if isinstance(model, type) else dict
    body = getattr(tool, "coroutine", None) or getattr(tool, "func", None) or tool._run
    is_async = inspect.iscoroutinefunction(body) or (body == tool._run and type(tool)._arun is not BaseTool._arun)
    supplied = _supplies(_hints(body))

    async def run(call: ToolCall) -> str:
        check(call.args)
        args = call.args | {key: supply(call) for key, supply in supplied.items() if supply is not _config}
        request = {"type": "tool_call", "id": call.id, "name": call.name, "args": args}
        result = await threads.call(tool.ainvoke if is_async else tool.invoke, request)
        if not isinstance(result, ToolMessage):
            return as_text(result)
        if result.status == "error":
            raise ToolError(result.text)
        with suppress(TypeError):  # a checkpoint holds plain data only
            call.artifact = orjson.loads(orjson.dumps(result.artifact, default=_plain))
        return str(result.text) or as_text(result.content or None)

    return Tool(tool.name, convert_to_openai_tool(tool), effect_of(tool), run, check)


def _supplies(hints: Mapping[str, Any]) -> dict[str, Supply]:
    """The parameters that the runtime fills in. The model never sees them."""
    return {name: supply for name, hint in hints.items() if name != "return" and (supply := _supply(hint))}


def _supply(hint: Any) -> Supply | None:
    for each in (hint, *get_args(hint)):
        kind = type(each) if isinstance(each, InjectedState | InjectedStore) else get_origin(each) or each
        if kind is InjectedState:
            field = getattr(each, "field", None)
            return lambda call: dict(call.scope.state)[field] if field else call.scope.state
        if isinstance(kind, type) and kind in _SUPPLIES:
            return _SUPPLIES[kind]
    return None


def _config(call: ToolCall) -> RunnableConfig:
    return get_config()


def _tool_runtime(call: ToolCall) -> ToolRuntime[Any, Any]:
    now = get_runtime()
    return ToolRuntime(call.scope.state, now.context, get_config(), now.stream_writer, call.id, now.store)


_SUPPLIES: dict[type, Supply] = {
    ToolCall: lambda call: call,
    ToolRuntime: _tool_runtime,
    Runtime: lambda call: get_runtime(),
    RunnableConfig: _config,
    InjectedStore: lambda call: get_runtime().store,
}


def schema_of(model: type[BaseModel], name: str, description: str) -> dict[str, Any]:
    parameters = convert_to_openai_tool(model)["function"]["parameters"]
    parameters.pop("additionalProperties", None)
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def parse(model: Any, args: Mapping[str, Any]) -> Any:
    try:
        return model.model_validate(args)
    except ValidationError as error:
        raise ToolError(prompt("bad_arguments", problems=explain(error))) from None


def as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="replace")
    try:
        return orjson.dumps(value, default=_plain, option=orjson.OPT_NON_STR_KEYS).decode()
    except TypeError:
        return str(value)


def _plain(value: Any) -> Any:
    return value.model_dump(mode="json") if isinstance(value, BaseModel) else str(value)
