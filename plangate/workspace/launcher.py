"""A small process that starts one command in the sandbox, and outlives it to end whatever it left running.

It reads its job from stdin, and ends the command when stdin closes, as it also does when plangate is killed.
It starts once per command, so it imports as little as it can, and nothing of plangate.
"""
# ruff: noqa: PTH102, PTH106, PTH120, PTH123, PTH208

import marshal
import os
import select
import signal
import sys
from contextlib import suppress
from typing import Any

PR_SET_CHILD_SUBREAPER = 36


def main() -> int:
    job = marshal.load(sys.stdin.buffer)
    sys.path += [os.path.dirname(__file__), *job["libraries"]]
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # a daemon's new parent is this process
    wakeup, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    stores = [_hold_open(uri) for uri in job["stores"]]
    os.mkdir(job["private"], 0o700)
    parent, command = os.getppid(), os.fork()
    if not command:
        _become(job)
    try:
        # A fork of plangate may hold stdin open, so watch the parent too.
        while 0 not in (ready := select.select([0, wakeup], [], [], 0.25)[0]) and os.getppid() == parent:
            if ready:
                os.read(wakeup, 4096)
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == command:
                    code = os.waitstatus_to_exitcode(ended[1])
                    return code if code >= 0 else 128 - code
        os.kill(command, signal.SIGKILL)  # it may not lead its group yet
        return 1
    finally:
        _end_all(command)
        for store in filter(None, stores):
            store.close()
        _remove(job["private"])


def _become(job: dict[str, Any]) -> None:
    """In the forked child: enter the sandbox and become the command. Never returns."""
    problem = "no sandbox"
    try:
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        if job["confined"]:
            __import__("sandbox").confine(job["writable"], job["readable"], job["hidden"])
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
            signal.signal(number, signal.SIG_DFL)
        os.dup2(1, 2)
        problem = f"could not start {job['argv'][:1]}"
        os.chdir(job["cwd"])
        os.execvpe(job["argv"][0], job["argv"], job["env"])
    except Exception as error:
        print(f"{problem}: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(127)


def _hold_open(uri: str) -> Any:
    """Keep a store's WAL files in being: its readers need them, and a command that may only read can't make them."""
    import sqlite3

    store = None
    with suppress(sqlite3.Error):
        store = sqlite3.connect(f"{uri}?mode=rw", uri=True, timeout=0.25)
        store.execute("PRAGMA schema_version").fetchall()
    return store


def _end_all(group: int) -> None:
    with suppress(OSError):
        os.killpg(group, signal.SIGKILL)
    with suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                for child in _children():
                    with suppress(OSError):
                        os.kill(child, signal.SIGKILL)
                        if (group := os.getpgid(child)) != os.getpgrp():
                            os.killpg(group, signal.SIGKILL)
                os.wait()


def _children() -> list[int]:
    """Those that left the command's group come to this process as their parents die, on Linux."""
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if sys.platform == "linux" else []):
        with suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            if int(file.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _remove(folder: str) -> None:
    try:
        os.rmdir(folder)
    except OSError:
        import shutil

        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    os._exit(main())
