"""The viewer in Chromium. Run this file with Python to make docs/images/viewer.png again."""

import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager
from pathlib import Path

import pytest
from langchain_core.messages import HumanMessage
from playwright.sync_api import expect, sync_playwright
from test_record import Turn
from test_viewer import DRAFT, HOME, MARKUP, REPAIR, record_turn, step

from plangate import Agent, Run, Team, build_graph
from plangate.testing import Reply, ScriptedServer, call
from plangate.viewer import Viewer, export

pytestmark = pytest.mark.heavy
expect.set_options(timeout=30_000)


@contextmanager
def opened(url, **options):
    """The page, which must raise no error and ask for nothing outside its own address."""
    assert shutil.which("chromium"), "run .ci/setup-viewer.sh"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page, problems = browser.new_page(viewport={"width": 1440, "height": 960}, **options), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda said: "Content Security" in said.text and problems.append(said.text))
        page.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
        page.goto(url)
        yield page
        browser.close()
    assert problems == []


def box(page, title):
    return page.locator(".box > button").filter(has=page.get_by_text(title, exact=True))


@pytest.mark.parametrize("exported", [False, True])
def test_a_run_can_be_explored_and_its_text_stays_text(exported):
    record_turn(MARKUP)
    with Viewer() as viewer, opened(export("run.html").absolute().as_uri() if exported else viewer.url) as page:
        expect(page.locator(".drafts p")).to_have_text([DRAFT + MARKUP, REPAIR + MARKUP])
        draft, repair = (each.bounding_box() for each in page.locator(".drafts p").all())
        assert draft["y"] == repair["y"] and draft["x"] < repair["x"]
        page.get_by_text("Prompt of lead").click()
        expect(page.locator("[id^=prompt] pre").first).to_contain_text(MARKUP)
        assert page.locator("#injected").count() == 0

        terms, compare = (box(page, title).bounding_box() for title in ("terms", "compare"))
        assert terms["x"] + terms["width"] < compare["x"]
        box(page, "spending").click()
        expect(page.locator("aside h2")).to_have_text("spending completed")
        page.reload()
        expect(page.locator("aside h2")).to_have_text("spending completed")

        page.locator("#zoom").fill("4")
        page.locator(".row i.tool").last.click()
        expect(page.locator("article.chosen")).to_contain_text(f"90 days of notice.{MARKUP}")
        assert page.evaluate("window.injected") is None


def test_the_page_follows_a_live_run_and_keeps_the_readers_place():
    team = Team(
        orchestrator=Agent(name="lead", instructions="Lead.", delegates=["reader"]),
        specialists=[Agent(name="reader", description="Reads.", instructions="Read.")],
    )
    steps, go = [step("a", "reader", "Read."), step("b", "reader", "Read.", depends_on=["a"])], threading.Event()
    script = {
        "lead": [call("write_plan", steps=steps, start=True), "All read."],
        "reader": Reply("Read.", when=go.is_set),
    }
    Turn({"home": Path(HOME).absolute()}, "older", task="An older question").end()
    with ScriptedServer(script) as server, ThreadPoolExecutor() as pool, Viewer() as viewer:
        graph = build_graph(team, settings=server.settings(validation=False))
        with opened(viewer.url) as page:
            turn = pool.submit(graph.invoke, {"messages": [("user", "Read it.")]})
            try:
                expect(page.locator("option")).to_have_count(2)
                page.locator("select").select_option(index=0)
                expect(page.locator(".box.running > button b")).to_have_text(["lead", "a"])
                expect(page.locator(".box.queued b")).to_have_text("b")
                page.get_by_text("Prompt of lead").click()
            finally:
                go.set()
            turn.result()
            expect(page.locator(".box.completed")).to_have_count(3)
            expect(page.locator("#result")).to_contain_text("All read.")
            expect(page.locator("[id^=prompt] pre").first).to_be_visible()
            Path(HOME, "record.sqlite").unlink()
            expect(page.get_by_role("alert")).to_contain_text("No run is recorded")


def test_of_5000_calls_only_the_wanted_ones_are_loaded():
    turn, history = Turn({"home": Path(HOME).absolute()}), []
    for number in range(5000):
        history.append(HumanMessage(f"Question {number}"))
        turn.model(history, reply=f"Answer {number}")
    turn.end()
    with Viewer() as viewer, opened(viewer.url) as page:
        expect(page.locator(".row i.model.critical")).to_have_count(5000)
        page.locator("[data-call='4321']").dispatch_event("click")
        expect(page.locator("article.chosen")).to_contain_text("Answer 4321")
        expect(page.locator("article.chosen")).to_be_in_viewport()
        assert page.locator("article").count() == 400


def test_a_notebook_needs_no_script_and_keeps_its_own_style():
    record_turn()
    Path("cell.html").write_text(f"<meta charset=utf-8><p class=box>Other</p>{Run.open()._repr_html_()}", "utf-8")
    with opened(Path("cell.html").absolute().as_uri(), java_script_enabled=False) as page:
        expect(box(page, "compare")).to_be_in_viewport()
        expect(page.locator("p.box")).to_have_css("position", "static")


if __name__ == "__main__":
    picture = Path(__file__).resolve().parents[1] / "docs/images/viewer.png"
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        record_turn(pace=0.5)
        with Viewer() as viewer, opened(viewer.url, device_scale_factor=1.5) as page:
            page.wait_for_selector("aside h2")
            page.screenshot(path=picture)
