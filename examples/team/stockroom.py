import csv
from pathlib import Path

from plangate import ToolError, tool


@tool(effect="read")
def stock(item: str) -> dict[str, str]:
    """How many of an item are in stock, and how many are used in a week."""
    with Path(__file__).with_name("stock.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = {row["item"]: row for row in csv.DictReader(file)}
    if item.lower() not in rows:
        raise ToolError(f"There is no item {item!r}. The items are: {', '.join(rows)}.")
    return rows[item.lower()]
