"""Snapshots, as ordinary tools."""

from plangate.runtime import threads
from plangate.runtime.calls import ToolCall
from plangate.runtime.writes import take_snapshot
from plangate.spec.errors import ToolError
from plangate.spec.tool import tool


async def snapshot(call: ToolCall, label: str = "") -> dict[str, str]:
    """Save the present state, so that `recover` can bring it back."""
    return {"snapshot_id": await take_snapshot(call.scope, label or f"asked for by {call.agent}")}


@tool(effect="destructive")
async def recover(call: ToolCall, snapshot_id: str) -> str:
    """Undo all changes since a snapshot."""
    snapshotters = await call.scope.job.snapshotters(call.scope)
    ids = snapshot_id.split("+", len(snapshotters) - 1)
    if len(ids) != len(snapshotters):
        raise ToolError(f"{snapshot_id!r} is no snapshot's id. Give it as `snapshot` returned it.")
    undo = await take_snapshot(call.scope, f"before recovering {snapshot_id}")
    for snapshotter, id in zip(snapshotters, ids, strict=True):
        await threads.call(snapshotter.restore, id)
    return f"Recovered {snapshot_id}. The snapshot {undo} undoes this."


SNAPSHOTS = (snapshot, recover)
