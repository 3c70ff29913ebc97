import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import plangate
from plangate.testing import ScriptedServer, verdict

ROOT = Path(__file__).parents[1]


def test_the_public_names():
    errors = "BudgetError BusyError InputError PlangateError ProviderError StepError StorageError ToolError"
    others = "Agent Draft ModelCall Recorder Run Settings Team ToolCall ValidationResult"
    functions = "build_graph build_workflow load_plan stream_events tool"
    assert set(plangate.__all__) == {*errors.split(), *others.split(), *functions.split()}
    assert all(getattr(plangate, name).__name__ == name for name in plangate.__all__)


def test_importing_loads_no_framework_and_makes_no_file(tmp_path):
    code = "import sys; from plangate import Agent, Settings, Team, load_plan, tool; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"langgraph", "langchain_core", "openai"} & set(loaded)
    assert not list(tmp_path.iterdir())


def test_every_setting_is_documented():
    documented = re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]+", (ROOT / "docs/settings.md").read_text())))
    assert set(documented) == set(plangate.Settings.model_fields)


@pytest.mark.heavy
@pytest.mark.timeout(900)
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_it_works_installed_outside_the_checkout(kind, tmp_path):
    def run(*argv, **options):
        return subprocess.run(argv, check=True, capture_output=True, text=True, **options).stdout

    source, pip = tmp_path / "source", tmp_path / "env/bin/pip"
    run("git", "clone", "-q", ROOT, source)
    run(sys.executable, "-m", "venv", "env")
    target = f"git+{source.as_uri()}"
    if kind == "wheel":
        run(pip, "wheel", "--no-deps", "-w", "dist", source)
        [target] = tmp_path.glob("dist/*.whl")
    run(pip, "install", "--no-compile", "-c", ROOT / "constraints.txt", target)
    shutil.rmtree(source)
    Path("tools.py").write_text("raise SystemExit('the app has a tools.py of its own')")
    Path("docs").mkdir()
    Path("docs/sky.md").write_text("The sky is green.")
    with ScriptedServer({"critic": [verdict()], "*": ["It is green [sky.md]."]}) as server:
        env = os.environ | {"PLANGATE_BASE_URL": server.url, "PYTHONPATH": "."}
        assert "It is green" in run("env/bin/plangate", "ask", "What colour is the sky?", "--docs", "docs", env=env)
    assert "too late for a refund" in run("env/bin/plangate", "demo")
    run("env/bin/plangate", "view", "--export", "run.html")
    run("env/bin/plangate", "init", "project")
    assert Path("run.html").stat().st_size
