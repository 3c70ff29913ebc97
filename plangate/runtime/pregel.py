"""Every private name of LangGraph that plangate uses. tests/test_pregel.py tests each one."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, cast

from langchain_core.runnables import Runnable, RunnableConfig
from langgraph._internal._constants import NULL_TASK_ID, RESUME
from langgraph._internal._runnable import RunnableCallable
from langgraph.graph.message import _messages_delta_reducer
from langgraph.pregel._utils import is_xxh3_128_hexdigest

CHECKPOINTER = "__pregel_checkpointer"
READ = "__pregel_read"
REPLAY_STATE = "__pregel_replay_state"
RESUME_MAP = "__pregel_resume_map"
RESUMING = "__pregel_resuming"
SCRATCHPAD = "__pregel_scratchpad"
TASK_ID = "__pregel_task_id"
# Our own key. The prefix makes LangGraph keep it out of metadata, traces and debug streams.
SCOPE = "__pregel_plangate"

append_messages = _messages_delta_reducer


def configured(config: RunnableConfig, values: Mapping[str, Any]) -> RunnableConfig:
    return {**config, "configurable": {**config.get("configurable", {}), **values}}


def is_nested(config: RunnableConfig) -> bool:
    return TASK_ID in config.get("configurable", {})


def namespace(config: RunnableConfig) -> str:
    """The checkpoint namespace of the graph whose node was given this config."""
    return str(config["configurable"]["checkpoint_ns"]).rpartition("|")[0]


def location(config: RunnableConfig, ns: str, checkpoint_id: str | None = None) -> RunnableConfig:
    """The address of a checkpoint in this config's thread."""
    conf = config["configurable"]
    where = {"thread_id": str(conf.get("thread_id")), "checkpoint_ns": ns, CHECKPOINTER: conf.get(CHECKPOINTER)}
    return {"configurable": where | ({"checkpoint_id": checkpoint_id} if checkpoint_id else {})}


def detached(config: RunnableConfig, ns: str, *, resume: bool, checkpoint_id: str | None = None) -> RunnableConfig:
    """A node's config, fit for a subgraph that outlives the node and is known by its namespace alone.

    The scratchpad would number subgraphs by the order in which they start, and the replay state would
    rewind only the first of each name. With `resume`, input is used only if the namespace is empty.
    """
    conf = {key: value for key, value in config["configurable"].items() if key not in (SCRATCHPAD, REPLAY_STATE)}
    return {**config, "configurable": conf | {"checkpoint_ns": ns, "checkpoint_id": checkpoint_id, RESUMING: resume}}


def read_state(config: RunnableConfig, keys: list[str]) -> Any:
    """The state as a node would see it, for a task that was started by `Send`."""
    return config["configurable"][READ](keys, False)


def take_bare_answer(config: RunnableConfig) -> Any:
    """What an outer graph was resumed with, if it named no interrupt."""
    pad = config["configurable"].get(SCRATCHPAD)
    return pad.get_null_resume(True) if pad and config["configurable"].get(RESUMING) else None


async def erase_bare_answer(saver: Any, config: RunnableConfig) -> None:
    """The outer graph keeps it while its node is unfinished, and would give it to the next request too."""
    outermost = location(config, "", config["configurable"]["checkpoint_map"][""])
    await saver.aput_writes(outermost, [(RESUME, None)], NULL_TASK_ID)


def names_interrupts(answer: Any) -> bool:
    """Whether LangGraph takes this answer for a map from interrupt ids."""
    return isinstance(answer, dict) and bool(answer) and all(is_xxh3_128_hexdigest(str(key)) for key in answer)


def plain_node(run: Callable[..., Any], name: str) -> Runnable[Any, Any]:
    """A node whose source LangGraph doesn't search for subgraphs, which is most of the time that compiling takes."""
    return cast(Runnable[Any, Any], RunnableCallable(None, partial(run), name=name, trace=False))


async def on_database_thread(connection: Any, work: Callable[[Any], Any]) -> Any:
    """Call a function with an aiosqlite connection's own sqlite3 connection: one trip, however many statements."""
    return await connection._execute(work, connection._conn)


def edge(route: Callable[[Any], Any]) -> Runnable[Any, Any]:
    """A routing function that is neither traced nor sent to a thread, and still serves a sync `update_state`."""

    async def on_the_loop(state: Any) -> Any:
        return route(state)

    return cast(Runnable[Any, Any], RunnableCallable(route, on_the_loop, name=route.__name__, trace=False))
