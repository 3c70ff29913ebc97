"""Finds the claims over the limit, and picks the route."""

import csv
import json
import os
import sys
from decimal import Decimal
from pathlib import Path

with Path(sys.argv[1]).open(encoding="utf-8-sig", newline="") as file:
    claims = [row for row in csv.DictReader(file) if any(row.values())]
over = [claim for claim in claims if Decimal(claim["amount"]) > Decimal(os.environ["VAR_LIMIT"])]
out = Path(os.environ["STEP_OUTPUT_DIR"])
(out / "audit.json").write_text(json.dumps({"claims": claims, "over_limit": over}, indent=2))
(out / "route_selection.json").write_text(json.dumps({"select_route": "review" if over else "clean"}))
print(f"{len(over)} of {len(claims)} claims are over the limit.")
