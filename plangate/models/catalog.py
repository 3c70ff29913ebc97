"""From a model's name to its endpoint and its key."""

from urllib.parse import unquote, urlsplit

from pydantic import SecretStr

from plangate.models.endpoint import Endpoint
from plangate.models.providers import PROVIDERS, Provider
from plangate.spec.errors import InputError
from plangate.spec.settings import DEFAULT_MODEL, Settings, environment


class Models:
    """`base_url` and `api_key` belong to the endpoint of `model`. A name with another provider gets neither."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._endpoints: dict[str, Endpoint] = {}
        found = environment()
        variables = [each.key_variable for each in PROVIDERS.values() if each.key_variable]
        self._keys = {name: SecretStr(key) for name in variables if (key := found.get(name))}
        self._password = SecretStr(unquote(urlsplit(settings.base_url or "").password or ""))

    def __getitem__(self, name: str) -> Endpoint:
        if name not in self._endpoints:
            self._endpoints[name] = self._open(name)
        return self._endpoints[name]

    def redact(self, text: str, shortest: int = 12) -> str:
        for key in (self.settings.api_key, self._password, *self._keys.values()):
            if key and len(key) >= shortest:  # a short one is a placeholder, and may well be a word
                text = text.replace(key.get_secret_value(), "[key]")
        return text

    def _open(self, name: str) -> Endpoint:
        settings = self.settings
        (named, model), (main, _) = _split(name), _split(settings.model)
        main_url = settings.base_url or (main or PROVIDERS["deepseek"]).url
        at_main = named is None or named is (main or _hosted_at(main_url))
        url = named.url if named and not at_main else main_url
        host = _hosted_at(url)
        # DeepSeek's own model id at another address means a gateway in front of DeepSeek.
        provider = named or main or host or (PROVIDERS["deepseek"] if model == DEFAULT_MODEL else Provider())
        variable = host.key_variable if host else None
        own_key = settings.api_key if at_main else None
        key = own_key or self._keys.get(variable or "")
        key_setting = variable if variable and not own_key else "PLANGATE_API_KEY"
        if key and not (key.get_secret_value().isascii() and key.get_secret_value().isprintable()):
            raise InputError(f"{key_setting} holds a character that no key has. Copy the key again.")
        return Endpoint(
            model=model,
            base_url=url,
            api_key=key or SecretStr("none"),
            max_tokens=settings.max_output_tokens,
            disable_streaming=True,  # LangChain's own streaming, which Endpoint replaces
            provider=provider,
            redact=self.redact,
            patience=settings.timeout,
            key_setting=key_setting,
            missing_key=self._no_key(url, variable) if variable and not key else None,
        )

    def _no_key(self, url: str, variable: str) -> str:
        others = [
            f"--model {name}:{each.example} would use your {each.key_variable}"
            for name, each in PROVIDERS.items()
            if each.key_variable in self._keys
        ]
        otherwise = "; ".join(others) or "set PLANGATE_BASE_URL and PLANGATE_MODEL for another server"
        return f"No API key for {url}: set {variable}.\nOr {otherwise}."


def _split(name: str) -> tuple[Provider | None, str]:
    prefix, _, rest = name.partition(":")
    provider = PROVIDERS.get(prefix.lower().replace(".", ""))
    return (provider, rest) if provider and rest else (None, name)  # Ollama's own names hold colons


def _hosted_at(url: str) -> Provider | None:
    """The hosted provider at this address. A local port says nothing of what listens there."""
    origin = urlsplit(url.lower())[:2]
    return next((each for each in PROVIDERS.values() if each.key_variable and urlsplit(each.url)[:2] == origin), None)
