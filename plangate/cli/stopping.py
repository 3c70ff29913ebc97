"""Ctrl-C and SIGTERM: the run is cancelled and may clean up, but not for long."""

import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from plangate.cli.output import note, results

GRACE_SECONDS = 1.2
farewell: dict[str, str] = {}  # `resume`: the command that goes on with what is running now
_stop: list[Callable[[], NoReturn]] = []
_leaving = threading.Lock()


def listen(json: bool) -> None:
    def stopped(number: int) -> NoReturn:
        from json import dumps

        _leaving.acquire()
        with suppress(OSError):
            if os.isatty(2):
                os.write(2, b"\x1b[?25h\n")  # the live tree hides the cursor
            if json and results():
                os.write(results().fileno(), f"{dumps({'status': 'cancelled', **farewell})}\n".encode())
        note(f"Stopped. To go on: {farewell['resume']}" if farewell else "Stopped.")
        os._exit(128 + number)  # a normal exit would wait for a tool's blocked thread

    def handle(number: int, _: object) -> None:
        if not _stop:
            _stop.append(lambda: stopped(number))
            threading.Timer(GRACE_SECONDS, _stop[0]).start()
            raise KeyboardInterrupt

    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, handle)


def leave(status: int) -> NoReturn:
    if _stop:
        _stop[0]()
    try:
        sys.stderr.flush()
    except (OSError, AttributeError):
        sys.stdout = sys.stderr = None  # or Python would turn the status into 120
    sys.exit(status)
