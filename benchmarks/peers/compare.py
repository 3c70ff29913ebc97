"""Runs the same teams on plangate and its peers, and prints the tables of docs/performance.md.

python benchmarks/peers/compare.py [--seeds 101 102 103] [--only cpu] [--chart docs/images/peers.svg]
"""

import argparse
from pathlib import Path
from statistics import mean

from chart import draw
from measure import install_peers, measure

NAMES = {
    "plangate": "plangate",
    "deepagents": "deepagents",
    "create_agent": "create_agent",
    "openai_agents": "OpenAI Agents SDK",
    "pydantic_ai": "Pydantic AI",
}
# Each job, and the figures read from it: what to call one, its key, its unit, and what to divide it by.
JOBS = {
    "time": [
        ({"kind": "pipeline", "slow": True}, [("4 items through 3 steps", "wall", "s", 1)]),
        ({"kind": "unlike", "slow": True}, [("12 unlike tasks", "wall", "s", 1)]),
        ({"kind": "ordered", "slow": True}, [("12 unlike tasks, no reports passed on", "wall", "s", 1)]),
    ],
    "tokens": [
        ({"kind": "turns", "turns": 10, "workers": 8}, [("10 turns, 8 workers", "uncached", "k uncached tokens", 1e3)]),
        ({"kind": "turns", "turns": 10}, [("10 turns, 1 worker", "uncached", "k uncached tokens", 1e3)]),
    ],
    "cpu": [
        (
            {"kind": "fan", "conversations": 12},
            [("12 conversations, 8 specialists", "cpu_per_call", "ms CPU a call", 1)],
        ),
        (
            {"kind": "thread", "turns": 100},
            [("100 turns on a thread", "cpu_per_call", "ms CPU a call", 1), ("100 turns, stored", "stored", "MB", 1e6)],
        ),
    ],
}


def compare(job: dict, seeds: list[int]) -> dict[str, list[dict]]:
    """Each contender's runs. They take turns, seed by seed, so that a slow minute is shared among them."""
    entries = {name: {"contender": name} for name in NAMES}
    entries["with validation"] = {"contender": "plangate", "validation": True}
    if job.get("workers"):
        entries["create_agent with the header set"] = {"contender": "create_agent", "pinned": True}
    if job["kind"] == "thread":
        entries["OpenAI Agents SDK with a session"] = {"contender": "openai_agents", "session": True}
    rounds = [{name: measure(**job, **entry, seed=seed) for name, entry in entries.items()} for seed in seeds]
    return {name: [each[name] for each in rounds] for name in entries}


def long_thread(seed: int) -> None:
    """History is never summarised here, so that each request holds all of it."""
    print("\n| turns | MB stored | kB sent a call, last 10% of turns | ms CPU a call, there |\n|---|---|---|---|")
    for turns in 100, 400, 1000:
        run = measure("plangate", "thread", seed, turns=turns, context_tokens=10**7)
        calls = run["sent"][run["first_call_of_turn"][turns - turns // 10] :]
        cpu = run["marks"][-1] - run["marks"][turns - turns // 10]
        print(f"| {turns:,} | {run['stored'] / 1e6:.1f} | {mean(calls) / 1e3:.0f} | {1000 * cpu / len(calls):.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[101, 102, 103])
    parser.add_argument("--only", choices=[*JOBS, "long"], nargs="+", default=[*JOBS, "long"])
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    install_peers()
    print(f"| job | figure | {' | '.join(NAMES.values())} | ÷ best peer |\n|{'---|' * (len(NAMES) + 3)}")
    panels, notes = [], []
    for job, figures in (each for group, jobs in JOBS.items() if group in options.only for each in jobs):
        runs = compare(job, options.seeds)
        for title, key, unit, scale in figures:
            value = {name: mean(run[key] for run in own) / scale for name, own in runs.items()}
            ours, best = value["plangate"], min(value[name] for name in list(NAMES)[1:] if value[name])
            cells = " | ".join(f"{value[name]:.1f}" if value[name] else "none" for name in NAMES)
            print(f"| {title} | {unit} | {cells} | {ours / best:.2f} |", flush=True)
            panels.append((f"{title} ({unit})", {NAMES[name]: value[name] for name in NAMES if value[name]}))
            note = f"{title} ({unit}): " + "; ".join(f"{name} {value[name]:.1f}" for name in value if name not in NAMES)
            if job.get("slow"):
                note += f"; {ours / mean(run['critical'] for run in runs['plangate']) - 1:.1%} over the critical path"
            notes.append(note)
    print("", *notes, sep="\n")
    if options.chart:
        options.chart.write_text(draw(panels), "utf-8")
    if "long" in options.only:
        long_thread(options.seeds[0])


if __name__ == "__main__":
    main()
