"""The histories that OpenAI and Anthropic keep on their servers, kept here for one episode.

A request may name an earlier reply and send only what is new. It is made whole again here, so that any model
can answer it, the trace is complete, and a resume does not depend on what a provider still holds.
"""

from dataclasses import dataclass
from typing import Any

from actors.agents.apis.requests import Refusal, objects
from actors.agents.apis.responses import input_items
from actors.models.dialects import Api
from actors.models.replies import field_of
from protocol.json_data import dumps

Body = dict[str, Any]
_KEPT_BY_THREAD = ("system", "tools")


@dataclass(frozen=True, slots=True)
class _Stored:
    previous: "_Stored | None"
    items: list[Body]
    """The new part of the request, and then the reply."""
    fields: Body

    def history(self) -> list[Body]:
        parts, each = [self.items], self.previous
        while each is not None:
            parts.append(each.items)
            each = each.previous
        return [item for part in reversed(parts) for item in part]


class StoredReplies:
    def __init__(self) -> None:
        self._replies: dict[str, _Stored] = {}
        self._output_items: dict[str, Body] = {}
        self._distinct: dict[bytes, Body] = {}

    def expand(self, api: Api, body: Body) -> Body:
        """`body` with the history itself in place of any reference to it. Raises Refusal."""
        previous = self._previous(api, body)
        if api == "messages" and "thread" in body:
            messages = [*(previous.history() if previous else ()), *objects(body.get("messages"), "messages")]
            return (previous.fields if previous else {}) | _without(body, "thread") | {"messages": messages}
        if api != "responses" or not (previous or any(map(_is_reference, input_items(body)))):
            return body
        items = [*(previous.history() if previous else ()), *input_items(body)]
        items = [self._output_items.get(str(it.get("id")), it) if _is_reference(it) else it for it in items]
        return _without(body, "previous_response_id") | {"input": items}

    def add(self, api: Api, asked: Body, answered: Body) -> None:
        """`asked` is the request as it came, before `expand`."""
        previous, fields = self._previous(api, asked), {}
        if api == "responses" and asked.get("store") is not False:
            output = [item for item in answered["output"] if isinstance(item, dict)]
            self._output_items |= {str(item.get("id")): item for item in output}
            # An agent may send its whole history each time, which is not to be kept each time.
            items = [*(self._distinct.setdefault(dumps(item), item) for item in input_items(asked)), *output]
        elif api == "messages" and asked.get("thread"):
            reply = {"role": "assistant", "content": answered["content"]}
            items = [*map(_without_cache_marks, asked.get("messages") or ()), reply]
            fields = previous.fields if previous else {n: asked[n] for n in _KEPT_BY_THREAD if n in asked}
        else:
            return
        self._replies[str(answered.get("id"))] = _Stored(previous, items, fields)

    def _previous(self, api: Api, body: Body) -> _Stored | None:
        path = ("thread", "previous_message_id") if api == "messages" else ("previous_response_id",)
        if api == "chat" or (name := field_of(body, *path)) is None:
            return None
        if str(name) not in self._replies:
            raise Refusal(
                f"`{path[-1]}` names no reply that was stored in this episode; send the whole history",
                code="previous_response_not_found",
            )
        return self._replies[str(name)]


def _is_reference(item: Body) -> bool:
    return item.get("type") == "item_reference"


def _without_cache_marks(message: Body) -> Body:
    """Each was meant for the turn that sent it, and a request may have only four."""
    if not isinstance(content := message.get("content"), list):
        return message
    return message | {
        "content": [_without(b, "cache_control") if isinstance(b, dict) else b for b in content]
    }


def _without(fields: Body, left_out: str) -> Body:
    return {name: value for name, value in fields.items() if name != left_out}
