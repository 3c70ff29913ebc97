"""Which process ran a run, so that one which was killed is not shown as running."""

import os
import socket
from pathlib import Path


def this_process() -> tuple[str, int]:
    ids = Path("/proc/self/ns/pid")  # two containers can have one host name, and not see each other's processes
    return f"{socket.gethostname()} {ids.readlink() if ids.exists() else ''}", os.getpid()


def is_gone(machine: str, pid: int) -> bool:
    """False where that can't be told, as for another machine's process."""
    try:
        if machine == this_process()[0]:
            os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
