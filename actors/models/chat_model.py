"""A chat model behind one or more HTTP endpoints."""

import copy
import math
import threading
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from actors.hooks.copies import read_only
from actors.hooks.threads import run_in_thread
from actors.models.client_settings import ClientSettings
from actors.models.dialects import DIALECTS, Api
from actors.models.dialects.responses import CHAT_ONLY
from actors.models.endpoint import LONG_KEY, Endpoint
from actors.models.rate_limits import RateLimits
from actors.models.relaying import Relayed, body_with_settings, with_settings
from actors.models.thinking import may_be_claude, would_stop_thinking
from protocol.chat import Message, ModelCall, Reply
from protocol.context import RuntimeResources, WorkerShare, call_model, current_episode, reachable_episode
from protocol.errors import ConfigError, require_count

if TYPE_CHECKING:
    from actors.models.client import Client

_SILENCE_TIMEOUT = 300.0


class ChatModel:
    """A chat model behind an HTTP API: any OpenAI-compatible server, or a hosted provider.

    Inside a run it uses the runtime's connection pool, and its calls are recorded, journalled and budgeted.
    Outside one, `async with model:` keeps connections open between calls. It needs asyncio.

    Args:
        name: The model's name on your server, or `PRESET:NAME`. The presets are `openai`, `anthropic`,
            `gemini`, `deepseek`, `groq`, `openrouter`, `azure`, `ollama` and `litellm`.
        base_url: The server, such as `http://127.0.0.1:8000/v1`, or a list of servers of the same model.
        api_key: The key. By default a preset's own variable, such as `OPENAI_API_KEY`.
        api_key_env: The name of the environment variable that holds the key.
        temperature: By default the server's own.
        max_tokens: The longest reply. By default the server's own.
        params: Further fields for every request, such as `{"top_p": 0.9}`.
        timeout: Seconds for each request. It is also the longest wait that a server may ask for.
        retries: Further tries for a request that failed for a transient reason.
        max_in_flight: The most requests at once to each server. Below that, the number adapts.
        requests_per_minute: The most for each server.
        tokens_per_minute: The most for each server, input and output together.
        headers: Further HTTP headers for every request.
        ca_file: A PEM file of certificate authorities to trust.
        api: `chat` (chat completions), `responses` or `messages`. By default the preset's, or else `chat`.
        stream: Whether replies are streamed, which changes nothing in them. By default only hosted ones are.
        silence_timeout: Seconds that a stream may be silent. By default 300, or half of a longer `timeout`.

    Raises:
        ConfigError: The address, the key or a setting cannot work.

    Example:
        ```python
        from actors import ChatModel, ChatPolicy

        model = ChatModel("my-model", base_url="http://127.0.0.1:8000/v1", temperature=0.7)
        policy = ChatPolicy(model)
        ```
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
        api: Api | None = None,
        stream: bool | None = None,
        silence_timeout: float | None = None,
    ) -> None:
        def resolve(api: Api | None) -> list[Endpoint]:
            addresses = _addresses(base_url)
            return [
                Endpoint.resolve(name, each, api_key, api_key_env, headers or {}, api) for each in addresses
            ]

        if api is not None and api not in DIALECTS:
            raise ConfigError(f"api (--api) is one of {', '.join(DIALECTS)}, not {api!r}")
        self._endpoints = resolve(api)
        _check_replicas(self._endpoints)
        if self._endpoints[0].provider == "litellm" and (stream or api not in (None, "chat")):
            raise ConfigError(
                "LiteLLM chooses a litellm: model's API, and does not stream; leave both flags out"
            )
        self._model = self._endpoints[0].model
        rate_limits = RateLimits(max_in_flight, requests_per_minute, tokens_per_minute)
        given = {"temperature": temperature, "max_tokens": max_tokens, **(params or {})}
        self._params = {key: value for key, value in given.items() if value is not None}
        check_params(self._params)
        _check_for_api(self._endpoints[0], self._params)
        _check_seconds("timeout (--request-timeout)", timeout)
        silence_timeout = max(_SILENCE_TIMEOUT, timeout / 2) if silence_timeout is None else silence_timeout
        _check_seconds("silence_timeout (--silence-timeout)", silence_timeout)
        require_count("a model's retries (--request-retries)", retries, least=0)
        stream = self._endpoints[0].is_hosted if stream is None else stream
        settings = ClientSettings(
            self._endpoints,
            rate_limits,
            timeout,
            silence_timeout,
            retries,
            ca_file,
            stream,
            frozenset(self._params),
        )
        self._client = self._chat_client = LazyClient(settings)
        if api is None and base_url is None and self._endpoints[0].api == "responses":
            self._chat_client = LazyClient(replace(settings, endpoints=resolve("chat")))
        self._own_resources: RuntimeResources | None = None
        self.name = name
        shown = [endpoint.base_url for endpoint in self._endpoints]
        self.settings = {"model": name, "base_url": shown if shown[1:] else shown[0], **self._params}
        if api is not None:
            self.settings["api"] = api

    def __repr__(self) -> str:
        return f"ChatModel({self.name!r}, base_url={self.settings['base_url']!r})"

    def __getstate__(self) -> dict[str, Any]:
        """A pickled copy has the settings and the key, and makes its own connections."""
        return self.__dict__ | {"_own_resources": None}

    async def __aenter__(self) -> Self:
        self._own_resources = self._own_resources or RuntimeResources()
        return self

    async def __aexit__(self, *_: object) -> None:
        resources, self._own_resources = self._own_resources, None
        if resources is not None:
            await resources.aclose()

    @read_only
    async def complete(self, messages: Sequence[Message], **params: Any) -> Reply:
        """Asks the model for one reply.

        Args:
            messages: The conversation so far.
            **params: Chat-completions fields, such as `tools`, for this request alone.

        Raises:
            ContextOverflow: The messages do not fit the model's context window.
            ModelError: The request failed, and retries did not help.
        """
        return await _call(self, self._request(messages, params))

    def _request(self, messages: Sequence[Message], params: Mapping[str, Any]) -> dict[str, Any]:
        return {"model": self._model, "messages": messages, **self._params, **params}

    def _client_for(self, request: dict[str, Any]) -> "LazyClient":
        """Unless the user chose the API, what only chat completions can do goes there."""
        if self._chat_client is self._client:
            return self._client
        if isinstance(request, Relayed) and request.untranslated:
            return self._chat_client if request.untranslated == "chat" else self._client
        return self._client if all(request.get(name) is None for name in CHAT_ONLY) else self._chat_client

    async def _send(self, request: dict[str, Any], call: ModelCall) -> Reply:
        lazy = self._client_for(request)
        client = lazy.made or await lazy.get(call)
        async with connection_pool(self._own_resources) as pool:
            return await client.call(pool, request, call)

    async def ignores_tools(self) -> bool:
        """Internal: see `MayIgnoreTools`. Only inside a run is the server asked."""
        client = self._client.made or await run_in_thread(self._client.make)
        context = current_episode.get()
        if context is None or not context.resources.on_runtime_thread:
            return False
        return await client.ignores_tools(context.resources)

    def with_params(self, params: Mapping[str, Any]) -> Self:
        """Internal: a copy with further request fields. It shares this model's connections and limits."""
        check_params(params)
        other = copy.copy(self)
        other._params, other.settings = {**self._params, **params}, {**self.settings, **params}
        return other


def preview(
    model: ChatModel, messages: Sequence[Message], params: Mapping[str, Any]
) -> tuple[ModelCall, dict[str, Any]]:
    """The call that `complete` would begin, and the body that it would send if nothing was refused."""
    request = model._request(messages, params)
    call = ModelCall(model._model, provider=model._endpoints[0].provider)
    return call, model._client_for(request).settings.new_writer().write(request, call).body


def speaks(model: ChatModel, api: Api) -> bool:
    """Whether a request in the form of `api` can go to the model untranslated."""
    is_chat_only = any(model._params.get(name) is not None for name in CHAT_ONLY)
    usual = model._chat_client if is_chat_only else model._client
    return api in (usual.settings.endpoints[0].api, model._chat_client.settings.endpoints[0].api)


async def relay(model: ChatModel, messages: Sequence[Message], params: Mapping[str, Any]) -> Reply:
    """`complete` for an agent's translated request. The model's own settings replace the agent's."""
    request = Relayed(with_settings(params, model._params), model=model._model, messages=messages)
    return await _call(model, request)


async def relay_untranslated(
    model: ChatModel, api: Api, body: Mapping[str, Any], headers: Mapping[str, str]
) -> Reply:
    """The same for a request in an API that the model `speaks`. The reply has the server's `body`."""
    body = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
    body["model"] = model._model
    request = Relayed(with_settings(body, model._params))
    request.untranslated, request.headers = api, headers
    if api != "chat":
        request.body = body_with_settings(body, api, model._params)
    return await _call(model, request)


def _call(model: ChatModel, request: dict[str, Any]) -> Awaitable[Reply]:
    return call_model(model._model, request, partial(model._send, request), model._endpoints[0].provider)


def connection_pool(own: RuntimeResources | None = None) -> AbstractAsyncContextManager[RuntimeResources]:
    """The runtime's or, outside a run, the model's `own`. On any other thread it is a new one."""
    resources = own if (context := current_episode.get()) is None else context.resources
    return (
        nullcontext(resources) if resources and resources.on_runtime_thread else aclosing(RuntimeResources())
    )


def lazy_client(model: ChatModel) -> "LazyClient":
    return model._client


def served_name(model: ChatModel) -> str:
    """The model's name without its preset."""
    return model._model


def secrets_of(model: ChatModel) -> set[str]:
    """The model's credentials, as far as they are too long to be ordinary words."""
    return {key for endpoint in model._endpoints for key in endpoint.secrets() if len(key) >= LONG_KEY}


def request_url(model: ChatModel) -> str:
    """Where the model's requests go, without the query."""
    return model._endpoints[0].url.partition("?")[0] or model._endpoints[0].base_url


def share_limits(model: ChatModel, limiters: dict[Any, Any]) -> None:
    """Models that are given one dict share the limits of each endpoint that they have in common."""
    model._client.limiters = model._chat_client.limiters = limiters


class LazyClient:
    """Makes a model's `Client` on first use, since that imports aiohttp and reads certificates."""

    def __init__(self, settings: ClientSettings) -> None:
        self.settings = settings
        self.made: Client | None = None
        self.limiters: dict[Any, Any] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyClient, (self.settings,)

    async def get(self, call: ModelCall) -> "Client":
        if (client := self.made) is None:
            client = await run_in_thread(self.make)
            if (context := reachable_episode()) is not None:  # The budget may have run out meanwhile.
                context.call_waits(call.id, False)
                await context.until_may_send(call.id)
        return client

    def make(self) -> "Client":
        """Blocks. In a worker, the client gets that worker's share of the limits."""
        with self._lock:
            if self.made is None:
                from actors.models.client import Client

                share = context.resources.share if (context := current_episode.get()) else WorkerShare()
                limits = self.settings.rate_limits.for_worker(share)
                self.made = Client(replace(self.settings, rate_limits=limits), self.limiters)
            return self.made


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
        if (endpoint.provider, endpoint.api) != (first.provider, first.api):
            raise ConfigError(
                f"{first.base_url} and {endpoint.base_url} are different providers, "
                "and one model's endpoints must take the same requests; keep one kind"
            )
        seen.add(endpoint.url)


def _check_seconds(name: str, value: Any) -> None:
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        raise ConfigError(f"a model's {name} must be seconds above 0, not {value!r}")


def _check_for_api(endpoint: Endpoint, params: dict[str, Any]) -> None:
    try:
        DIALECTS[endpoint.api].write_request({"model": endpoint.model, "messages": [], **params})
    except (TypeError, KeyError, AttributeError):
        raise ConfigError(
            f"one of {', '.join(params)} cannot be translated for the {endpoint.api} API; "
            "write params (--param) as chat completions takes them"
        ) from None
    if may_be_claude(endpoint) and would_stop_thinking(endpoint.model, params):
        raise ConfigError(
            f"a `tool_choice` that forces a call would turn {endpoint.model}'s thinking off; "
            "leave it out, or say that you mean that with --param reasoning_effort=none"
        )


def check_params(params: Mapping[str, Any]) -> None:
    if taken := params.keys() & {"model", "messages", "stream"}:
        raise ConfigError(f"`{min(taken)}` is the client's to set; leave it out of params (--param)")
    if params.get("n", 1) != 1:
        raise ConfigError("only a reply's first choice is read, so leave `n` out and use samples= (-k)")
    for name, least in (("temperature", 0), ("max_tokens", 1)):
        value = params.get(name, least)
        if not isinstance(value, int | float) or not least <= value < math.inf:
            flag = name.replace("_", "-")
            raise ConfigError(f"{name} (--{flag}) must be a number from {least} up, not {value!r}")
