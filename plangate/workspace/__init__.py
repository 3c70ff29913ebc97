"""Files, SQLite stores and commands behind the folder guard, and snapshots that undo what they did."""

from plangate.workspace.commands import Finished
from plangate.workspace.disk import replace_file
from plangate.workspace.snapshot_store import SnapshotInfo, list_snapshots
from plangate.workspace.snapshots import Change, Snapshots
from plangate.workspace.sql import read_rows
from plangate.workspace.workspace import Workspace

__all__ = [
    "Change",
    "Finished",
    "SnapshotInfo",
    "Snapshots",
    "Workspace",
    "list_snapshots",
    "read_rows",
    "replace_file",
]
