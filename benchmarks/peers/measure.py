"""One measurement: a contender's process against a scripted endpoint in this one."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import endpoint

from plangate.testing import ScriptedServer

HERE = Path(__file__).absolute().parent
PEERS = Path(os.environ.get("PEERS_ENV") or HERE.parents[1] / ".cache" / "peers")
FIRST_TOKEN, SPEED = 0.3, 200


def install_peers() -> None:
    if not (PEERS / "bin" / "python").exists():
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
    if (PEERS / "bin" / "pip").exists():
        subprocess.run([PEERS / "bin" / "pip", "install", "-q", "-r", HERE / "requirements.txt"], check=True)


def measure(contender, kind, seed, conversations=1, turns=1, workers=1, slow=False, prefix=(), **options) -> dict:
    latency = {"first_token": FIRST_TOKEN, "tokens_per_second": SPEED} if slow else {}
    sent, first_calls = [], []

    def respond(request):
        if request.messages[-1]["role"] == "user" and re.match(rf"\[{kind}-[\d-]+\]", request.last):
            first_calls.append(len(sent))
        sent.append(len(request.raw))
        return endpoint.respond(request)

    with (
        ScriptedServer(endpoint.respond, keep_bodies=False) as warm,
        ScriptedServer(respond, workers=workers, seed=seed, keep_bodies=slow, **latency) as server,
    ):
        job = {"contender": contender, "kind": kind, "seed": seed, "conversations": conversations, "turns": turns}
        python = sys.executable if contender == "plangate" else PEERS / "bin" / "python"
        env = {
            name: value
            for name, value in os.environ.items()
            if name in ("PATH", "HOME", "TMPDIR", "LANG", "PYTHONPATH")
        }
        argv = [python, *prefix, HERE / "drive.py", json.dumps(job | options | {"urls": [warm.url, server.url]})]
        done = subprocess.run(argv, env=env | {"PYTHONDONTWRITEBYTECODE": "1"}, stdout=subprocess.PIPE, check=True)
    found, requests = json.loads(done.stdout.splitlines()[-1]), server.requests
    found |= {"calls": len(requests), "sent": sent, "cpu_per_call": 1000 * found["cpu"] / len(requests)}
    assert len(first_calls) == conversations * turns
    found["first_call_of_turn"] = first_calls
    found["uncached"] = sum(each.prompt_tokens - each.cached_tokens for each in requests)
    if slow and contender == "plangate" and not options:
        found["critical"] = endpoint.critical_path(requests, lambda each: FIRST_TOKEN + each.completion_tokens / SPEED)
    return found
