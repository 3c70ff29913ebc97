"""Visitors per opening hour, by day or by month."""

import csv
import json
import os
import sys
from collections import Counter
from pathlib import Path

by = json.loads(os.environ["STEP_PARAMS_JSON"])["by"]
visitors, hours = Counter(), Counter()
with Path(sys.argv[1]).open(encoding="utf-8-sig", newline="") as file:
    for row in csv.DictReader(file):
        visitors[row[by]] += int(row["visitors"])
        hours[row[by]] += int(row["hours"])
result = {"source": "db/visits.csv", "visitors_per_hour": {key: round(visitors[key] / hours[key], 1) for key in hours}}
Path(os.environ["STEP_OUTPUT_DIR"], "route_result.json").write_text(json.dumps(result))
