import asyncio

import pytest
from teams import NEVER, THREAD, batches, mark, plan, running, statuses, step, team

from plangate import BudgetError, InputError
from plangate.testing import Reply, call, verdict


def busy(request):
    return Reply(calls=[call("lookup", key=str(request.turn))], usage={"prompt_tokens": 900, "completion_tokens": 100})


@pytest.mark.parametrize(("limit", "value"), [("max_turn_calls", 3), ("max_turn_tokens", 2500)])
def test_a_spent_budget_gives_a_partial_report_and_the_next_turn_a_new_one(limit, value, saver):
    with running(busy, saver=saver, **{limit: value}) as run:
        states = run.ask(), run.ask()
    assert [each["usage"]["model_calls"] for each in states] == [3, 3]
    report = states[0]["messages"][-1]
    assert mark(report) == "partial" and limit in report.text and "value of 2" in report.text
    assert not states[0]["validation"].approved


@pytest.mark.parametrize("limit", [{"max_child_calls": 2}, {"max_child_tokens": 2000}])
def test_one_child_cannot_starve_its_sibling(limit):
    script = {"lead": [plan(step("1"), step("2", "b")), "Done."], "a": busy, "b": [call("lookup", key="k"), "B."]}
    with running(script, max_fan_out=1, **limit) as run:
        state = run.ask()
    assert statuses(state) == {"1": "failed", "2": "completed"}
    assert "value of 1" in batches(state)[0][0]["result"]


async def hang():
    await asyncio.Event().wait()


@pytest.mark.parametrize("lead", [NEVER, call("hang"), plan(step("1"))])
def test_time_runs_out_in_a_model_a_tool_or_a_join(lead):
    with running({"lead": lead, "a": lambda _: NEVER}, team(hang), max_turn_seconds=0.4) as run:
        assert "max_turn_seconds" in run.ask()["messages"][-1].text


def test_a_childs_time_starts_when_it_leaves_the_queue():
    script = {"lead": [plan(step("1"), step("2", "b")), "Done."], "a": call("hang"), "b": ["B."]}
    with running(script, team(hang), max_fan_out=1, max_child_seconds=1) as run:
        assert statuses(run.ask()) == {"1": "failed", "2": "completed"}


def test_honest_work_meets_no_recursion_error():
    with running({"lead": [plan(step("1")), "Done."], "a": [*[busy] * 40, "A."]}) as run:
        assert statuses(run.graph.invoke({"messages": "Go."}, {"recursion_limit": 5})) == {"1": "completed"}


@pytest.mark.parametrize(("limit", "low"), [("max_run_tokens", 3000), ("max_run_cost", 0.003)])
def test_a_capped_run_stops_and_resumes_without_paying_twice(limit, low, saver):
    script = {"lead": [plan(step("1"), step("2", "b")), "Done."], "a": [*[busy] * 3, "A."], "b": [*[busy] * 3, "B."]}
    prices = {"scripted": {"input": 1, "output": 1}}
    with running(script | {"critic": [verdict()]}, saver=saver, validation=True, prices=prices, **{limit: low}) as run:
        with pytest.raises(BudgetError, match=limit.upper()):
            run.ask()
        paid = len(run.server.requests)
        run.restart()
        with pytest.raises(BudgetError):
            run.graph.invoke(None, THREAD)
        assert len(run.server.requests) == paid
        run.restart(**{limit: low * 100})
        state = run.graph.invoke(None, THREAD)
    assert (state["validation"].approved, state["usage"]["model_calls"]) == (True, 11)


def test_a_cap_in_money_needs_the_models_price():
    with (
        running([], max_run_cost=1, prices={"other": {"input": 1, "output": 1}}) as run,
        pytest.raises(InputError, match="scripted"),
    ):
        run.ask()
