"""An agent's request on the model path. If the endpoint speaks the agent's API, it goes untranslated."""

from collections.abc import Mapping
from typing import Any

from actors.models.dialects import DIALECTS, Api
from actors.models.replies import list_at

_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens")


class Relayed(dict[str, Any]):
    """An agent's request, in chat-completions form unless it has a `body`.

    It is sent as the agent meant it: a forced tool call stays forced, and a setting of the agent's that the
    server refuses fails this call and does not stop the run.
    """

    untranslated: Api | None = None
    """The agent's API, if the endpoint speaks it too. The reply then keeps its `body`."""
    body: dict[str, Any] | None = None
    """What to send, for an untranslated request in one of the other two APIs."""
    headers: Mapping[str, str] = {}
    """Those of the agent's headers that ask for features."""


def with_settings(params: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Chat-completions fields, in which the user's `settings` replace the agent's."""
    replaced = _OUTPUT_LIMITS if settings.keys() & _OUTPUT_LIMITS else ()
    return {name: value for name, value in params.items() if name not in replaced} | dict(settings)


def body_with_settings(body: Mapping[str, Any], api: Api, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The same for a request in the form of `api`."""
    body, write = dict(body), DIALECTS[api].write_request
    defaults = write({"messages": []})
    for name, value in write({"messages": [], **settings}).items():
        if name in settings or value != defaults.get(name):
            theirs = body.get(name)
            is_group = name in ("reasoning", "text", "output_config") and isinstance(theirs, dict)
            is_list = name == "include" and isinstance(theirs, list)
            body[name] = body[name] | value if is_group else [*body[name], *value] if is_list else value
    return body


def kept_body(body: dict[str, Any]) -> dict[str, Any]:
    """A reply's body for the agent. The prompt's ids are in the call's record, and would fill the journal."""
    if not list_at(body, "choices"):
        return body
    choice: dict[str, Any] = {"index": 0} | _without(body["choices"][0], "prompt_token_ids")
    if body.get("object") == "chat.completion.chunk":  # It was put together from a stream.
        message = choice["message"] = {"role": "assistant", "content": None, **choice["message"]}
        if calls := list_at(message, "tool_calls"):
            message["tool_calls"] = [_without(call, "index") for call in calls]
        body = body | {"object": "chat.completion"}
    return _without(body, "prompt_token_ids") | {"choices": [choice]}


def _without(fields: Mapping[str, Any], left_out: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name != left_out}
