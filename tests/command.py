"""Runs the real command in a subprocess, through pipes or a terminal."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pexpect

COMMAND = [sys.executable, "-P", "-m", "plangate"]


def environment(server=None, **settings):
    ours = {"base_url": server.url, "model": "scripted", "retry_delay": 0} if server else {}
    return os.environ | {f"PLANGATE_{name.upper()}": str(each) for name, each in (ours | settings).items()}


def start(*args, env=None, **options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*COMMAND, *map(str, args)], env=env, encoding="utf-8", **pipes | options)


def plangate(*args, status=0, input="", timeout=150, **options):
    """The finished process, with `out`, `err` and, after --json, `json`."""
    with start(*args, **options) as process:
        try:
            process.out, process.err = process.communicate(input, timeout=timeout)
        finally:
            process.kill()
    assert "Traceback" not in (process.err or ""), process.err
    assert process.returncode in (status if isinstance(status, tuple) else (status,)), (process.out, process.err)
    process.json = json.loads(process.out) if "--json" in args else None
    return process


def terminal(*args, env=None):
    env = (env or os.environ) | {"TERM": "xterm", "COLUMNS": "120", "LINES": "24"}
    return pexpect.spawn(COMMAND[0], [*COMMAND[1:], *args], env=env, encoding="utf-8", timeout=60, dimensions=(24, 120))


def status_of(child):
    child.expect(pexpect.EOF)
    child.close()
    return child.exitstatus


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
