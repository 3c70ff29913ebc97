"""Each limit holds at its value and just past it, and the docs list them all."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SCRIPT = ROOT / "benchmarks/reliability/limits.py"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and caps memory")


def test_the_quick_limits():
    ended = subprocess.run([sys.executable, SCRIPT, "--quick"], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert len(ended.stdout.splitlines()) > 50


def test_the_docs_have_the_same_table():
    limits, docs = runpy.run_path(str(SCRIPT))["LIMITS"], (ROOT / "docs/reliability.md").read_text()
    listed = re.findall(r"^\| (.+) \| (.+) \| (.+) \| [\d.]+ \| \d+ \|$", docs, re.MULTILINE)
    assert listed == [(each.name, each.shown, each.past) for each in limits]
