"""`init` and `check`."""

import gc
import os
from pathlib import Path

from plangate.cli.common import DATA
from plangate.cli.output import note, say, say_json
from plangate.spec.errors import InputError
from plangate.spec.plan import load_plan

IGNORED = ".env\n.plangate/\n.langgraph_api/\n__pycache__/\nruns/\n"


def init(folder: Path, json: bool) -> None:
    model = DATA / "project"
    sources = sorted(each for each in model.rglob("*") if each.is_file() and each.suffix != ".pyc")
    files = {folder / each.relative_to(model): each.read_bytes() for each in sources}
    files[folder / "team.yaml"] = b"knowledge: knowledgebase\n" + (DATA / "team.yaml").read_bytes()
    if not os.path.lexists(folder / ".gitignore"):
        files[folder / ".gitignore"] = IGNORED.encode()
    blocked = {parent for path in files for parent in path.parents if parent.is_file()}
    if taken := sorted(str(path) for path in (*files, *blocked) if os.path.lexists(path)):
        raise InputError(f"Nothing was written, since these exist: {', '.join(taken)}. Name a new folder.")
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(content)
    say_json({"status": "completed", "files": list(files)}) if json else say("\n".join(map(str, files)))
    note(
        "\nNext, in that folder: set DEEPSEEK_API_KEY or another model in .env, and try\n"
        '  plangate ask --team team.yaml "How long may a refund take?"\n  plangate run\n  langgraph dev'
    )


def check(folder: Path, variables: dict[str, str], json: bool) -> None:
    os.environ["PYDANTIC_DISABLE_PLUGINS"] = "1"  # looking for them reads every installed package's metadata
    plan = load_plan(folder, variables)
    gc.freeze()  # or Python would look through all of it at exit
    steps, groups = [step.id for step in plan.steps], list(plan.groups)
    if json:
        return say_json({"status": "completed", "problems": [], "steps": steps, "groups": groups})
    return say(f"The plan has no problems. Steps: {len(steps)}. Groups: {', '.join(groups)}.")
