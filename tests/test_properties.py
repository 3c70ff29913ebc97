import asyncio

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from langgraph.checkpoint.memory import InMemorySaver
from teams import THREAD, hand, plan, running, statuses, step, task, team, user

from plangate.children.plan import problems
from plangate.testing import Fault, Reply, call

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
IDS = st.sampled_from("pqrs")
ANY_STEP = st.fixed_dictionaries(
    {
        "id": IDS,
        "specialist": st.sampled_from("aaaaaaaaz"),
        "task": st.sampled_from("ttttttt "),
        "check": st.sampled_from("ccccccc\n"),
        "depends_on": st.lists(IDS, max_size=2),
        "for_each": st.lists(st.sampled_from("xyz"), max_size=2),
    }
)


@settings(seeded, max_examples=400)
@given(st.lists(ANY_STEP, max_size=4))
def test_a_plan_is_accepted_exactly_if_it_can_be_run(steps):
    done = set()
    for _ in steps:
        done |= {each["id"] for each in steps if done.issuperset(each["depends_on"])}
    sound = all(
        each["specialist"] == "a"
        and each["task"].strip()
        and each["check"].strip()
        and len(set(each["for_each"])) == len(each["for_each"])
        for each in steps
    )
    assert (not list(problems(steps, ["a"], []))) == (sound and 0 < len(done) == len(steps))


@st.composite
def plans(draw):
    """Steps, and for each execution those that it must wait for."""
    steps, runs, waits = [], {}, {}
    for id in map(str, range(draw(st.integers(1, 5)))):
        needs = draw(st.lists(st.sampled_from(sorted(runs)), unique=True, max_size=2)) if runs else []
        items = draw(st.sampled_from([[], ["x", "y"], ["y", "z"]]))
        steps.append(step(id, task=f"{id}:{{item}}" if items else id, depends_on=needs, for_each=items))
        runs[id] = [f"{id}:{item}" for item in items] or [id]
        for name in runs[id]:
            same = {need: need + name.removeprefix(id) for need in needs}
            waits[name] = {
                each for need in needs for each in ([same[need]] if same[need] in runs[need] else runs[need])
            }
    return draw(st.permutations(steps)), waits


@settings(seeded, max_examples=20)
@given(plans(), st.integers(1, 4), st.data())
def test_the_scheduler_runs_each_step_once_and_after_exactly_what_it_needs(planned, fan_out, data):
    steps, waits = planned
    failing = data.draw(st.sets(st.sampled_from(sorted(waits)), max_size=2))
    delays = {name: data.draw(st.sampled_from([0, 0.01, 0.03])) for name in waits}
    expected = {}
    for name, needs in waits.items():
        ready = all(expected[each] == "completed" for each in needs)
        expected[name] = "skipped" if not ready else "failed" if name in failing else "completed"

    def a(request):
        return Fault(400) if task(request) in failing else Reply(f"[{task(request)}]", delay=delays[task(request)])

    live, ended = set(), set()
    with running({"lead": [plan(*steps), "Done."], "a": a}, max_fan_out=fan_out) as run:
        for mode, event in run.graph.stream(user(), stream_mode=["custom", "values"]):
            if mode == "values":
                state = event
            elif event.get("status") == "running":
                live.add(event["task_id"])
                assert len(live) <= fan_out and waits[event["task_id"]] <= ended
            elif event.get("status") in ("completed", "failed"):
                live.remove(event["task_id"])
                ended.add(event["task_id"])
    assert statuses(state) == expected
    assert sorted(map(task, run.of("a"))) == sorted(name for name in waits if expected[name] != "skipped")
    for request in run.of("a"):
        assert {name for name in waits if f"[{name}]" in request.last} == waits[task(request)]


@settings(seeded, max_examples=15)
@given(st.integers(0, 14), st.integers(0, 60), st.booleans())
def test_a_turn_cancelled_at_any_moment_leaves_no_task_and_repeats_no_write(requests, ticks, resumed):
    written = []

    async def save(name: str):
        written.append(name)
        await asyncio.sleep(0.002)

    def a(request):
        return [[call("save", name=task(request)), hand("b", task(request))], "Waiting.", "A."][request.turn]

    def b(request):
        return [call("save", name=task(request)), "B."][request.turn]

    def lead(request):
        return (
            "Done."
            if request.turn or request.last == "Next."
            else [call("save", name="lead"), plan(step("1"), step("2"))]
        )

    async def main():
        before, turn = asyncio.all_tasks(), asyncio.create_task(run.graph.ainvoke(user(), THREAD))
        while len(run.server.requests) < max(requests, 1) and not turn.done():
            await asyncio.sleep(0.001)
        for _ in range(ticks):
            await asyncio.sleep(0)
        turn.cancel()
        await asyncio.wait([turn])
        await asyncio.sleep(0.02)  # for the finalizers of generators
        assert asyncio.all_tasks() <= before
        return await run.graph.ainvoke(None if resumed else user("Next."), THREAD)

    with running({"lead": lead, "a": a, "b": b}, team(save, a={"delegates": ["b"]}), InMemorySaver()) as run:
        assert asyncio.run(main())["messages"][-1].text == "Done."
    assert len(written) == len(set(written))
