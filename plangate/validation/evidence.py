"""What the critic is shown of the tools' results: all that fits, and first the parts that bear on the reply."""

import math
import re
from collections import Counter
from collections.abc import Sequence

from plangate.children.recall import tree_exchanges, turn_messages
from plangate.prompts import clip, data
from plangate.runtime.messages import exchanges, mark_of, whole_text
from plangate.runtime.scope import Scope
from plangate.runtime.state import State

Evidence = tuple[str, str]  # where it is from, and its text
BOOKKEEPING = ("write_plan", "call_sub_agent", "call_generic_agent", "query_sub_agent", "read_result")
EARLIER_MESSAGES = 40
PART = 1200
WORD = re.compile(r"[\u2e80-\ud7ff]|[^\W\u2e80-\ud7ff]+")  # in scripts without spaces, each character counts


async def gather(scope: Scope, state: State) -> tuple[list[Evidence], list[Evidence]]:
    """This turn's evidence, from the whole tree, and that of the turns just before."""
    start = state["turn"]["start"]
    before = state["messages"][max(start - EARLIER_MESSAGES, 0) : start]
    now = [each async for each in tree_exchanges(scope, state)]
    earlier = [("earlier", call, result) for call, result in exchanges(before)]
    found: list[list[Evidence]] = []
    for calls, messages in (now, turn_messages(state)), (earlier, before):
        results = [
            (f"{agent}: {call['name']}({clip(str(call['args']), 300)})", whole_text(result))
            for agent, call, result in calls
            if call["name"] not in BOOKKEEPING
        ]
        reports = [
            ("reports of specialists, who may be wrong", each.text) for each in messages if mark_of(each) == "batch"
        ]
        found.append(list(dict.fromkeys(results + reports)))
    return found[0], found[1]


def fitted(evidence: Sequence[Evidence], about: str, room: int) -> list[str]:
    if sum(len(source) + len(text) + 30 for source, text in evidence) <= room:
        return [data(text, source) for source, text in evidence]
    parts = [(source, at, text[at : at + PART + 200]) for source, text in evidence for at in range(0, len(text), PART)]
    wanted = set(WORD.findall(about.lower()))
    shared = [wanted.intersection(WORD.findall(f"{source} {text}".lower())) for source, _, text in parts]
    counts = Counter(word for words in shared for word in words)
    weight = {word: math.log(1 + len(parts) / count) for word, count in counts.items()}
    chosen: list[int] = []
    ranked = sorted(range(len(parts)), key=lambda n: -sum(weight[word] for word in shared[n]))
    # Each word of the reply gets its best part before any word gets a second, so no claim crowds out another.
    first, uncovered = [], set(weight)
    for number in ranked:
        if shared[number] & uncovered:
            first.append(number)
            uncovered -= shared[number]
    for number in dict.fromkeys(first + ranked):
        if (room := room - len(parts[number][0]) - len(parts[number][2]) - 60) < 0 and chosen:
            break
        chosen.append(number)
    return [data(parts[n][2], f"{parts[n][0]}, excerpt from character {parts[n][1]}") for n in sorted(chosen)]
