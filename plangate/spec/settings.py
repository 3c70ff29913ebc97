"""Settings, from arguments, PLANGATE_<FIELD> and .env."""

import os
import re
from pathlib import Path
from typing import Annotated, Self

from dotenv import dotenv_values
from pydantic import (
    BaseModel,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, SettingsConfigDict

DEFAULT_MODEL = "deepseek-flash"
Tier = Annotated[int, Field(ge=1, le=3)]


def environment() -> dict[str, str]:
    """The variables that are set, here or else in .env. As with settings, an empty one counts as unset."""
    sources = dotenv_values(".env", encoding="utf-8-sig"), os.environ
    return {name: value.strip() for source in sources for name, value in source.items() if value}


class Price(BaseModel, extra="forbid"):
    """Money for a million tokens. Cached input costs as much as other input unless it has a price."""

    input: NonNegativeFloat
    output: NonNegativeFloat
    cached: NonNegativeFloat | None = None


class Settings(BaseSettings):
    """docs/settings.md describes each field."""

    model_config = SettingsConfigDict(
        env_prefix="PLANGATE_",
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        dotenv_filtering="only_existing",
        hide_input_in_errors=True,
        str_strip_whitespace=True,
    )

    base_url: str | None = Field(default=None, repr=False)  # it may hold a password
    api_key: SecretStr | None = None
    model: str = Field(default=DEFAULT_MODEL, min_length=1)
    critic_model: str | None = None
    tiers: dict[Tier, str] = {}
    embedding_model: str | None = None
    providers: dict[str, str] = {}
    thinking: bool = False
    validation: bool = True
    suggestions: bool = False
    max_depth: NonNegativeInt = 3
    max_fan_out: PositiveInt = 8
    home: Path = Path(".plangate")
    database_url: SecretStr | None = None
    sandbox: bool = True

    timeout: PositiveFloat = 180
    max_retries: NonNegativeInt = 4
    retry_delay: NonNegativeFloat = 0.5
    context_tokens: int = Field(default=128_000, ge=1000)
    max_output_tokens: PositiveInt | None = None
    command_timeout: PositiveFloat = 600

    max_turn_calls: PositiveInt = 200
    max_turn_tokens: PositiveInt = 20_000_000
    max_turn_seconds: PositiveFloat = 12 * 3600
    max_child_calls: PositiveInt = 100
    max_child_tokens: PositiveInt = 10_000_000
    max_child_seconds: PositiveFloat = 2 * 3600
    max_run_tokens: PositiveInt | None = None
    max_run_cost: PositiveFloat | None = None
    prices: dict[str, Price] = {}

    @property
    def postgres(self) -> str | None:
        return self.database_url.get_secret_value() if self.database_url else None

    @property
    def private_paths(self) -> tuple[Path, ...]:
        """Closed to agents even inside their workspace: other conversations, and keys."""
        return self.home, Path(".env")

    @field_validator("base_url")
    @classmethod
    def _is_http(cls, url: str | None) -> str | None:
        if url is not None and not re.match(r"(?i)https?://([^/]*@)?([\w.-]+|\[[\w:.%]+\])(:\d{1,5})?([/?]|$)", url):
            raise ValueError("must start with http:// or https:// and a host, as in http://localhost:8080/v1")
        return url and url.rstrip("/").removesuffix("/chat/completions")

    @field_validator("home")
    @classmethod
    def _is_absolute(cls, home: Path) -> Path:
        return home.expanduser().absolute()

    @model_validator(mode="after")
    def _cost_has_prices(self) -> Self:
        if self.max_run_cost and not self.prices:
            raise ValueError('max_run_cost needs prices, as in {"deepseek-flash": {"input": 0.1, "output": 0.3}}')
        return self
