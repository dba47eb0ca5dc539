"""Writing requests that one model's server will take, and learning from those that it refuses."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from actors.models.caching import with_cache_marks
from actors.models.dialects import DIALECTS
from actors.models.endpoint import Endpoint
from actors.models.failures import RequestFailure, Sent, diagnose
from actors.models.histories import translated
from actors.models.provider_fields import field_names, for_provider, without_refused
from actors.models.relaying import Relayed, kept_body
from actors.models.thinking import may_be_claude, would_stop_thinking
from protocol.chat import PROVIDER_FIELDS, Message, ModelCall, Reply
from protocol.context import current_episode
from protocol.errors import FatalModelError, ModelError, explain
from protocol.logs import log

_OTHER_NAME = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_DISPENSABLE = frozenset(
    {"seed", "logprobs", "top_logprobs", "return_token_ids", "stream", "stream_options", "store"}
    | {"cache_control", "prompt_cache_key", "prompt_cache_options", "user", "metadata"}
    | {"client_metadata", "safety_identifier", "prompt_cache_retention"}
    | {"temperature", "top_p"}  # A model that refuses these has only one way to sample.
)
"""Parameters that may be left out to get an answer."""
_OF_SEVERAL_VALUES = ("reasoning_effort", "temperature", "top_p")
"""A server may refuse one value of these and take another, and an agent's calls may differ in them."""
_WAYS_TO_ASK = frozenset({"tool_choice", "response_format", "parallel_tool_calls"})
"""These may be left out too, unless the user set them: a policy also says in words what it wants."""


@dataclass(slots=True)
class Written:
    """One request, as it is sent."""

    request: dict[str, Any]
    """In chat-completions form."""
    body: dict[str, Any]
    """In the endpoint's dialect."""
    relayed: Relayed | None = None
    """The request as an agent made it, if one did."""
    path: str | None = None
    """Where on the server it goes, if not to the dialect's own route."""

    @property
    def headers(self) -> Mapping[str, str] | None:
        return self.relayed.headers if self.relayed is not None else None


class RequestWriter:
    """All of a model's calls share one, so that a refusal is learned once."""

    def __init__(self, endpoint: Endpoint, *, stream: bool, set_by_user: Collection[str]) -> None:
        self.dialect = DIALECTS[endpoint.api]
        self._api, self._stream = endpoint.api, stream
        self._set_by_user = set_by_user
        self._dispensable = _DISPENSABLE | _WAYS_TO_ASK.difference(set_by_user)
        # Without the address, which a resumed run may change.
        self._origin = f"{endpoint.api}:{endpoint.provider or ''}:{endpoint.model}"
        self._renames_max_tokens = endpoint.api == "chat" and endpoint.provider in ("openai", "azure")
        self._marks_cache = endpoint.api == "messages" or (
            endpoint.provider == "openrouter" and endpoint.model.startswith("anthropic/")
        )
        self._may_be_claude = may_be_claude(endpoint)
        self._refused: set[str] = set()
        self._refused_fields: set[str] = set()
        self._refused_values: set[str] = set()
        self._longest_reply: int | None = None

    def write(self, request: dict[str, Any], call: ModelCall) -> Written:
        """Leaves out what is unset and what the server is known to refuse, which it notes in `call`."""
        if not isinstance(request, Relayed):
            return self._write(request, call, None)
        if request.body is not None:
            return self._write_untranslated(request, request.body, call)
        try:
            return self._write(request, call, request)
        except (KeyError, TypeError, AttributeError) as error:  # An agent may send any JSON.
            raise ModelError(f"this is not a valid request ({explain(error)}); check its fields") from None

    def _write(self, request: dict[str, Any], call: ModelCall, relayed: Relayed | None) -> Written:
        request = {name: value for name, value in request.items() if value is not None}
        if self._stream and "stream" not in self._refused:
            request["stream"] = True
        if self._renames_max_tokens and "max_tokens" in request:
            request["max_completion_tokens"] = request.pop("max_tokens")
        if self._may_be_claude and relayed is None and would_stop_thinking(request["model"], request):
            request["tool_choice"] = "auto"
        call.dropped = (*self._drop_parameters(request, relayed), *self._drop_fields(request, relayed))

        if request.get("cache_control") is False:
            del request["cache_control"]
        elif self._marks_cache and "cache_control" not in self._refused:
            request = with_cache_marks(request)
        body = self.dialect.write_request(request)
        if self._longest_reply and request.keys().isdisjoint(_OTHER_NAME):
            body["max_tokens"] = min(body["max_tokens"], self._longest_reply)
        if self._refused:  # What the dialect adds of its own.
            body = {name: value for name, value in body.items() if name not in self._refused}
        return Written(request, body, relayed)

    def _write_untranslated(self, relayed: Relayed, body: dict[str, Any], call: ModelCall) -> Written:
        body = body | {"stream": True} if self._stream else body
        call.dropped = tuple(name for name in body if self._is_refused(name, body))
        body = {name: value for name, value in body.items() if name not in call.dropped}
        # With no messages here, no field of one is ever learnt to be left out.
        limit = body.get("max_tokens") or body.get("max_output_tokens")
        return Written({"messages": [], "max_tokens": limit}, body, relayed)

    def read_reply(self, body: Any, call: ModelCall, written: Written) -> Reply:
        """Raises `Incomplete` if `body` holds no finished reply."""
        reply = self.dialect.read_reply(body, call, written.request)
        if (kept := reply.message.get(PROVIDER_FIELDS)) is not None:
            kept["from"] = self._origin
        if written.relayed is not None and written.relayed.untranslated:
            reply.body = kept_body(body)
        return reply

    def read_failure(
        self, status: int, headers: Mapping[str, str], error: dict[str, Any], written: Written
    ) -> RequestFailure:
        failure = diagnose(status, headers, error, self._names_in(written))
        if failure.kind in ("drop", "drop_field", "reply_limit"):
            failure = self._learn(failure, written)
        if self._is_agents_setting(failure.setting, written.relayed):
            failure = replace(failure, kind="fail")  # The agent may know another way to ask.
        return failure

    def tiny_request(self, model: str) -> dict[str, Any]:
        """One that shows whether the server works."""
        return {"model": model, "messages": [{"role": "user", "content": "Say OK."}], "max_tokens": 16}

    def _names_in(self, written: Written) -> Sent:
        request, body = written.request, written.body
        parameters = {name: name for name in (*body, *request)}
        parameters |= {own: name for own, name in self.dialect.PARAMETER_NAMES.items() if name in request}
        if "reasoning_effort" in request:
            parameters["effort"] = "reasoning_effort"
        if self._marks_cache and "cache_control" not in self._refused:  # It may be on the system text.
            parameters["cache_control"] = "cache_control"
        return Sent(parameters, {name for message in request["messages"] for name in field_names(message)})

    def _learn(self, failure: RequestFailure, written: Written) -> RequestFailure:
        """Notes what the server refused. The failure becomes fatal if the request may not go without that."""
        name = failure.detail
        if failure.kind == "drop_field":
            self._refuse(name, self._refused_fields)
        elif failure.kind == "reply_limit":
            is_ours = "max_tokens" in written.body and written.request.keys().isdisjoint(_OTHER_NAME)
            if not is_ours or not 0 < int(name) < written.body["max_tokens"]:
                return replace(failure, kind="fatal", detail=f"lower --max-tokens to {name}")
            self._longest_reply = int(name)
        elif name in _OF_SEVERAL_VALUES and self._is_agents_setting(name, written.relayed):
            self._refuse(_with_value(name, written.body | written.request), self._refused_values)
        elif self._may_drop(name, written.relayed) or self._has_other_name(name):
            self._refuse(name, self._refused)
        else:
            return replace(failure, kind="fatal", detail=_never_dropped(name), setting=name)
        return replace(failure, kind="drop")

    def _is_agents_setting(self, name: str, relayed: Relayed | None) -> bool:
        return bool(name) and relayed is not None and name not in self._set_by_user

    def _may_drop(self, name: str, relayed: Relayed | None) -> bool:
        if not self._is_agents_setting(name, relayed):
            return name in self._dispensable
        # An agent asks for an effort whatever the model, and may not say in words what its schema says.
        return name in _DISPENSABLE or name in ("reasoning_effort", "parallel_tool_calls")

    def _is_refused(self, name: str, request: Mapping[str, Any]) -> bool:
        return name in self._refused or (
            name in _OF_SEVERAL_VALUES and _with_value(name, request) in self._refused_values
        )

    def _has_other_name(self, name: str) -> bool:
        return self._api == "chat" and name in _OTHER_NAME and _OTHER_NAME[name] not in self._refused

    def _refuse(self, name: str, refused: set[str]) -> None:
        if name not in refused:
            refused.add(name)
            log(logging.WARNING, "parameter_dropped", current_episode.get(), parameter=name)

    def _drop_parameters(self, request: dict[str, Any], relayed: Relayed | None) -> list[str]:
        unsupported = self.dialect.unsupported(request)
        if not (unsupported or self._refused or self._refused_values):
            return []
        dropped = [name for name in request if self._is_refused(name, request) or name in unsupported]
        for name in dropped:
            value = request.pop(name, None)
            if name in _OTHER_NAME:
                request[_OTHER_NAME[name]] = value
            elif name == "logprobs":
                request.pop("top_logprobs", None)
            elif not self._may_drop(name, relayed):
                error = ModelError if self._is_agents_setting(name, relayed) else FatalModelError
                raise error(f"the {self._api} API has no form for this `{name}`; {_never_dropped(name)}")
        return dropped

    def _drop_fields(self, request: dict[str, Any], relayed: Relayed | None) -> list[str]:
        messages: list[Message] = request["messages"]
        is_agents_own = relayed is not None and relayed.untranslated
        # A plain loop, as this runs over the whole history on every call.
        for message in () if is_agents_own else messages:
            if PROVIDER_FIELDS in message or "thinking_blocks" in message:
                request["messages"] = messages = translated(for_provider, messages, self._origin)
                break
        if not (refused := self._refused_fields):
            return []
        request["messages"] = [without_refused(message, refused) for message in messages]
        return sorted(refused & {name for message in messages for name in field_names(message)})


def _with_value(name: str, request: Mapping[str, Any]) -> str:
    return f"{name}={request.get(name)!r:.40}"


def _never_dropped(name: str) -> str:
    return f"going without `{name}` would change the results, so change or remove it yourself"
