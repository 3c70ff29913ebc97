"""Adds up what each team is owed."""

import json
import os
import sys
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

owed = defaultdict(Decimal)
for claim in json.loads(Path(sys.argv[1]).read_text())["claims"]:
    owed[claim["team"]] += Decimal(claim["amount"])
Path(os.environ["STEP_OUTPUT_DIR"], "payments.json").write_text(json.dumps(owed, default=str, indent=2))
print(f"Wrote {len(owed)} payments, {sum(owed.values())} in all.")
