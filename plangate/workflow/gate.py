"""Runs a gate on a step's files, and says how it went."""

import asyncio

from plangate.runtime.scope import Scope
from plangate.spec.plan import Schema
from plangate.validation.gates import check_gate
from plangate.workflow.logs import save, when
from plangate.workflow.site import Site


async def failures(scope: Scope, site: Site, schema: Schema) -> str:
    """Every problem, one to a line."""
    found = await asyncio.to_thread(check_gate, schema, site.locate, site.rows, site.is_fresh)
    event = site.labels | {
        "is_nested_execution": site.parent is not None,
        "overall_pass": not found.problems,
        "total_checks": found.total_checks,
        "passed_checks": found.total_checks - len(found.problems),
        "failed_checks": len(found.problems),
        "files_checked": found.files_checked,
        "errors": found.problems,
        "workspace_path": str(site.plan.root),
    }
    await asyncio.to_thread(save, site.logs / "pre_validation.json", event | {"timestamp": when()})
    scope.emit("pre_validation_completed", **event)
    return "\n".join(f"- {problem}" for problem in found.problems)
