"""The one kind of reply that is not validated: a pleasantry, in answer to a pleasantry."""

import re
from collections.abc import Sequence

from langchain_core.messages import BaseMessage

GREETING = (
    r"(hi|hello|hey|good (morning|afternoon|evening|night)|thanks|thank you|many thanks|cheers|bye|goodbye|see you)"
    r"( there| again| a lot| so much| very much)?"
)
# Only whole phrases that state nothing, so that no claim can be made of them.
COURTESY = (
    rf"{GREETING}|you (are|re) (very )?welcome|my pleasure|any ?time|no problem|take care|(glad|happy) to help"
    r"|have a (good|nice|great) day|(how|what) (can|may) i (help|assist|do for)( you)?( with)?( today)?"
    r"|let me know if you need anything( else)?"
)


def is_small_talk(turn: Sequence[BaseMessage]) -> bool:
    """A turn with a tool call or a repair in it never is."""
    return len(turn) == 2 and _only(GREETING, turn[0]) and _only(COURTESY, turn[1])


def _only(phrases: str, message: BaseMessage) -> bool:
    if not isinstance(message.content, str) or len(message.content) > 200:
        return False
    words = re.sub(r"[\s.,!?'’]+", " ", message.content.lower()).strip()
    return bool(re.fullmatch(rf"(({phrases}) )+", f"{words} "))
