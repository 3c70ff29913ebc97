"""What code can check of a reply's citations: each cited source exists, and each quotation is in its source.

A false rejection costs more than a miss, since the critic reads the reply next. So only what is plainly a citation or
a quotation is checked. Every pattern looks a bounded way ahead or can't overlap itself, so time is linear.
"""

import asyncio
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from urllib.parse import unquote

import orjson

from plangate.knowledge import Knowledge

MOST = 50  # file names, and quotations, that are checked in one reply
NEAR = 200  # characters of context

ENDING = r"\.(?:md|mdx|markdown|txt|rst|html?|pdf|docx|csv|tsv)(?![a-z0-9_/-]|\.[a-z])"
FILE = re.compile(rf"(?i)(?<=[\w)]){ENDING}")
JSON_TEXT = re.compile(r'"(?:[^"\\]|\\.)*"')
FENCED = re.compile(r"(?ms)^[ \t>]*(```|~~~).*?(?:\1|\Z)")
UNSPOKEN = re.compile(
    r"(?i)(?:\[[^\[\]\n]{0,200}\]\()?(?:https?://|www\.|\.(?:com|org|net|io|dev|gov|edu)/)[^\s)\]\"”]+|`[^`\n]+`"
)
NAME_IN_CODE = re.compile(rf"(?i)`[\w./ -]+{ENDING}(?:#[\w-]+)?`")

# These are matched against what stands before a file's name, ...
TITLE_WORDS = re.compile(r"\b(?:[A-Z0-9][\w&-]* )+$")
SPACED = r"(?:[\w/-]+/(?:[\w-]+ )+)?"
BRACKET = re.compile(rf"(?i)(?:\[|【|\]\(|\[[^\[\]]*(?:;|{ENDING},) )(?:see |cf\. )?{SPACED}$")
LABEL = r"(?:sources?|references?|citations?|来源|出典)"
LABELLED = re.compile(
    rf"(?im)(?:(?:^\W*|[(\[]|[.!?] ){LABEL}[:：] ?(?:[^\n]*{ENDING}[^\n]*[,;] )?|according to |^\W*{LABEL}:?\s*\n"
    rf"(?: *(?:[-•]|\d+\.) [^\n]*\n)* *(?:[-•]|\d+\.) ){SPACED}\Z"
)
PARENTHESIS = re.compile(r"(?i)(?:(?<![a-z0-9_])\(|（)(?:see )?$")
OF_FILES = re.compile(r"(?i)\b(?:file|page|name|call|sav|creat|export|writ|wrote|open|upload|attach)[^.!?\n]{0,60}$")
ABSENT = re.compile(r"(?i)(?:\bno |(?:not|n['’]t) (?:find|see|locate)\b[^.!?,;\n]{0,60})[\[(]$")
# ... and these against what follows it.
PLACE = re.compile(r"(?i)#\w|,? \(?(?:pp?\.|page) ?\d")
CLOSED = re.compile(r"(?i)[\]】)）,;:#]| [-–—>§|]| ?\(?(?:pp?\.|page) ?\d")
COMMON = re.compile(r"(?i)(?:readme|changelog|contributing|license|requirements|robots|index|cmakelists)\.")

QUOTED = re.compile(
    r'(?<![a-zA-Z0-9])"(?=\S)([^"]+)"|“([^“”]+)”|„([^„“]+)“|«([^«»]+)»|「([^「」]+)」'
    r"|(?<![\w'’])['‘](?=[^\W\d])((?:[^'‘’\n]|(?<=\w)['’](?=\w))+)['’](?!\w)"
)
BLOCK = re.compile(r"(?m)(?:^ {0,3}>.*\n?)+")
SAYS = re.compile(
    r"(?i)(?:\b(?:says?|states?|reads|notes|writes|explains|puts it)(?: that)?|according to .*,)[:,]?\s*$"
)
NO_QUOTATION = re.compile(
    r"(?i)(?:\b(?:not|never|no|nothing|nowhere|like|such as|example|e\.g|called|known as|term|means?|words|you|your"
    r"|draft|translat\w+|paraphras\w+|summar\w+|short|searched|query|reply with|tell)\b|n['’]t\b)"
    r"[^.!?\n]{0,60}\s*$"
)
CALLOUT = re.compile(r"(?i)\W*(?:short answer|note|tip|warning|important|caution|summary|answer|tl;dr)\b")
GAPS = re.compile(r"\.\.\.|…|\[[^\[\]]{0,80}\](?!\()|[.!?]\s|[。\n]")
MARKUP = re.compile(r"\]\([^()\s]{0,300}\)|\]\[[\w -]{0,40}\]|\[\^?\d{1,3}\]|</?\w[^<>]{0,200}>|&\w{2,8};")


@dataclass(frozen=True)
class Mention:
    start: int
    end: int
    names: tuple[str, ...]  # the last word, then what the name may be if it holds spaces or brackets
    cited: bool


async def check_citations(reply: str, knowledge: Knowledge, evidence: str) -> list[str]:
    """The reply's faulty citations and quotations, worded for the model that must repair them."""
    mentions, quotations = await asyncio.to_thread(_parse, reply)
    problems = []
    texts: dict[str, str | None] = {}
    found: dict[Mention, str] = {}
    for mention in mentions:
        for name in mention.names:
            if name not in texts:
                texts[name] = await knowledge.text(name)
            if texts[name] is not None:
                found[mention] = name
                break
        else:
            name = mention.names[0]
            if mention.cited and not await asyncio.to_thread(_occurs, name, evidence):
                problems.append(
                    f"The reply cites {name}, which is not among the documents. Search for the claim and cite the "
                    "source exactly as the result names it, or drop the claim."
                )
    readings: dict[str, str] = {}
    for quotation, near in quotations:
        sources = list(dict.fromkeys(found[mention] for mention in near if mention in found))
        held = [texts[name] or "" for name in sources]
        if not sources or await asyncio.to_thread(_holds, held, quotation, readings):
            continue
        advice = "Copy the source's exact words, or say it in your own without quotation marks."
        if await asyncio.to_thread(_holds, [evidence], quotation, readings):
            # They may be the user's words or a tool's. Only another document's are a fault.
            other = [p.source for p in await knowledge.search(quotation) if _holds([p.text], quotation, readings)]
            if not other:
                continue
            advice = f"It is in {other[0]}: cite that."
        problems.append(
            f'The quotation "{" ".join(quotation.split())[:NEAR]}" is not in {" or ".join(sources)}. {advice}'
        )
    return list(dict.fromkeys(problems))


def _parse(reply: str) -> tuple[list[Mention], list[tuple[str, list[Mention]]]]:
    """The file names, and each attributed quotation with the names that stand near it."""
    with suppress(orjson.JSONDecodeError):  # a structured reply's own quotation marks quote nothing
        orjson.loads(reply)
        reply = "\n\n(JSON.)\n\n".join(map(orjson.loads, JSON_TEXT.findall(reply)))
    reply = FENCED.sub("\n", reply.replace("\r\n", "\n"))
    reply = re.sub(r"(?m)^( *)\* ", r"\1- ", reply).replace("*", "").replace("\\_", "_")
    reply = UNSPOKEN.sub(lambda code: code[0][1:-1] if NAME_IN_CODE.fullmatch(code[0]) else code[0], reply)
    prose = UNSPOKEN.sub(lambda code: "_" * len(code[0]), reply)  # as long as the reply, so that places agree
    mentions = [_mention(prose, ending) for ending in islice(FILE.finditer(prose), MOST)]
    return mentions, [
        (reply[start:end], [m for m in mentions if start - 2 * NEAR < m.end < end + 2 * NEAR])
        for start, end in islice(_quotations(prose, mentions), MOST)
    ]


def _mention(prose: str, ending: re.Match[str]) -> Mention:
    left, after = prose[max(0, ending.end() - 2 * NEAR) : ending.end()], prose[ending.end() : ending.end() + 20]
    line = left.rpartition("\n")[2][-NEAR:]
    starts = [word.start() for word in re.finditer(r"[^\s\[(\"'“‘（【:：,，;。、—<=|+@^]+", line)][::-1][:10]
    written = [re.sub(r"^(?:\.{0,2}/)+", "", line[start:]) for start in starts]
    names = [*map(unquote, written), *written]
    last = line[starts[0] :]
    before = left[: -len(last)]
    if PARENTHESIS.search(before) and not BRACKET.search(before):
        # "Refunds take 30 days (policy.md)." cites; "Save it to a file (notes.md)." does not.
        closing = re.match(r"[)）] ?(?:[.,;。\n]|$)|[,;]", after) and not OF_FILES.search(before)
        cited = bool((closing and not COMMON.match(last)) or PLACE.match(after))
    else:
        if re.match("[A-Z0-9]", last):  # "[Travel Rules.md]" is one name; "[Attach invoice.pdf]" is not
            before = TITLE_WORDS.sub("", before)
        cited = bool((BRACKET.search(before) and CLOSED.match(after)) or LABELLED.search(before) or PLACE.match(after))
    if unspaced := re.search(r"[^\x00-\x7f]([!-~]+)$", names[0]):  # Chinese and Japanese run on into a name
        names.append(unspaced[1])
    return Mention(ending.end() - len(last), ending.end(), tuple(names), cited and not ABSENT.search(before))


def _quotations(prose: str, mentions: list[Mention]) -> Iterator[tuple[int, int]]:
    spans = [(*m.span(m.lastindex or 0), *m.span(), False) for m in QUOTED.finditer(prose)]
    spans += [(*m.span(), *m.span(), True) for m in BLOCK.finditer(prose) if not re.search('["“«「]', m[0])]
    for start, end, opens, closes, block in spans:
        if block and (inside := [m.start for m in mentions if start < m.start < end]):
            end = closes = start + len(
                re.sub(r"(?i)(?:[\[(—–]|--|source:)[^\[(\n]{0,80}$", "", prose[start : inside[0]])
            )
        words = prose[start:end]
        long = len(re.findall(r"[\u0e00-\u0eff]{4}|[\u3040-\u9fff]{2}|[^\W\u0e00-\u9fff][^\s]*", words)) >= 4
        if not long or "\n\n" in words or words.rstrip().endswith("?") or (block and CALLOUT.match(words)):
            continue
        lead = prose[max(0, opens - NEAR) : opens]
        says = SAYS.search(lead)
        if NO_QUOTATION.search(lead):
            continue
        follows = r"[^.!?\n]*" if says else r"(?i)\W*(?:(?:source|see|from|in)\b\W*)?(?:[\w/-]+ ){0,4}"
        for m in mentions:
            if 0 <= m.start - closes < NEAR:
                gap = prose[closes : m.start]
                opened = says or re.search(r"(?i)[\[(（【—–]|--|source|^ ?(?:from|in) $", gap)
                close = block or lead.endswith("> ") or "\n\n" not in gap
                attributed = opened and close and (says or '"' not in gap) and re.fullmatch(follows, gap)
            elif 0 <= opens - m.end < NEAR:
                gap = prose[m.end : opens]
                attributed = re.fullmatch(r"[^.!?\n]*\s*" if says else r"(?:,[^\]\n]*)?[\])]?[:：]\s*", gap)
            else:
                continue
            if attributed:
                yield start, end
                break


def _occurs(name: str, evidence: str) -> bool:
    name = re.escape(name.casefold())
    return re.search(rf"{name}(?<![a-z0-9_-]{name})", evidence.casefold()) is not None


def _holds(texts: list[str], quotation: str, readings: dict[str, str]) -> bool:
    """Whether each sentence of the quotation, less what it leaves out or puts in, is in one of the texts."""
    for text in texts:
        if text not in readings:  # as it is written, and as it is shown
            readings[text] = f"{_plain(text)} {_plain(MARKUP.sub('', text))}"
    parts = [_plain(MARKUP.sub("", part)) for part in GAPS.split(quotation)[:MOST]]
    return all(any(part in readings[text] for text in texts) for part in parts)


def _plain(text: str) -> str:
    """Letters and digits alone. Numbers keep their edges, so that 3 is not found in 30, nor 35 in 3.5."""
    text = unicodedata.normalize("NFKC", text).casefold()
    return re.sub(r"[^\w|]|_", "", re.sub(r"\d+", r"|\g<0>|", re.sub(r"(?<=\d),(?=\d{3})|\|", "", text)))
