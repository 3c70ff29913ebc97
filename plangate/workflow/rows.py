"""The rows of a foreach. They are kept with the logs, since the turns may change the table. All of it blocks."""

from collections import Counter
from typing import Any
from urllib.parse import quote

from plangate.spec.errors import StepError, ToolError
from plangate.spec.plan import Foreach
from plangate.spec.plan.text import printed
from plangate.workflow.logs import load, save
from plangate.workflow.site import Site

Rows = list[dict[str, Any]]


def rows_of(site: Site, item: Foreach, done: int, failed: bool) -> Rows:
    """All its rows, of which the first `done` have had their turn."""
    path = site.logs / f"rows-{quote(item.id, safe='')[-200:]}.json"
    kept = load(path) or {"source_sql": None, "rows": []}
    same_query, rows = kept["source_sql"] == item.source_sql, list(kept["rows"])
    if same_query and not failed:
        return rows
    try:
        found = site.rows(item.source_sql)
    except ToolError as error:
        if same_query:  # the turns may have dropped the table
            return rows
        raise StepError(f"the query of its item {item.id!r} failed: {error}") from None
    fresh = [{key: printed(each) if isinstance(each, bytes) else each for key, each in row.items()} for row in found]
    rows = _mended(rows, fresh, done, same_query)
    save(path, {"source_sql": item.source_sql, "rows": rows})
    return rows


def _mended(kept: Rows, fresh: Rows, done: int, same_query: bool) -> Rows:
    """The rows to go on with after a person mended the table or the query. A row is known by its first column."""

    def key(row: dict[str, Any]) -> Any:
        return next(iter(row.items()))

    if same_query:
        counts = Counter(map(key, kept + fresh))
        known = {key(row): row for row in fresh if counts[key(row)] == 2} if len({*map(key, kept)}) == len(kept) else {}
        return kept[:done] + [known.get(key(row), row) for row in kept[done:]]
    finished, rows = Counter(map(key, kept[:done])), kept[:done]
    for row in fresh:
        finished[key(row)] -= 1
        rows += [row] if finished[key(row)] < 0 else []
    return rows
