"""With LangSmith tracing on, an agent's last verdict is attached to its run as feedback."""

from typing import Any
from uuid import UUID

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables import RunnableConfig
from langchain_core.runnables.config import get_async_callback_manager_for_config, merge_configs
from langchain_core.tracers import LangChainTracer

from plangate.spec.verdict import ValidationResult


def with_feedback(config: RunnableConfig) -> RunnableConfig:
    handlers = get_async_callback_manager_for_config(config).handlers
    tracer = next((each for each in handlers if isinstance(each, LangChainTracer)), None)
    return merge_configs(config, {"callbacks": [_Feedback(tracer)]}) if tracer else config


class _Feedback(BaseCallbackHandler):
    run_inline = True

    def __init__(self, tracer: LangChainTracer) -> None:
        self.tracer = tracer
        self.trace: UUID | None = None
        self.verdicts: dict[UUID | None, ValidationResult] = {}  # by the graph run whose node gave it

    def on_chain_start(self, *_: Any, run_id: UUID, parent_run_id: UUID | None = None, **__: Any) -> None:
        if self.trace is None:
            self.trace = self.tracer.order_map.get(parent_run_id or run_id, [run_id])[0]

    def on_chain_end(self, outputs: Any, *, run_id: UUID, parent_run_id: UUID | None = None, **_: Any) -> None:
        if verdict := self.verdicts.pop(run_id, None):
            # Given a trace, the client queues it behind the runs and doesn't block.
            self.tracer.client.create_feedback(
                run_id,
                "approved",
                trace_id=self.trace,
                score=verdict.approved,
                value=verdict.failure_kind,
                comment=verdict.feedback,
            )
        elif isinstance(outputs, dict) and isinstance(verdict := outputs.get("validation"), ValidationResult):
            self.verdicts[parent_run_id] = verdict
