"""`demo`: the built-in team on three short documents. Only the model's replies are scripted."""

import os
from pathlib import Path
from typing import Any

from pydantic import SecretStr
from pydantic_settings import BaseSettings

from plangate.cli.common import DATA, load_settings, load_team
from plangate.cli.driving import drive
from plangate.cli.output import note
from plangate.cli.starting import ticket
from plangate.spec.settings import Settings
from plangate.testing import Reply, Request, ScriptedServer, call, verdict

QUESTION = "My kettle broke after 40 days. Can I get a refund or a repair, and who pays the postage?"
TOPICS = {
    "returns": ("refund days", "Refunds end 30 days after delivery [returns.md]."),
    "warranty": ("warranty repair kettle", "Faults are repaired or replaced for 24 months [warranty.md]."),
    "postage": ("postage label", "The shop pays postage for warranty claims [shipping.md]."),
}
REST = "A fault is repaired or replaced for 24 months [warranty.md], and the shop pays the postage [shipping.md]."


class Place(BaseSettings):
    """The only settings that the demo reads, so that `show` and `view` find its run."""

    model_config = Settings.model_config
    home: Path = Settings.model_fields["home"].default
    database_url: SecretStr | None = None


def _researcher(request: Request) -> Any:
    query, report = next(found for topic, found in TOPICS.items() if f"on {topic}." in request.messages[1]["content"])
    return Reply(report, delay=0.6) if request.turn else call("search_knowledge", query=query)


def _script() -> dict[str, Any]:
    steps = [
        {"id": topic, "specialist": "researcher", "task": f"Find the rules on {topic}.", "check": "Names its source."}
        for topic in TOPICS
    ]
    return {
        "lead": [
            call("call_sub_agent", route_id="researcher", task_id="all", instructions=QUESTION, preferred_tier=1),
            call("write_plan", steps=steps, start=True),
            Reply(f"You can still get a refund, for up to 60 days [returns.md]. {REST}", delay=0.3),
            Reply(f"It is too late for a refund, which ends 30 days after delivery [returns.md]. {REST}", delay=0.3),
        ],
        "researcher": _researcher,
        "critic": [
            call("search_knowledge", query="refund days"),
            verdict(False, "returns.md allows 30 days, not 60, so no refund is due after 40.", "error"),
            verdict(),
        ],
    }


def play(json: bool) -> int:
    place = load_settings(Place)
    os.environ["no_proxy"] = ",".join(
        filter(None, [os.environ.get("no_proxy", os.environ.get("NO_PROXY")), "127.0.0.1"])
    )
    note("The model is scripted, and served on this machine. The graph, the search and the checkpoints are real.")
    note(f"\nQuestion: {QUESTION}\n")
    with ScriptedServer(_script()) as server:
        home, database = place.home.expanduser().absolute(), place.database_url
        settings = Settings.model_construct(base_url=server.url, model="scripted", home=home, database_url=database)
        turn = ticket(settings, {}, None, {"messages": [("user", QUESTION)]})  # not stored: its server won't last
        if status := drive(settings, load_team(None, DATA / "demo"), [turn], json, resumable=False):
            raise SystemExit(status)  # past the server, which would complain of unused steps
    note('\nNext: `plangate show` or `plangate view`. With a real model: plangate ask "..." --docs DIR')
    return 0
