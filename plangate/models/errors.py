"""What an endpoint's failure means for the run."""

import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

from plangate.models.providers import OVERFLOW
from plangate.spec.errors import ProviderError


class SetupError(ProviderError):
    """The key, balance, address or model is wrong. Every agent would meet this, so it ends the run."""


class TooLongError(ProviderError):
    """The request does not fit the model's context."""


class TransientError(ProviderError):
    """Another try may work, after `wait` seconds if the endpoint named a time."""

    def __init__(self, message: str, wait: float | None = None) -> None:
        super().__init__(message)
        self.wait = wait


def failure(status: int | None, said: str, headers: Any, url: str, key_setting: str) -> ProviderError:
    """The error for an HTTP status, or for an error inside a stream, which has none."""
    what = f"{url} answered {status or 'with an error'}: {' '.join(said.split())[:300]}"
    if status == 413 or (status in (None, 400, 422, 500) and OVERFLOW.search(said)):
        return TooLongError(f"{what}\nShorten the request, or set PLANGATE_CONTEXT_TOKENS to the model's limit.")
    if status is None or status in (408, 409, 429) or status >= 500:
        return TransientError(f"{what}\nTry again later, or check PLANGATE_BASE_URL.", _retry_after(headers))
    if status in (401, 403):
        return SetupError(f"{what}\nSet {key_setting} to a key that this endpoint accepts.")
    if status == 402:
        return SetupError(f"{what}\nTop up the account behind {key_setting}.")
    kind = SetupError if status == 404 else ProviderError
    return kind(f"{what}\nCheck PLANGATE_MODEL and PLANGATE_BASE_URL, which usually ends in /v1.")


def _retry_after(headers: Any) -> float | None:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None
