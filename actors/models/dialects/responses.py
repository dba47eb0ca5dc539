"""OpenAI's Responses API, translated from and to chat-completions form."""

from collections.abc import Collection, Iterator
from itertools import chain
from typing import Any

from actors.models.dialects import chat
from actors.models.histories import translated
from actors.models.provider_fields import Layout, other_fields, pieces_of
from actors.models.replies import (
    Incomplete,
    count_at,
    field_of,
    list_at,
    make_reply,
    parse_body,
    read_logprobs,
    version_of,
)
from protocol.chat import Message, ModelCall, Reply, Usage, is_text_part, text_of
from protocol.images import image_url_of

PARAMETER_NAMES = {
    "max_output_tokens": "max_tokens",
    "reasoning": "reasoning_effort",
    "format": "response_format",
    "text": "response_format",
    "include": "logprobs",
}
CHAT_ONLY = frozenset(
    {"stop", "frequency_penalty", "presence_penalty", "logit_bias", "prediction"}
    | {"audio", "modalities", "web_search_options", "functions", "function_call"}
)
"""Parameters that change the result, and that only chat completions has."""

_UNSUPPORTED = CHAT_ONLY | {"seed", "return_token_ids"}
_CLOSING_EVENTS = ("response.completed", "response.incomplete", "response.failed")

request_headers = chat.request_headers


def request_path(base_path: str) -> str:
    return f"{base_path}/responses"


def unsupported(request: dict[str, Any]) -> Collection[str]:
    return _UNSUPPORTED


def write_request(request: dict[str, Any]) -> dict[str, Any]:
    body: dict[str, Any] = {"store": False, **request}
    body.pop("n", None)
    # The system text stays an item, because `instructions` is left out of the cached prefix.
    items: list[Any] = translated(_items, body.pop("messages"))
    body["input"] = type(items)(chain.from_iterable(items))  # So that it stays `Sealed`.
    for name in ("max_tokens", "max_completion_tokens"):
        if name in body:
            body["max_output_tokens"] = body.pop(name)
    if effort := body.pop("reasoning_effort", None):
        body["reasoning"] = {"effort": effort, **body.get("reasoning", {})}
    if verbosity := body.pop("verbosity", None):
        body["text"] = {"verbosity": verbosity, **body.get("text", {})}
    if wanted := body.pop("response_format", None):
        body["text"] = {"format": _flat(wanted, "json_schema"), **body.get("text", {})}
    if body.pop("logprobs", None):
        body["include"] = [*body.get("include", ()), "message.output_text.logprobs"]
    if tools := body.get("tools"):
        body["tools"] = [_tool(tool) for tool in tools]
    if isinstance(choice := body.get("tool_choice"), dict):
        body["tool_choice"] = _flat(choice, "function")
    return body


def _flat(value: dict[str, Any], nested: str) -> dict[str, Any]:
    return {"type": nested, **value[nested]} if nested in value else {**value}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if "function" not in tool:
        return tool
    # Left unsaid, `strict` is true here and false in chat completions.
    return {"strict": False, "parameters": {"type": "object", "properties": {}}} | _flat(tool, "function")


def _items(message: Message) -> list[dict[str, Any]]:
    role = message["role"]
    if role == "assistant":
        items = list(_assistant_items(message))
        while items and items[-1].get("type") == "reasoning":  # Refused without the item that it led to.
            items.pop()
        return items
    content = message.get("content")
    content = [_input_part(part) for part in content] if isinstance(content, list) else text_of(content)
    if role == "tool":
        return [{"type": "function_call_output", "call_id": message.get("tool_call_id"), "output": content}]
    return [{"role": role, "content": content}]


def _assistant_items(message: Message) -> Iterator[dict[str, Any]]:
    for kind, value, fields in pieces_of(message):
        if kind == "item":
            yield value
        elif kind == "call":
            function = value["function"]
            named = {"name": function["name"], "arguments": text_of(function.get("arguments")) or "{}"}
            yield {"type": "function_call", "call_id": value["id"], **named, **fields}
        elif "id" in fields:
            part = {"type": "output_text", "text": value, "annotations": []} | fields.get("content", {})
            yield {"type": "message", "role": "assistant", **fields, "content": [part]}
        elif value:
            yield {"role": "assistant", **fields, "content": value}


def _input_part(part: Any) -> Any:
    if url := image_url_of(part):
        detail = field_of(part, "image_url", "detail") or part.get("detail") or "auto"
        return {"type": "input_image", "image_url": url, "detail": detail}
    if isinstance(part, str) or is_text_part(part):
        return {**other_fields(part, ()), "type": "input_text", "text": text_of(part)}
    return {"type": "input_file", **part["file"]} if field_of(part, "file") else part


def read_reply(body: Any, call: ModelCall, request: dict[str, Any]) -> Reply:
    if not isinstance(field_of(body, "output"), list):
        raise Incomplete("the reply holds no output" if isinstance(body, dict) else "the reply is not JSON")
    if (status := body.get("status")) not in (None, "completed", "incomplete"):
        raise Incomplete(f"the server gave up on the reply (status {status})")

    layout, problem = Layout(), None
    answer: list[Any] = []
    reasoning, calls = [], []
    for item in body["output"]:
        kind, parts = field_of(item, "type"), list_at(item, "content")
        if kind == "function_call":
            calls.append((item.get("call_id"), item.get("name"), item.get("arguments")))
            layout.add_call(other_fields(item, ("type", "call_id", "name", "arguments")))
        elif kind == "message" and (refusal := "".join(text_of(field_of(p, "refusal")) for p in parts)):
            problem = f"the model refused: {refusal}"
            layout.add_item(item)
        elif kind == "message" and item.get("phase") != "commentary":
            answer += parts
            layout.add_text(text_of(parts), _message_fields(item, parts))
        elif isinstance(item, dict):
            if kind in ("reasoning", "message"):  # Commentary is said on the way, and is not the answer.
                reasoning += [text_of(field_of(part, "text")) for part in parts or list_at(item, "summary")]
            layout.add_item(item)

    call.usage = _usage(body.get("usage"))
    call.finish_reason = _finish_reason(body, has_calls=bool(calls))
    limit = request.get("max_tokens") or request.get("max_completion_tokens")
    if call.finish_reason == "stop" and limit and call.usage and call.usage.output_tokens == limit:
        call.finish_reason = "length"  # llama.cpp calls such a reply completed.
    if call.finish_reason == "content_filter":
        problem = problem or "the provider filtered the reply"
    call.version = version_of(body)
    read_logprobs([entry for part in answer for entry in list_at(part, "logprobs")], call)
    reply = make_reply(
        call,
        text_of(answer),
        calls,
        reasoning="\n".join(filter(None, reasoning)),
        problem=problem,
        position=len(request["messages"]),
    )
    return layout.keep_in(reply)


def _message_fields(item: dict[str, Any], parts: list[Any]) -> dict[str, Any]:
    fields = other_fields(item, ("type", "role", "content"))
    if len(parts) == 1 and (of_part := other_fields(parts[0], ("type", "text", "logprobs"))):
        fields["content"] = of_part
    return fields


def _finish_reason(body: dict[str, Any], *, has_calls: bool) -> str:
    if body.get("status") != "incomplete":
        return "tool_calls" if has_calls else "stop"
    reason = text_of(field_of(body, "incomplete_details", "reason")) or "incomplete"
    return "length" if reason == "max_output_tokens" else reason


def _usage(usage: Any) -> Usage | None:
    counts = Usage(
        count_at(usage, "input_tokens"),
        count_at(usage, "output_tokens"),
        count_at(usage, "input_tokens_details", "cached_tokens"),
        count_at(usage, "output_tokens_details", "reasoning_tokens"),
        count_at(usage, "input_tokens_details", "cache_write_tokens"),
    )
    return None if counts.input_tokens is None and counts.output_tokens is None else counts


class Assembler:
    """The closing event holds the whole reply, so the deltas only show when output began."""

    def __init__(self) -> None:
        self.body: dict[str, Any] | None = None
        self._finished_items: list[Any] = []

    def add(self, data: bytes) -> bool:
        event = parse_body(data)
        kind = str(field_of(event, "type"))
        if kind == "response.output_item.done":
            self._finished_items.append(event.get("item"))
        elif kind in _CLOSING_EVENTS:
            response = other_fields(event.get("response"), ())
            # Some gateways leave the output out of the closing event.
            self.body = {"status": kind.removeprefix("response."), "output": self._finished_items} | response
        elif kind == "error" or field_of(event, "error"):
            self.body = {"error": event.get("error") or event}
        return kind.endswith((".delta", "output_item.done"))


def new_assembler() -> Assembler:
    return Assembler()
