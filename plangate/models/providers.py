"""How OpenAI-compatible providers differ. Every such difference is in this file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Effort = Literal["off", "low", "on"]
Thinking = Mapping[Effort, Mapping[str, Any]]

_LEVELS: dict[Effort, str] = {"off": "none", "low": "low", "on": "medium"}
_STANDARD: Thinking = {effort: {"reasoning_effort": level} for effort, level in _LEVELS.items()}


@dataclass(frozen=True)
class Provider:
    url: str = ""
    key_variable: str | None = None
    example: str = "MODEL"
    thinking: Thinking = field(default_factory=lambda: _STANDARD)
    pin_field: str | None = None
    pin_header: str | None = None
    max_tokens: str = "max_tokens"
    # "sent": whatever reasoning came goes back. "always": the field must be there even when none came.
    reasoning: Literal["sent", "always", "never"] = "sent"


PROVIDERS = {
    "deepseek": Provider(
        "https://api.deepseek.com",
        "DEEPSEEK_API_KEY",
        "deepseek-flash",
        thinking={
            "off": {"thinking": {"type": "disabled"}},
            "low": {"thinking": {"type": "enabled"}, "reasoning_effort": "low"},
            "on": {"thinking": {"type": "enabled"}},
        },
        reasoning="always",
    ),
    "openai": Provider(
        "https://api.openai.com/v1",
        "OPENAI_API_KEY",
        "gpt-5.4",
        pin_field="prompt_cache_key",
        max_tokens="max_completion_tokens",
        reasoning="never",
    ),
    "openrouter": Provider(
        "https://openrouter.ai/api/v1",
        "OPENROUTER_API_KEY",
        "deepseek/deepseek-v4.1-flash",
        thinking={effort: {"reasoning": {"effort": level}} for effort, level in _LEVELS.items()},
        pin_field="session_id",
    ),
    "fireworks": Provider(
        "https://api.fireworks.ai/inference/v1",
        "FIREWORKS_API_KEY",
        "accounts/fireworks/models/deepseek-v4p1-flash",
        pin_field="prompt_cache_key",
        pin_header="x-session-affinity",
    ),
    "digitalocean": Provider("https://inference.do-ai.run/v1", "MODEL_ACCESS_KEY", "deepseek-4-flash"),
    "ollama": Provider("http://localhost:11434/v1"),
    "vllm": Provider("http://localhost:8000/v1"),
    "sglang": Provider("http://localhost:30000/v1", pin_header="x-smg-routing-key"),
    "llamacpp": Provider(
        "http://localhost:8080/v1",
        thinking={
            "off": {"chat_template_kwargs": {"enable_thinking": False}},
            "low": {"chat_template_kwargs": {"enable_thinking": True, "reasoning_effort": "low"}},
            "on": {"chat_template_kwargs": {"enable_thinking": True}},
        },
    ),
}

OVERFLOW = re.compile(
    r"context[_ ]length|context[_ ]size|context ?window|prompt (is )?too long|input tokens exceed", re.IGNORECASE
)
UNKNOWN_FIELD = re.compile(r"(unknown|unrecognized|unexpected|extra) (\w+ ){0,2}(field|param|argument|input)", re.I)
FAILED_FINISHES = ("error", "insufficient_system_resource")
# A tool call that the server's parser missed, in the markup of the common chat templates.
CALL_MARKUP = re.compile(
    r"<tool_call>|<function[=_]|<invoke name=|<[|｜]+(DSML|tool.calls?.begin|python_tag)|\[TOOL_CALLS\]"
)


def cached_tokens(usage: Mapping[str, Any]) -> int | None:
    standard = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    counts = (usage.get("prompt_cache_hit_tokens"), usage.get("cache_read_input_tokens"), standard)
    return max((count for count in counts if count is not None), default=None)
