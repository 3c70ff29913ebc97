import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plangate.knowledge import open_knowledge
from plangate.validation.citations import check_citations

REFUNDS = """# Refunds

We refund **any order** within 30 days of [delivery](https://example.com/delivery). The customer’s
bank may take a further week. Orders above 1,000 euros need a manager. Run `refund --all` to repay every order.

## Gifts

Gift cards can never be exchanged for cash.
"""
FILES = {
    "policies/refunds.md": REFUNDS,
    "shipping.md": "Parcels leave the warehouse every weekday at noon.",
    "Staff Handbook (2024).txt": "Everyone has twenty days of paid leave.",
    "gift_cards.md": "They last a year.",
    "a%20b.md": "Saved from a browser.",
    "Travel Rules.md": "Trains are preferred to planes.",
    "返品.md": "返品は商品到着後三十日以内に限ります。",
}
EVIDENCE = """Is it true that you always pay for the return postage? I keep my notes in mine.md.
[shipping.md] Parcels leave the warehouse every weekday at noon.
[old-prices.csv] Wrote out/report.md"""


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    folder = tmp_path_factory.mktemp("citations") / "docs"
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


async def check(place, reply):
    knowledge = open_knowledge(place, place.parent / "home")
    await knowledge.refresh()
    return await check_citations(reply, knowledge, EVIDENCE)


CITING = [
    "It takes 30 days [{}].",
    "It takes 30 days [{}, Refunds > Gifts].",
    "It takes 30 days [`{}`].",
    "It takes 30 days [shipping.md; {}].",
    "It takes 30 days [shipping.md, {}].",
    "It takes 30 days [shipping.md][{}].",
    "It takes 30 days[{}].",
    "It takes 30 days [Source: {}].",
    "It takes 30 days ({}).",
    "It takes 30 days (see {}).",
    "It takes 30 days ({}, Refunds).",
    "It takes 30 days (source: {}).",
    "It takes 30 days, as [the policy]({}) has it.",
    "It takes 30 days.\n\nSource: {}",
    "It takes 30 days.\r\n\r\n**Sources:** shipping.md, `{}`",
    "It takes 30 days.\n\n## Sources\n\n* shipping.md\n* {}",
    "It takes 30 days, see {}#gifts for more.",
    "It takes 30 days: {} p. 3.",
    "According to {}, it takes 30 days.",
    "三十日です【{}】。",
]


@pytest.mark.parametrize("form", CITING)
async def test_a_cited_source_must_exist(place, form):
    for real in "policies/refunds.md", "refunds.md", "Refunds.MD", "./policies/refunds.md", "docs/shipping.md":
        assert await check(place, form.format(real)) == []
    for invented in "returns.md", "legal/refunds.md", "funds.md", "prices.csv":
        [problem] = await check(place, form.format(invented))
        assert f"cites {invented}," in problem


@pytest.mark.parametrize(
    "reply",
    [
        "Twenty days [Staff Handbook (2024).txt].",
        "By train [Travel Rules.md] or (Travel Rules.md, p. 1) or [rules](Travel%20Rules.md).",
        "三十日以内です（返品.md）。詳しくはshipping.md#noon",
        "Put them in setup.txt, then run `pip install -r [setup.txt]` or read(setup.txt).",
        "```\nfiles = [setup.txt]\nSource: setup.txt\n```",
        "Pin them (requirements.txt). Save the list to a file (list.csv).",
        "Formats such as tables (data.csv) are fine, and so is [name].md or *.txt.",
        'Pass ["a.txt", "b.txt"] to it. [Attach invoice.pdf] [put your cv.pdf here]',
        "See [guide.html](https://example.com/guide.html#top) (https://example.com/a.pdf) or example.com/a.html#b.",
        "Your notes [mine.md] are now in [the report](out/report.md).",
        "It is described there [shipping.md, Editing setup.txt].",
        r"A year [gift\_cards.md] [a%20b.md] [source=gift_cards.md] [^gift_cards.md] [@gift_cards.md].",
        "Sources: shipping.md|gift_cards.md",
        "There is no [warranty.md] here, and I could not find a price list (prices.md).",
        "Use pandas (df.to.csv_writer) and [notes.md.bak].",
    ],
)
async def test_what_is_real_or_merely_talked_about_passes(place, reply):
    assert await check(place, reply) == []


QUOTING = [
    '"{}" [refunds.md]',
    "The rule is “{}” ([policies/refunds.md, Refunds]).",
    '*"{}"* — refunds.md',
    "It is plain: '{}' (refunds.md).",
    'refunds.md says: "{}"',
    'According to refunds.md, "{}".',
    'From [refunds.md, Refunds]: "{}"',
    'The policy states that "{}" for all customers [refunds.md].',
    "> {}\n> — refunds.md",
    "> {} [refunds.md]",
    "> {}\n\nSource: refunds.md",
    '> "{}"\n\n[refunds.md]',
    "refunds.md says:\n\n> {}",
]


@pytest.mark.parametrize("form", QUOTING)
async def test_a_quotation_must_be_in_its_source(place, form):
    for faithful in [
        "we refund any order within 30 days of delivery.",
        "The customer's bank may take a *further* week",
        "We refund any order ... 30 days of delivery […] a further week",
        "[T]he customer's bank may take [up to] a further week",
        "Orders above 1000 euros need a manager",
        "Run `refund --all` to repay every order",
    ]:
        assert await check(place, form.format(faithful)) == []
    for altered in "We refund any order within 90 days", "We refund any order within 3", "We refund ... at no cost":
        [problem] = await check(place, form.format(altered))
        assert altered in problem
        assert "refunds.md" in problem


@pytest.mark.parametrize(
    "reply",
    [
        'That is the "cooling-off period" [refunds.md].',
        'It is known as "the thirty day money back rule" [refunds.md].',
        'So "you always pay for the return postage" [refunds.md] is unconfirmed.',
        'refunds.md does not say "all postage is paid by us".',
        'Write something like "I want to return this order" [refunds.md].',
        'Tell them "I want to return this order" and wait 30 days [refunds.md].',
        'I searched for "refunds of digital goods" in refunds.md and found nothing.',
        'Reply with "Sorry, we cannot refund this order" [refunds.md].',
        'Here it is:\n"answer": "Money comes back within a month",\n"source": "refunds.md"',
        'It answers "how long do refunds usually take?" [refunds.md]',
        'A 5" screen costs less than the bigger 7" [refunds.md].',
        "> **Short answer:** you have a month [refunds.md].",
        "> **Note:** money comes back in about a month [refunds.md]",
        'Use `print("this is not in there") ` [refunds.md].',
        '"Parcels leave the warehouse every weekday" [refunds.md] [shipping.md]',
        "「返品は商品到着後三十日以内に限ります」[返品.md]",
    ],
)
async def test_what_is_no_false_quotation_passes(place, reply):
    assert await check(place, reply) == []


async def test_a_source_may_be_cited_by_its_whole_path(place):
    assert await check(place, f"At noon [{place}/shipping.md].") == []


@pytest.mark.parametrize("indent", [None, 2])
async def test_a_structured_reply_is_checked_by_its_texts(place, indent):
    own = "Money comes back within a month"
    for fine in {"answer": own, "source": "refunds.md"}, [own, "[refunds.md]"], ["According to refunds.md, yes", own]:
        assert await check(place, json.dumps(fine, indent=indent)) == []
    [problem] = await check(place, json.dumps({"answer": f'It says "{own}" [refunds.md].'}, indent=indent))
    assert own in problem


async def test_a_quotation_from_another_document_names_it(place):
    [problem] = await check(place, '"Parcels leave the warehouse every weekday" [refunds.md]')
    assert "It is in shipping.md" in problem


async def test_a_quotation_without_spaces_is_checked(place):
    [problem] = await check(place, "「返品は商品到着後九十日以内に限ります」[返品.md]")
    assert "is not in 返品.md" in problem


@pytest.mark.parametrize(
    "unit", ["[", "“", '"a ', " 'a", "`", "a.md ", "[A ", "> a\n", " ", "\n", "Source: a.md, ", "1"]
)
async def test_a_long_hostile_reply_is_still_checked(place, unit):
    """A pattern that took quadratic time would not end within the suite's time limit."""
    problems = await check(place, f'Yes [nothing.md].\n\n"{unit * 200_000}" [shipping.md]')
    assert "cites nothing.md" in problems[0]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from([*"[]()\"'“”`>\n ,#*%.", "shipping.md", ".md", "says", "Source:", "at noon", "x"])))
async def test_any_reply_gets_only_problems_that_name_a_file(place, pieces):
    assert all(".md" in problem for problem in await check(place, "".join(pieces)))
