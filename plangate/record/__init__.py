"""What runs did: the recorder's interface, and its store."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from plangate.record.recorder import Recorder


def open_recorder(home: Path, database_url: str | None = None) -> "Recorder":
    """The recorder that writes to SQLite under `home`, or to Postgres. Nothing is opened until it has work."""
    from plangate.record.writer import recorder_for

    return recorder_for(database_url or Path(home))
