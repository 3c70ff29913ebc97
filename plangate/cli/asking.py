"""What waits for a person: shown, and answered on a terminal or by the options of `resume`."""

import json
import os
from dataclasses import dataclass, field
from typing import Any

from plangate.cli.output import note
from plangate.spec.errors import InputError


@dataclass
class Answer:
    approve: bool = False
    reject: bool = False
    edit: str | None = None
    text: str | None = None
    ids: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        given = self.approve + self.reject + (self.edit is not None) + (self.text is not None and not self.reject)
        if given > 1 or (self.ids and not given):
            raise InputError("Give one of --approve, --reject, --edit and --answer.")

    def __bool__(self) -> bool:
        return self.approve or self.reject or self.edit is not None or self.text is not None

    def to(self, waiting: dict[str, Any]) -> dict[str, Any]:
        """What to resume with, by the id of each request that this answers."""
        listed = "".join(f"\n[{id[:8]}] {describe(value)}" for id, value in waiting.items())
        if not waiting:
            raise InputError("Nothing in this run waits for an answer. Resume it without one.")
        if not self.ids and len(waiting) > 1:
            raise InputError(f"{len(waiting)} requests wait. Say which with --id.{listed}")
        answers = {}
        for start in self.ids or [""]:
            if len(found := [id for id in waiting if id.startswith(start)]) != 1:
                raise InputError(f"{len(found)} requests have an id that begins with {start!r}. These wait:{listed}")
            answers[found[0]] = self.value(waiting[found[0]])
        return answers

    def value(self, request: Any) -> Any:
        if not (actions := _field(request, "action_requests")):
            if (self.approve or self.reject) and _field(request, "response_type") == "yesno":
                return "yes" if self.approve else "no"
            if self.text is None or self.reject:
                raise InputError(f"This is a question, so give --answer TEXT: {describe(request)}")
            return self.text
        if self.approve or self.reject:
            reason = {"message": self.text} if self.text else {}
            return {"decisions": [{"type": "approve" if self.approve else "reject"} | reason for _ in actions]}
        if self.edit is None or actions[1:]:
            raise InputError(f"Give --approve, --reject or, for a single call, --edit JSON: {describe(request)}")
        try:
            args = json.loads(self.edit)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The edit is not JSON: {error}.") from None
        if not isinstance(args, dict):
            raise InputError(f"An edit is a JSON object of all the arguments, as in {_json(actions[0]['args'])}.")
        return {"decisions": [{"type": "edit", "edited_action": {"name": actions[0]["name"], "args": args}}]}


def describe(request: Any) -> str:
    """Arguments are never shortened: a person approves all of them."""
    if actions := _field(request, "action_requests"):
        return "\n".join(f"{each.get('description', '')}\n  {each['name']} {_json(each['args'])}" for each in actions)
    if not _field(request, "step_id"):
        return request if isinstance(request, str) else _json(request)
    options = f" ({' / '.join(map(str, request['options']))})" if request.get("options") else ""
    return f"{request.get('problem', '')}\n{request.get('question')}{options}".strip()


def can_ask() -> bool:
    return os.isatty(0) and os.isatty(2)


def read(prompt: str) -> str | None:
    """A line, or None at the end of the input."""
    try:
        if can_ask() and prompt == "> ":  # line editing must know the prompt
            return input(prompt).strip()
        note(prompt, end="")
        return input().strip().removeprefix("\ufeff")
    except EOFError:
        return None


def ask_person(waiting: dict[str, Any]) -> dict[str, Any]:
    """The answers that were given before the input ended."""
    answers: dict[str, Any] = {}
    for id, request in waiting.items():
        note(describe(request))
        is_call = _field(request, "action_requests")
        while id not in answers:
            if (said := read("approve, reject [REASON] or edit JSON? " if is_call else "Your answer: ")) is None:
                return answers
            word, _, rest = said.partition(" ")
            chosen = {
                **dict.fromkeys(("approve", "a", "yes", "y"), Answer(approve=True) if not rest else Answer()),
                **dict.fromkeys(("reject", "r", "no", "n"), Answer(reject=True, text=rest)),
                **dict.fromkeys(("edit", "e"), Answer(edit=rest)),
            }
            try:
                if answer := chosen.get(word.lower()) if is_call else Answer(text=said or None):
                    answers[id] = answer.value(request)
            except InputError as error:
                note(error)
    return answers


def _field(request: Any, name: str) -> Any:
    return request.get(name) if isinstance(request, dict) else None


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
