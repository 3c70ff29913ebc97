import pytest
from teams import PLANNED, execution_id, hand, mark, running, team

from plangate import ProviderError, tool
from plangate.testing import Reply, call


@tool(effect="read")
def chapter(n: int):
    return f"chapter {n} " * 150


@pytest.mark.parametrize("believed", [4000, 128_000])
def test_a_long_thread_is_summarised_rarely_and_stored_whole(saver, believed):
    script = {"lead": lambda request: "Words. " * 150, "summariser": "SUMMARY"}
    with running(script, saver=saver, server={"context_tokens": 4000}, context_tokens=believed) as run:
        for number in range(30):
            state = run.ask(f"Question {number}?")
    assert 2 <= len(run.of("summariser")) <= 4
    assert sum(mark(each) is None for each in state["messages"]) == 60
    last = run.of("lead")[-1]
    assert b"SUMMARY" in last.raw and last.last == "Question 29?"
    assert all(last.raw.count(f"Question {number}?".encode()) == 1 for number in range(30))
    if believed == 4000:
        assert max(each.prompt_tokens for each in run.server.requests) <= 4000


def test_the_plan_and_the_open_children_outlast_a_summary(saver):
    lead = [[PLANNED, hand()], *(call("chapter", n=n) for n in range(12)), "Waiting.", "Done."]
    script = {"lead": lead, "a": [Reply("A.", when=lambda: len(run.of("lead")) == 14)], "summariser": "SUMMARY"}
    with running(script, team(chapter), saver, {"context_tokens": 4000}, context_tokens=4000) as run:
        run.ask("My own words.")
    summary = run.of("lead")[13].messages[1]["content"]
    assert all(part in summary for part in ("SUMMARY", "My own words.", "2 is done", execution_id(run.of("lead")[1])))


def test_results_that_together_overflow_the_context_are_summarised():
    script = {"lead": [[call("chapter", n=n) for n in range(40)], "Done."], "summariser": "SUMMARY"}
    with running(script, team(chapter), server={"context_tokens": 4000}) as run:
        assert run.ask()["messages"][-1].text == "Done."


def test_an_empty_summary_is_replaced_by_excerpts():
    script = {"lead": [*(call("chapter", n=n) for n in range(8)), "Done."], "summariser": ""}
    with running(script, team(chapter), context_tokens=4000) as run:
        run.ask()
    assert "chapter 0" in run.of("lead")[-1].messages[1]["content"]


@pytest.mark.parametrize("believed", [4000, 128_000])
def test_a_question_that_cannot_fit_is_a_clear_error_and_the_thread_goes_on(saver, believed):
    script = {"lead": "Fine.", "summariser": "SUMMARY"}
    with running(script, saver=saver, server={"context_tokens": 4000}, context_tokens=believed) as run:
        with pytest.raises(ProviderError, match="Shorten"):
            run.ask("word " * 20_000)
        assert run.ask("Shorter?")["messages"][-1].text == "Fine."
