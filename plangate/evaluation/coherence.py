"""The coherence suite: can a model drive plangate? Its shop is made up, so no model knows the answers."""

from pathlib import Path
from typing import Any

from langchain_core.documents import Document
from langchain_core.retrievers import BaseRetriever

from plangate.spec.errors import ToolError
from plangate.spec.team import Agent, Team
from plangate.spec.tool import tool

CASES = Path(__file__).parent / "coherence.yaml"
SETTINGS = {"validation": True, "suggestions": False, "max_depth": 1}
STOCK = {"HX-200": (317, "Norvik"), "LM-450": (86, "Ostrel"), "TB-900": (542, "Quillon")}
DAYS = {"norvik": 19, "ostrel": 23, "quillon": 37}
HANDBOOK = """\
A customer may return an unused part within 45 days of delivery. Parts that were cut to size cannot be returned.
A refund goes to the original means of payment within 6 working days. A restocking fee of 12 percent is taken from it.
The warranty on a pump lasts 3 years. It does not cover frost damage."""


class Handbook(BaseRetriever):
    """All of it for any query, so that the score depends on the model and not on the search."""

    def _get_relevant_documents(self, query: str, **_: Any) -> list[Document]:
        return [Document(HANDBOOK, metadata={"source": "handbook.md"})]


@tool(effect="read")
async def look_up_part(part: str) -> str:
    """A part's stock and its supplier."""
    if (found := STOCK.get(part.strip().upper())) is None:
        raise ToolError(f"There is no part {part}.")
    return f"{found[0]} in stock. The supplier is {found[1]}."


@tool(effect="read")
async def delivery_days(supplier: str) -> str:
    """How long a supplier takes to deliver."""
    if (days := DAYS.get(supplier.strip().lower())) is None:
        raise ToolError(f"There is no supplier {supplier}.")
    return f"{days} days."


TEAM = Team(
    orchestrator=Agent(
        name="lead",
        instructions="You answer for a shop that sells parts. Only your specialists know stock and delivery times.",
        delegates=["warehouse", "purchasing"],
    ),
    specialists=[
        Agent(name="warehouse", description="Knows each part's stock and supplier.", tools=[look_up_part]),
        Agent(name="purchasing", description="Knows each supplier's delivery time.", tools=[delivery_days]),
    ],
    knowledge=Handbook(),
)
