"""A run as boxes within boxes. Graphviz places them, and is given only sizes and numbers, never a run's text."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from threading import Lock

from plangate.record.reader import Row
from plangate.viewer.tree import Execution

Point = tuple[float, float]
Links = dict[tuple[str, str], bool]  # whether the run took each
_LEAF, _CELL, _HEAD, _PAD = (164, 46), (16, 16), 46, 12
_NAMED_AT_MOST, _WIDE, _MANY_EDGES = 12, 1100, 120
_WORST_FIRST = "running waiting queued killed failed cancelled stopped unapproved skipped completed".split()  # noqa: SIM905
_GRAPHVIZ = Lock()  # it has global state


@dataclass
class Box:
    title: str
    note: str
    status: str = "planned"
    execution: Execution | None = None
    size: Point = _LEAF
    at: Point = (0, 0)  # in the box around it
    inside: list["Box"] = field(default_factory=list)
    edges: list[tuple[str, bool]] = field(default_factory=list)  # an SVG path, and whether the run took it
    origin: Point = (_PAD, _HEAD)  # of the edges


def draw(own: Execution) -> Box:
    box = Box(own.label, own.agent if own.agent != own.label else own.kind, own.status, own)
    boxes, links = _workflow(own) if own.kind == "workflow" else _plan(own)
    return _filled(box, boxes, links)


def _workflow(own: Execution) -> tuple[dict[str, Box], Links]:
    steps = {step["id"]: step for step in own.details.get("steps", ())}
    visits = defaultdict(list)
    for child in own.children:
        visits[child.agent].append(child)
    boxes = {}
    for id in {**steps, **visits}:
        step = steps.get(id, {})
        title, routes = step.get("title") or id, step.get("routes") or ()
        note = id if title != id else step.get("kind", "step")
        drawn = [_step(Box(title, note, each.status, each), routes) for each in visits[id]]
        boxes[id] = _grouped(title, note, drawn) if drawn else _step(Box(title, note), routes)
    links = {(id, after): False for id, step in steps.items() for after in step.get("next") or ()}
    return boxes, links | dict.fromkeys(pairwise(child.agent for child in own.children), True)


def _step(box: Box, routes: list[str] | tuple[()]) -> Box:
    boxes, links = _plan(box.execution) if box.execution else ({}, {})
    used = {child.agent for child in box.execution.children} if box.execution else ()
    return _filled(box, boxes | {f"\0{id}": Box(id, "route, not called") for id in routes if id not in used}, links)


def _plan(own: Execution) -> tuple[dict[str, Box], Links]:
    plans = [plan["steps"] for plan in own.said("plan")]
    steps: dict[str, Row] = {step["id"]: step for plan in plans for step in plan}
    step_of = {f"{id}:{item}": id for id, step in steps.items() for item in step.get("for_each") or ()}
    step_of |= {id: id for id in steps}
    members: dict[str, list[Box]] = {step["id"]: [] for plan in plans[-1:] for step in plan}
    for child in own.children:
        members.setdefault(step_of.get(child.label, child.id), []).append(draw(child))
    boxes = {id: _grouped(id, steps.get(id, {}).get("specialist", ""), drawn) for id, drawn in members.items()}
    return boxes, {(a, b): bool(members.get(b)) for b, step in steps.items() for a in step.get("depends_on") or ()}


def _grouped(title: str, note: str, members: list[Box]) -> Box:
    if len(members) < 2:
        return members[0] if members else Box(title, note)
    status = min((member.status for member in members), key=_WORST_FIRST.index)
    return _filled(Box(title, f"{note} × {len(members)}", status), {str(n): m for n, m in enumerate(members)}, {})


def _filled(box: Box, boxes: dict[str, Box], links: Links) -> Box:
    if not boxes:
        return box
    box.inside, numbers = list(boxes.values()), {id: number for number, id in enumerate(boxes)}
    taken = {(numbers[a], numbers[b]): went for (a, b), went in links.items() if a in boxes and b in boxes}
    edges = tuple(taken)
    if not edges and len(boxes) > _NAMED_AT_MOST:
        for each in box.inside:
            each.size = each.size if each.inside else _CELL
    sizes = tuple(each.size for each in box.inside)
    layout = _layout(sizes, edges, "LR")
    if edges and layout[0][0] > _WIDE:
        layout = min(layout, _layout(sizes, edges, "TB"))
    (width, height), centres, paths = layout
    for each, (x, y) in zip(box.inside, centres, strict=True):
        each.at = x - each.size[0] / 2 + _PAD, y - each.size[1] / 2 + _HEAD
    box.edges = [(path, taken[a, b]) for a, b, path in paths]
    box.size = max(width + 2 * _PAD, _LEAF[0]), height + _HEAD + _PAD
    return box


def _needed(edges: tuple[tuple[int, int], ...]) -> list[tuple[int, int]]:
    """Without the edges that others imply. Graphviz takes a minute over 100 steps that each wait for all before."""
    before, implied = defaultdict[int, set[int]](set), defaultdict[int, set[int]](set)
    for a, b in edges:
        before[b].add(a)
    with suppress(CycleError):  # a workflow that loops keeps them all
        for node in list(TopologicalSorter(before).static_order()):
            implied[node].update(*(before[each] | implied[each] for each in before[node]))
    return [(a, b) for a, b in edges if a not in implied[b]]


@lru_cache(maxsize=256)  # a live run keeps its shape while its states change
def _layout(
    sizes: tuple[Point, ...], edges: tuple[tuple[int, int], ...], direction: str
) -> tuple[Point, list[Point], list[tuple[int, int, str]]]:
    from pygraphviz import AGraph  # type: ignore[import-untyped]

    options = {"rankdir": direction, "nodesep": 0.2, "ranksep": 0.5}
    if not edges:
        columns = max(round(len(sizes) ** 0.5 * (1.5 if _CELL in sizes else 0.6)), 1)
        options = {"pack": 4 if _CELL in sizes else 8, "packmode": f"array_it{columns}"}
    elif len(edges) > _MANY_EDGES:
        options |= {"splines": "line", "nslimit": 0.1, "nslimit1": 1, "mclimit": 0.05}
    with _GRAPHVIZ:
        graph = AGraph(directed=True, strict=False, **options)
        graph.node_attr.update(shape="box", label="", fixedsize="true")
        for number, (width, height) in enumerate(sizes):
            graph.add_node(number, width=width / 72, height=height / 72)
        graph.add_edges_from(_needed(edges) if len(edges) > _MANY_EDGES else edges, arrowsize=0.7)
        graph.layout("dot")
        left, bottom, right, top = map(float, graph.graph_attr["bb"].split(","))

        def point(text: str) -> Point:
            x, y = map(float, text.split(",")[-2:])
            return round(x - left, 1), round(top - y, 1)

        def path(spline: str) -> str:
            tip, start, *curve = ("{},{}".format(*point(each)) for each in spline.split())
            return f"M{start}C{' '.join(curve)}L{tip}"

        centres = [point(graph.get_node(number).attr["pos"]) for number in range(len(sizes))]
        paths = [(int(edge[0]), int(edge[1]), path(edge.attr["pos"])) for edge in graph.edges()]
        graph.close()
    return (right - left, top - bottom), centres, paths
