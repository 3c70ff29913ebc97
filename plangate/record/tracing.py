"""With LangSmith tracing on, an agent's last verdict is attached to its run as feedback."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import get_async_callback_manager_for_config, merge_configs
from langchain_core.tracers import LangChainTracer

from plangate.spec.verdict import ValidationResult

_sender = ThreadPoolExecutor(1)  # no turn waits for LangSmith, though the end of the process does


def with_feedback(config: RunnableConfig) -> RunnableConfig:
    handlers = get_async_callback_manager_for_config(config).handlers
    tracer = next((each for each in handlers if isinstance(each, LangChainTracer)), None)
    return merge_configs(config, {"callbacks": [_Feedback(tracer)]}) if tracer else config


class _Feedback(BaseCallbackHandler):
    run_inline = True

    def __init__(self, tracer: LangChainTracer) -> None:
        self.tracer = tracer
        self.verdicts: dict[UUID | None, ValidationResult] = {}  # by the graph run whose node gave it

    def on_chain_end(self, outputs: Any, *, run_id: UUID, parent_run_id: UUID | None = None, **_: Any) -> None:
        if verdict := self.verdicts.pop(run_id, None):
            _sender.submit(_send, self.tracer.client, self.tracer.project_name, run_id, verdict)
        elif isinstance(outputs, dict) and isinstance(verdict := outputs.get("validation"), ValidationResult):
            self.verdicts[parent_run_id] = verdict


def _send(client: Any, project: str | None, run_id: UUID, verdict: ValidationResult) -> None:
    said = {"score": verdict.approved, "value": verdict.failure_kind, "comment": verdict.feedback}
    try:
        client.create_feedback(run_id, "approved", **said, session_id=_id_of(client, project), stop_after_attempt=4)
    except Exception as error:
        logging.getLogger("plangate").warning("LangSmith did not take a verdict: %s", error)


@lru_cache(32)
def _id_of(client: Any, project: str | None) -> Any:
    return client.create_project(project, upsert=True).id  # its first runs may still be on their way
