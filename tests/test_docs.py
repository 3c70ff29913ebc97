import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from plangate.testing import ScriptedServer, verdict

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]


def blocks(page):
    return re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8"))


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", list(filter(blocks, PAGES)), ids=name)
def test_a_pages_code_runs(page):
    """The blocks of a page run in order as one program, beside a small folder of documents."""
    Path("docs").mkdir()
    Path("docs/terms.md").write_text("# Terms\n\nInvoices are due in 30 days.")
    Path("page.py").write_text("\n".join(blocks(page)), "utf-8")
    with ScriptedServer({"critic": verdict(), "*": "A scripted reply."}) as server:
        env = os.environ | {"PLANGATE_BASE_URL": server.url}
        done = subprocess.run([sys.executable, "page.py"], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor
