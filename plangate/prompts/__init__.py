"""Every text that a model is given. Long ones have a file each; short ones share notices.toml."""

import re
import tomllib
from functools import cache
from importlib.resources import files

CLOSING = re.compile(r"</(?=data)", re.IGNORECASE)


@cache
def _texts() -> dict[str, str]:
    here = files(__name__)
    texts = {each.name[:-3]: each.read_text("utf-8") for each in here.iterdir() if each.name.endswith(".md")}
    return texts | tomllib.loads((here / "notices.toml").read_text("utf-8"))


def prompt(text: str, /, **values: object) -> str:
    """The named text with its values filled in. A missing value is an error."""
    return _texts()[text].strip().format_map(values)


def sections(*parts: str | None) -> str:
    return "\n\n".join(part for part in parts if part)


def data(text: str, source: str) -> str:
    """Mark text as data in such a way that it can't close its own mark."""
    source = " ".join(source.replace('"', "'").split())
    return CLOSING.sub("< /", f'<data source="{source}">\n{text}') + "\n</data>"


def clip(text: str, limit: int) -> str:
    """At most about `limit` characters: the start and the end, and a note of what lies between."""
    if len(text) <= limit:
        return text
    head, tail = limit - limit // 4, limit // 4
    return f"{text[:head]}\n[{len(text) - limit:,} characters left out]\n{text[len(text) - tail :]}"
