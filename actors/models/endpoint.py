"""Where a model is served, in which dialect, and with which key."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit, urlunsplit

from actors.models.dialects import DIALECTS, Api
from protocol.errors import ConfigError
from protocol.redaction import may_be_secret

LONG_KEY = 16  # A shorter key, such as "EMPTY", could be an ordinary word of a reply.

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\x20-\x7e]*")
_KEY_FRAGMENT = 6
_AZURE_HOSTS = (".openai.azure.com", ".cognitiveservices.azure.com", ".services.ai.azure.com")
_OLLAMA_PORT = ":11434"
_OLLAMA_TAG = re.compile(r"latest|[\d.]+[bm](-.*)?", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Provider:
    base_url: str
    key_variable: str
    api: Api = "chat"
    is_hosted: bool = True
    address_variable: str = ""
    """For a provider at which each user has an address of their own."""


PROVIDERS = {
    "openai": Provider("https://api.openai.com/v1", "OPENAI_API_KEY", "responses"),
    "anthropic": Provider("https://api.anthropic.com/v1", "ANTHROPIC_API_KEY", "messages"),
    "gemini": Provider("https://generativelanguage.googleapis.com/v1beta/openai", "GEMINI_API_KEY"),
    "deepseek": Provider("https://api.deepseek.com/v1", "DEEPSEEK_API_KEY"),
    "groq": Provider("https://api.groq.com/openai/v1", "GROQ_API_KEY"),
    "openrouter": Provider("https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "azure": Provider("", "AZURE_OPENAI_API_KEY", address_variable="AZURE_OPENAI_ENDPOINT"),
    "ollama": Provider("http://127.0.0.1:11434/v1", "", is_hosted=False),
    "litellm": Provider("", "", is_hosted=False),
}
ALWAYS_PRESETS = ("openai", "anthropic", "groq")
"""The other presets' names may also be what users call a model or a server of their own."""


def split_preset(name: str, base_url: str | None) -> tuple[str | None, str]:
    """The preset that a model's name begins with, if any, and the name that its server knows it by."""
    prefix, _, rest = name.partition(":")
    if (preset := prefix.lower()) not in PROVIDERS or not rest:
        return None, name
    if base_url is not None and preset not in ALWAYS_PRESETS:
        is_ollama = _OLLAMA_PORT in base_url and PROVIDERS[preset].is_hosted
        if is_ollama or _OLLAMA_TAG.fullmatch(rest):  # There, a name such as `deepseek:7b` is whole.
            return None, name
    return preset, rest


@dataclass(frozen=True, slots=True)
class Endpoint:
    """One server of a model, with all that is needed to send it a request."""

    model: str
    provider: str | None
    base_url: str
    """Without its query, which may hold a credential. This is what messages and records show."""
    url: str = field(repr=False)
    key: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    api: Api = "chat"
    is_hosted: bool = False
    """Whether the address is a hosted provider's own."""

    @classmethod
    def resolve(
        cls,
        name: str,
        base_url: str | None,
        api_key: str | None,
        api_key_env: str | None,
        headers: Mapping[str, str],
        api: Api | None = None,
    ) -> "Endpoint":
        """A provider's key is read only if the user named that provider, by prefix or by its address."""
        preset, model = split_preset(name, base_url)
        if not model.strip():
            raise ConfigError("the model's name is empty; give the name that the server knows it by")
        headers = _checked(headers)
        if preset == "litellm" and base_url is None:  # LiteLLM knows the address, and where the key is.
            key = _key(api_key, api_key_env or "", needed_by=name if api_key_env else None)
            return cls(model, preset, preset, "", key, headers)
        scheme, host, path, query = _split(_preset_address(name, preset) if base_url is None else base_url)
        home = None if preset == "litellm" else _provider_at(scheme, host)
        # The prefix picks the dialect, but a provider's own host gets its own key.
        provider, issuer = preset or home, home or preset

        variable = api_key_env or (PROVIDERS[issuer].key_variable if issuer else "")
        if (
            preset in ALWAYS_PRESETS
            and home not in ALWAYS_PRESETS
            and not (api_key_env or os.environ.get(variable))
        ):
            variable = PROVIDERS[preset].key_variable  # Many keep an OpenRouter key in OPENAI_API_KEY.
        has_own_key = any(map(may_be_secret, headers))
        key = _key(api_key, variable, needed_by=host if api_key_env or (home and not has_own_key) else None)

        api = api or _usual_api(provider, base_url)
        dialect = DIALECTS[api]
        own_headers = dialect.request_headers(key)
        if issuer == "azure":
            path = path or "/openai/v1"
            if key and api != "messages" and not key.startswith("eyJ"):  # That is an Entra ID bearer token.
                own_headers = {"api-key": key}
        if preset == "litellm":
            return cls(model, preset, f"{scheme}://{host}{path}", str(base_url), key, headers)
        sent = _checked({"Content-Type": "application/json", **own_headers, **headers})
        url = urlunsplit((scheme, host, dialect.request_path(path), query, ""))
        return cls(model, provider, f"{scheme}://{host}{path}", url, key, sent, api, home is not None)

    def secrets(self) -> set[str]:
        """The key, and whatever in the query or the headers could be one."""
        query_values = (pair.partition("=")[2] for pair in urlsplit(self.url).query.split("&"))
        header_values = (value for name, value in self.headers.items() if may_be_secret(name))
        keys = {self.key}
        if self.provider == "litellm":  # It reads the key of whichever provider the name leads to.
            keys |= {value for name, value in os.environ.items() if name.endswith(("_KEY", "_TOKEN"))}
        return {*keys, *query_values, *(value.rpartition(" ")[2] for value in header_values)}

    def scrub(self, text: str) -> str:
        """`text` without any credential of ours. Servers quote a refused key, whole or starred out."""
        for secret in self.secrets():
            if len(secret) >= _KEY_FRAGMENT:
                starts = range(len(secret) - _KEY_FRAGMENT + 1)
                pieces = {secret[start : start + _KEY_FRAGMENT] for start in starts} | {"*" + secret[-4:]}
                text = " ".join(
                    "[key]" if any(piece in word for piece in pieces) else word for word in text.split(" ")
                )
        return text


def _preset_address(name: str, preset: str | None) -> str:
    if name.startswith("hf:"):
        raise ConfigError(f"{name} is a checkpoint that runs in this process; use LocalModel({name[3:]!r})")
    if preset is None:
        raise ConfigError(
            f"say where {name!r} is served: give base_url (--base-url), or write openai:{name} "
            f"or another preset ({', '.join(list(PROVIDERS)[1:])})"
        )
    provider = PROVIDERS[preset]
    if address := provider.base_url or os.environ.get(provider.address_variable):
        return address
    raise ConfigError(f"say where {name!r} is served: give --base-url, or set {provider.address_variable}")


def _provider_at(scheme: str, host: str) -> str | None:
    if scheme == "https" and host.endswith(_AZURE_HOSTS):
        return "azure"
    hosted = (name for name, each in PROVIDERS.items() if each.is_hosted)
    return next((name for name in hosted if PROVIDERS[name].base_url.startswith(f"{scheme}://{host}/")), None)


def _usual_api(provider: str | None, base_url: str | None) -> Api:
    if base_url is not None and provider != "anthropic":  # Few gateways have Responses.
        return "responses" if base_url.partition("?")[0].rstrip("/").endswith("/responses") else "chat"
    return PROVIDERS[str(provider)].api


def _key(given: str | None, variable: str, *, needed_by: str | None) -> str:
    key = (given if given is not None else os.environ.get(variable, "")).strip()
    if not key and needed_by:
        # An odd name is not repeated, as it may be the key itself: `--api-key-env $MY_KEY`.
        shown = variable if variable.isupper() else "named by --api-key-env (a name, not the key)"
        raise ConfigError(f"{needed_by} needs a key, and the environment variable {shown} is not set; set it")
    return key


def _checked(headers: Mapping[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise ConfigError(f"the {name!r} header's name and value must be text; put them in quotes")
        if not _HEADER_VALUE.fullmatch(name + value):
            raise ConfigError(
                f"the {name!r} header or its key holds a line break or a character that is not ASCII; "
                "copy it again"
            )
        if not _HEADER_NAME.fullmatch(name):
            raise ConfigError("a header's name is one word, as in --header 'X-Title: my evaluation'")
    return dict(headers)


def _split(address: str) -> tuple[str, str, str, str]:
    try:
        parts = urlsplit(address.strip())
        usable = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        usable = False
    if "@" in address.partition("?")[0].split("/", 3)[:3][-1]:
        raise ConfigError("base_url must not hold a user or password; pass the key with --api-key-env NAME")
    if not usable:
        raise ConfigError(
            f"base_url must look like http://127.0.0.1:8000/v1, not {address.partition('?')[0]!r}"
        )
    path = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/messages")
    path = path.removesuffix("/responses")
    return parts.scheme, parts.netloc.lower(), path, parts.query
