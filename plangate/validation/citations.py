"""What code can check of a reply's citations."""

import re

from plangate.knowledge import Knowledge

CITATION = re.compile(r"\[([\w./-]{1,200}\.(?:md|txt|rst|html|pdf|docx|csv))(?:,[^\[\]\n]{0,200})?\](?!\()")


async def check_citations(reply: str, knowledge: Knowledge, evidence: str) -> list[str]:
    """The reply's faulty citations, worded for the model that must repair them."""
    return [
        f"The reply cites {name}, which is not among the documents. Cite a source that a search returned."
        for name in dict.fromkeys(CITATION.findall(reply))
        if name not in evidence and await knowledge.text(name) is None
    ]
