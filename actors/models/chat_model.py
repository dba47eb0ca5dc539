"""A chat model behind one or more HTTP endpoints."""

import math
import threading
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from actors.models.endpoint import Endpoint
from actors.models.pacing import Quota
from actors.threads import on_a_thread
from protocol.chat import Message, Reply
from protocol.errors import ConfigError
from protocol.site import Shared, call_model, current_site

if TYPE_CHECKING:
    from actors.models.client import Client


class ChatModel:
    """Any OpenAI-compatible endpoint, or a preset: `openai:NAME`, `groq:NAME` or `anthropic:NAME`.

    Inside a run it uses the runtime's connection pool and its calls go into the episode's record. Outside
    one, `async with model:` keeps connections open between calls.

    `params` go into every request as they are. `timeout` is for each request, and is also the longest
    wait that a server may ask for.

    `base_url` may be a list of servers of the same model. The number of requests in flight adapts to each
    one, and `max_in_flight` and the two rates limit each one.
    """

    def __init__(
        self,
        name: str,
        *,
        base_url: str | Sequence[str] | None = None,
        api_key: str | None = None,
        api_key_env: str | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        params: Mapping[str, Any] | None = None,
        timeout: float = 600.0,
        retries: int = 5,
        max_in_flight: int | None = None,
        requests_per_minute: float | None = None,
        tokens_per_minute: float | None = None,
        headers: Mapping[str, str] | None = None,
        ca_file: str | None = None,
    ) -> None:
        self._endpoints = [
            Endpoint.resolve(name, address, api_key, api_key_env, headers or {})
            for address in _addresses(base_url)
        ]
        _check_replicas(self._endpoints)
        self._model = self._endpoints[0].model
        self._quota = Quota(max_in_flight, requests_per_minute, tokens_per_minute)
        given = {"temperature": temperature, "max_tokens": max_tokens, **(params or {})}
        self._params = {key: value for key, value in given.items() if value is not None}
        _check(self._params, timeout, retries)
        self._timeout, self._retries, self._ca_file = timeout, retries, ca_file
        self._client: Client | None = None
        self._making_client = threading.Lock()
        self._own_pool: Shared | None = None
        self.name = name
        shown = [endpoint.base_url for endpoint in self._endpoints]
        self.settings = {"model": name, "base_url": shown if shown[1:] else shown[0], **self._params}

    def __repr__(self) -> str:
        return f"ChatModel({self.name!r}, base_url={self.settings['base_url']!r})"

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the settings and the key, and makes its own connections."""
        return self.__dict__ | {"_client": None, "_making_client": None, "_own_pool": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _making_client=threading.Lock())

    async def __aenter__(self) -> Self:
        self._own_pool = self._own_pool or Shared()
        return self

    async def __aexit__(self, *_: object) -> None:
        pool, self._own_pool = self._own_pool, None
        if pool is not None:
            await pool.aclose()

    async def complete(self, messages: Sequence[Message], **params: Any) -> Reply:
        """One reply. `params` are chat-completions fields, such as `tools`, for this request alone.

        Raises `ContextOverflow` if the messages do not fit, and `ModelError` if retries did not help.
        """
        request = {"model": self._model, "messages": messages, **self._params, **params}
        client = self._client or await on_a_thread(self._make_client)
        pool = self._own_pool if (site := current_site.get()) is None else site.shared
        if pool is not None and pool.is_at_hand:
            return await call_model(self._model, request, partial(client.call, pool, request))
        async with aclosing(Shared()) as pool:
            return await call_model(self._model, request, partial(client.call, pool, request))

    async def _ignores_tools(self) -> bool:
        """Whether the server says that it would silently ignore `tools`. For ChatPolicy, inside a run."""
        client = self._client or await on_a_thread(self._make_client)
        site = current_site.get()
        return site is not None and site.shared.is_at_hand and await client.ignores_tools(site.shared)

    def _make_client(self) -> "Client":
        """Blocks, once: it imports aiohttp and reads certificates."""
        with self._making_client:
            from actors.models.client import Client

            self._client = self._client or Client(
                self._endpoints, self._quota.own_share(), self._timeout, self._retries, self._ca_file
            )
            return self._client


def _addresses(base_url: str | Sequence[str] | None) -> Sequence[str | None]:
    if base_url is None or isinstance(base_url, str):
        return [base_url]
    if not isinstance(base_url, Sequence) or not base_url or not all(isinstance(u, str) for u in base_url):
        raise ConfigError("base_url must be an address, or a list of one or more addresses")
    return base_url


def _check_replicas(endpoints: Sequence[Endpoint]) -> None:
    first, seen = endpoints[0], set()
    for endpoint in endpoints:
        if endpoint.url in seen:
            raise ConfigError(f"base_url (--base-url) names {endpoint.base_url} twice; give each server once")
        if endpoint.provider != first.provider:
            raise ConfigError(
                f"{first.base_url} and {endpoint.base_url} are different providers, "
                "and one model's endpoints must take the same requests; keep one kind"
            )
        seen.add(endpoint.url)


def _check(params: Mapping[str, Any], timeout: float, retries: int) -> None:
    if taken := params.keys() & {"model", "messages", "stream"}:
        raise ConfigError(f"`{min(taken)}` is the client's to set; leave it out of params (--param)")
    if params.get("n", 1) != 1:
        raise ConfigError("only a reply's first choice is read, so leave `n` out and use samples= (-k)")
    for name, least in (("temperature", 0), ("max_tokens", 1)):
        value = params.get(name, least)
        if not isinstance(value, int | float) or not least <= value < math.inf:
            raise ConfigError(f"{name} must be a number from {least} up, not {value!r}")
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ConfigError(f"a model's timeout must be seconds above 0, not {timeout!r}")
    if not isinstance(retries, int) or retries < 0:
        raise ConfigError(f"a model's retries must be a whole number from 0 up, not {retries!r}")
