"""A file's text, as sections under their headings."""

import csv
import io
import logging
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from pathlib import Path
from statistics import median_high

MAX_TEXT_MB = 20
MAX_FILE_MB = 200  # PDF and Word files are mostly pictures

Section = tuple[str, int | None, str]  # heading, page, text
Title = tuple[int, int, int, str]  # first line, line after, level, words


def is_document(path: str) -> bool:
    return path[path.rfind(".") :].lower() in READERS


def sections(path: Path) -> Iterable[Section]:
    """Raises whatever the format's library raises."""
    reader = READERS[path.suffix.lower()]
    if reader is None:
        raise ValueError("this format is not read; save it as PDF, .docx or CSV")
    _limit(path.stat().st_size, MAX_FILE_MB if reader in (_pdf, _word) else MAX_TEXT_MB)
    return reader(path)


def _limit(size: int, megabytes: int) -> None:
    if size > megabytes * 1_000_000:
        raise ValueError(f"it holds more than {megabytes} MB; split it")


def _read(path: Path) -> str:
    return path.read_text("utf-8-sig")


def _under(titles: Iterable[Title], lines: list[str]) -> Iterator[Section]:
    trail: dict[int, str] = {}
    start = 0
    for first, after, level, words in [*titles, (len(lines), 0, 0, "")]:
        text = "\n".join(lines[start:first]).strip()
        if not text and trail and level <= max(trail):
            text = trail[max(trail)]  # a heading with nothing under it would be lost
        yield " > ".join(filter(None, trail.values())), None, text
        trail = {above: each for above, each in trail.items() if above < level} | {level: words}
        start = after


def _markdown(text: str) -> Iterator[Section]:
    from markdown_it import MarkdownIt

    front_matter = re.match(r"---\n(?=\w+:).*?\n---\n", text, re.DOTALL)  # its last line would read as a heading
    skipped = front_matter[0].count("\n") if front_matter else 0
    lines = text.split("\n")
    tokens = MarkdownIt().disable("inline").parse("\n" * skipped + "\n".join(lines[skipped:]))
    titles = [
        (token.map[0], token.map[1], int(token.tag[1]), tokens[n + 1].content)
        for n, token in enumerate(tokens)
        if token.type == "heading_open" and token.map
    ]
    return _under(titles, lines)


def _rest(path: Path) -> Iterator[Section]:
    """reST is kept as it is written, because docutils drops the content of every Sphinx directive."""
    text = re.sub(r":(?:\w{1,12}:){1,2}`[~!]?([^`]{1,200})`", r"`\1`", _read(path))
    lines = ["", *(line.rstrip() for line in text.split("\n"))]
    styles: dict[tuple[str, bool], int] = {}
    titles = []
    for n, (above, words, under) in enumerate(zip(lines, lines[1:], lines[2:], strict=False), 1):
        ruled = len(set(under)) == 1 and under[0] in "=-~^\"'`#*+:._" and len(under) >= min(len(words), 4)
        if ruled and re.search(r"\w", words) and (above == under or not (above or words[0].isspace())):
            level = styles.setdefault((under[0], above == under), len(styles) + 1)
            titles.append((n - 1, n + 2, level, words.strip().replace("`", "")))
    return _under(titles, lines)


def _html(markup: str | bytes) -> Iterator[Section]:
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(markup, "html.parser")
    for furniture in page.select("script, style, template, nav, [role=navigation], a.headerlink"):
        furniture.extract()
    converter = MarkdownConverter(
        heading_style="atx", strip=["a", "img"], escape_underscores=False, escape_asterisks=False
    )
    return _markdown(converter.convert_soup(page).replace("\r\n", "\n").replace("\r", "\n"))


def _word(path: Path) -> Iterator[Section]:
    import mammoth  # type: ignore[import-untyped]

    with zipfile.ZipFile(path) as archive:
        _limit(sum(part.file_size for part in archive.infolist() if part.filename.endswith(".xml")), MAX_TEXT_MB)
    with path.open("rb") as file:
        return _html(mammoth.convert_to_html(file, convert_image=lambda image: []).value)


def _pdf(path: Path) -> list[Section]:
    from pypdf import PdfReader

    logging.getLogger("pypdf").setLevel(logging.ERROR)  # it warns of every flaw that it repairs
    pages: list[Section] = []
    size = 0
    with PdfReader(path) as reader:
        if reader.is_encrypted and not reader.decrypt(""):
            raise ValueError("it needs a password; save a copy without one")
        for number, page in enumerate(reader.pages, 1):
            text = page.extract_text()
            _limit(size := size + len(text), MAX_TEXT_MB)
            pages.append(("", number, text))
    if not any(text.strip() for _, _, text in pages):
        raise ValueError("it has no text; if it is a scan, run OCR on it")
    return pages


def _table(path: Path) -> list[Section]:
    """Each value is written with its column's name, so that a row makes sense in any passage."""
    text = _read(path)

    def evenness(delimiter: str) -> tuple[int, int]:
        widths = Counter(map(len, csv.reader(text[:20_000].split("\n"), delimiter=delimiter)))
        return max(((rows, width) for width, rows in widths.items() if width > 1), default=(0, 0))

    delimiter = max("\t;,|", key=evenness)
    rows = [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(text), delimiter=delimiter)]
    if not (rows := list(filter(any, rows))):
        return []
    # The header is the first row that reaches as far to the right as most do. A title above it does not.
    reaches = [max(n for n, cell in enumerate(row) if cell) for row in rows[:20]]
    top = next(n for n, reach in enumerate(reaches) if reach >= median_high(reaches))
    lines = [", ".join(filter(None, row)) for row in rows[: top + 1]]
    for row in rows[top + 1 :]:
        lines.append("; ".join(f"{n}: {cell}" if n else cell for n, cell in zip_longest(rows[top], row) if cell))
    return [("", None, "\n".join(lines))]


READERS: dict[str, Callable[[Path], Iterable[Section]] | None] = {
    **dict.fromkeys([".md", ".markdown", ".mdx"], lambda path: _markdown(_read(path))),
    **dict.fromkeys([".txt", ".text"], lambda path: [("", None, _read(path))]),
    **dict.fromkeys([".html", ".htm"], lambda path: _html(path.read_bytes())),
    **dict.fromkeys([".csv", ".tsv"], _table),
    ".rst": _rest,
    ".pdf": _pdf,
    ".docx": _word,
    # People would expect these to be searched, so each is named instead of passed over.
    **dict.fromkeys([".doc", ".odt", ".rtf", ".xls", ".xlsx", ".ods", ".ppt", ".pptx", ".odp", ".epub"]),
}
