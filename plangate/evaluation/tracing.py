"""Logs each case to LangSmith, as a trace that is tagged `passed` or `failed`."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict

from langsmith import Client, trace, tracing_context

from plangate.evaluation.cases import Case
from plangate.evaluation.run import Around, Result
from plangate.spec.errors import InputError
from plangate.spec.settings import environment


@contextmanager
def logged(project: str, warn: Callable[[str], None]) -> Iterator[Around]:
    known, errors = environment(), list[Exception]()
    if not (key := known.get("LANGSMITH_API_KEY")):
        raise InputError("To log to LangSmith, set LANGSMITH_API_KEY.")
    client = Client(known.get("LANGSMITH_ENDPOINT"), api_key=key, tracing_error_callback=errors.append)

    async def around(case: Case, run: Callable[[], Awaitable[Result]]) -> Result:
        inputs = case.model_dump(mode="json", exclude_defaults=True)
        with tracing_context(enabled=True, client=client, project_name=project):
            async with trace(case.name or case.question, inputs=inputs) as span:
                span.end(outputs=asdict(result := await run()))
                span.add_tags("passed" if result.passed else "failed")
        return result

    try:
        yield around
    finally:
        client.flush()
    if errors:
        warn(f"LangSmith did not take all the results: {str(errors[0]).replace(key, '[key]')[:300]}")
