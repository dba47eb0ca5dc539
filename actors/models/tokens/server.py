"""Sampling ids from a server, through the same client as chat: its limits, retries and outages."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from actors.models.chat_model import ChatModel, LazyClient, connection_pool, lazy_client, served_name
from actors.models.client_settings import ClientSettings
from actors.models.failures import RequestFailure, Sent, diagnose
from actors.models.replies import count_at, field_of, make_reply, token_ids
from actors.models.request_writer import RequestWriter, Written
from actors.models.template import ChatTemplate
from actors.models.tokens.apis import APIS, TokenApi
from actors.models.tokens.samplers import ABORTED, Piece
from protocol.chat import ModelCall, Reply
from protocol.context import RuntimeResources
from protocol.errors import ConfigError, FatalModelError
from protocol.token_ids import TokenIds

_NO_SUCH_ROUTE = (403, 404, 405)
_TEST_TEXT = "Tokenizers differ: 12,345 naïve épisodes_per_run()"


class ServerSampler:
    def __init__(self, model: ChatModel) -> None:
        chat = lazy_client(model)
        if chat.settings.endpoints[0].provider is not None:
            raise ConfigError(
                f"{model.name} is a provider's model, which takes no token ids; "
                "exact tokens need your own vLLM, SGLang or llama.cpp server (--base-url)"
            )
        given = {each.name: getattr(chat.settings, each.name) for each in fields(ClientSettings)}
        self._chat, self._client = chat, LazyClient(_TokenSettings(**given))
        self._name = served_name(model)
        self._has_checked_tokenizer = False
        self._window: int | None = None

    async def sample(
        self, prompt: TokenIds, params: dict[str, Any], call: ModelCall, template: ChatTemplate
    ) -> Piece:
        self._client.limiters = self._chat.limiters
        client, request = await self._client.get(call), _Request(model=self._name, prompt=prompt, **params)
        request.window = self._window
        async with connection_pool() as pool:
            await client.call(pool, request, call)
            if not self._has_checked_tokenizer:
                await self._check_tokenizer(pool, template)
        return request.answer

    async def _check_tokenizer(self, pool: RuntimeResources, template: ChatTemplate) -> None:
        """With another model's tokenizer, the server would read nonsense and complain of nothing."""
        assert self._client.made is not None
        body = {"model": self._name, "prompt": _TEST_TEXT, "content": _TEST_TEXT, "add_special_tokens": False}
        answer = await self._client.made.ask(pool, "/tokenize", body)
        theirs, self._window = token_ids(field_of(answer, "tokens")), count_at(answer, "max_model_len")
        # The first token may differ by the space that some tokenizers put in front.
        if theirs and theirs[-8:] != template.tokenize(_TEST_TEXT)[-8:]:
            raise FatalModelError(
                f"the server's tokenizer is not the one given for {self._name}; name its own (--tokenizer)"
            )
        self._has_checked_tokenizer = True


class _Request(dict[str, Any]):
    answer: Piece
    window: int | None = None
    """The most tokens that the server's context holds, if it has said."""


@dataclass(slots=True)
class _Written(Written):
    api: TokenApi = APIS[0]


class _TokenWriter(RequestWriter):
    """Tries each of `APIS` until the server has one. That costs no retry, as a refused parameter does not."""

    _api_index = 0
    _has_answered = False

    def write(self, request: dict[str, Any], call: ModelCall) -> Written:
        api = APIS[self._api_index]
        params = {api.names.get(name, name): value for name, value in request.items()}
        if api.needs_max_tokens and isinstance(request, _Request) and request.window:
            params.setdefault("max_tokens", max(1, request.window - len(request["prompt"])))
        body = api.write(params.pop("model"), params.pop("prompt"), params)
        return _Written(request, body, path=api.path, api=api)

    def tiny_request(self, model: str) -> dict[str, Any]:
        return _Request(model=model, prompt=[0], max_tokens=1)

    def read_reply(self, body: Any, call: ModelCall, written: Written) -> Reply:
        assert isinstance(written, _Written)
        assert isinstance(written.request, _Request)
        piece = written.request.answer = written.api.read(body)
        self._has_answered = True
        if (
            written.api.needs_max_tokens
            and "max_tokens" not in written.body
            and piece.finish_reason == "length"
        ):
            piece.finish_reason = ABORTED  # By a limit that nobody asked for, so the reply goes on.
        return make_reply(call, "")

    def read_failure(
        self, status: int, headers: Mapping[str, str], error: dict[str, Any], written: Written
    ) -> RequestFailure:
        assert isinstance(written, _Written)
        names = {name: name for name in written.request if name not in ("model", "prompt")}
        names |= {own: name for name, own in written.api.names.items() if name in names}
        failure, index = diagnose(status, headers, error, Sent(names)), APIS.index(written.api)
        if status in _NO_SUCH_ROUTE and (index < self._api_index or not self._has_answered):
            if index + 1 < len(APIS):
                self._api_index = max(self._api_index, index + 1)
                return replace(failure, kind="drop")
            self._api_index = 0  # The cause may be the model's name, which can be served later.
        if failure.kind in ("drop", "reply_limit"):
            return replace(failure, kind="fatal", detail="change or remove that setting")
        return failure


@dataclass(frozen=True, slots=True)
class _TokenSettings(ClientSettings):
    def new_writer(self) -> RequestWriter:
        return _TokenWriter(self.endpoints[0], stream=False, set_by_user=self.set_by_user)
