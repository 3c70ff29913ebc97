"""A run as HTML. The templates escape every value, and the page's one script only moves their output about."""

import json
from base64 import b64encode
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import cache, cached_property, partial
from hashlib import sha256
from math import floor, log10
from pathlib import Path
from typing import TYPE_CHECKING, Any

from plangate.record.chunks import digest
from plangate.record.reader import Row
from plangate.spec.errors import InputError
from plangate.viewer import story
from plangate.viewer.drawing import draw
from plangate.viewer.run import Run
from plangate.viewer.tree import Execution

if TYPE_CHECKING:
    from jinja2 import Environment

_DATA = Path(__file__).parent / "data"
_ITEMS_AT_ONCE = 200


def export(
    path: str | Path, id: str | None = None, home: str | Path | None = None, database_url: str | None = None
) -> Path:
    """Write a run, by default the latest, as one HTML file that needs nothing else."""
    page, path = Page(Run.open(id, home, database_url)), Path(path).expanduser()
    html = page.whole(parts=page.parts)
    try:
        path.write_text(html, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"The page can't be written to {path}: {error.strerror}.") from None
    return path


class Page:
    """The overview, and parts by name. A part is fetched, or taken from the exported file, when it is opened."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.start, self.span = run.root.started or 0, run.root.seconds or 0.001

    def whole(self, **more: Any) -> str:
        script = (_DATA / "page.js").read_text(encoding="utf-8")
        allowed = b64encode(sha256(script.encode()).digest()).decode()
        return _templates().get_template("page.html").render(page=self, script=script, allowed=allowed, **more)

    def inline(self) -> str:
        return _macro("overview.html", "inline", self)

    def overview(self, runs: list[Row]) -> str:
        return _macro("overview.html", "overview", self, runs)

    @cached_property
    def graph(self) -> Any:
        return draw(self.run.root)

    @cached_property
    def numbers(self) -> dict[int, int]:
        return {id(call): number for number, call in enumerate(self.run.call_rows)}

    @cached_property
    def misses(self) -> dict[int, Row]:
        return {miss["call"]: miss for miss in self.run.cache_misses}

    @cached_property
    def by_id(self) -> dict[str, Execution]:
        return {each.id: each for each in self.run.executions}

    @cached_property
    def parts(self) -> dict[str, Callable[[], str]]:
        part, said = partial(partial, _macro, "details.html"), story.conversations(self.run)
        parts: dict[str, Callable[[], str]] = {}
        for own in self.run.executions:
            items = said[own.id]
            pages = {
                _key(f"{own.id} {at}", "said"): items[at : at + _ITEMS_AT_ONCE]
                for at in range(0, len(items), _ITEMS_AT_ONCE)
            }
            calls = [call for call in own.calls if call["kind"] == "model"]
            distinct = {(call["agent"], call["system"], call["tools"]): call for call in calls}
            prompts = {_key(prompt, "prompt"): call for prompt, call in distinct.items()}
            # A workflow's own folder holds its plan, every other run, and perhaps its keys.
            folder = own.details.get("folder") if own.kind != "workflow" else None
            parts[_key(own.id)] = part("details", self, own, pages, prompts, folder)
            parts |= {name: part("conversation", self, some) for name, some in pages.items()}
            parts |= {name: part("prompt", call, self.run.shared[call["tools"]]) for name, call in prompts.items()}
            parts |= {_key(folder, "files"): part("files", folder)} if folder else {}
        return parts

    def bar(self, started: float, seconds: float) -> str:
        return f"left:{(started - self.start) / self.span:.3%};width:{seconds / self.span:.3%}"

    def ticks(self) -> Iterator[float]:
        unit = 10.0 ** floor(log10(self.span / 8))
        step = next(unit * each for each in (1, 2, 5, 10) if self.span / (unit * each) <= 8)
        return (step * number for number in range(int(self.span * 0.94 / step) + 1))


def _key(value: object, kind: str = "node") -> str:
    return f"{kind}-{digest(str(value)) % 2**64:x}"


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds * 1000:.0f} ms" if 0 < seconds < 1 else f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def _macro(template: str, name: str, *args: Any) -> str:
    return str(getattr(_templates().get_template(template).module, name)(*args))


@cache
def _templates() -> "Environment":
    from jinja2 import Environment, FileSystemLoader

    templates = Environment(loader=FileSystemLoader(_DATA), autoescape=True, trim_blocks=True, lstrip_blocks=True)
    templates.globals |= {"story": story, "identity": id}
    templates.filters |= {
        "key": _key,
        "duration": _duration,
        "date": lambda at: f"{datetime.fromtimestamp(at or 0):%Y-%m-%d %H:%M:%S}",
        "number": lambda value: "–" if value is None else f"{value:,}",
        "share": lambda value: "–" if value is None else f"{value:.0%}",
        "text": lambda value: value if isinstance(value, str) else json.dumps(value, indent=1, ensure_ascii=False),
    }
    return templates
