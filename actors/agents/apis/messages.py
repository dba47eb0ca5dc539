"""Serving Anthropic's Messages API."""

from collections.abc import Iterator
from typing import Any

from actors.agents.apis.requests import (
    Refusal,
    Request,
    function_tool,
    objects,
    parts_of,
    text_at,
    text_part,
    tool_call,
)
from actors.models.replies import field_of
from protocol.chat import Message, Reply, Usage
from protocol.json_data import as_text, json_object

_PARAMS = {
    "max_tokens": "max_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "stop_sequences": "stop",
}
_HANDLED = ("messages", "system", "tools", "tool_choice", "thinking", "output_config", "output_format")
_CHOICES = {"auto": "auto", "none": "none", "any": "required"}
_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large"}


def read_request(body: dict[str, Any]) -> Request:
    if not (messages := objects(body.get("messages"), "messages")):
        raise Refusal("`messages` must hold at least one message")
    request = Request("messages", body)
    if system := body.get("system"):
        request.add("system", [_part(block, request) for block in parts_of(system)])
    for message in messages:
        role, blocks = text_at(message, "role", "message"), parts_of(message.get("content"))
        if role == "assistant":
            _add_reply(blocks, request)
        else:
            _add_turn(role, blocks, request)
    if request.messages[-1]["role"] == "assistant":
        request.untranslatable.append("a last message from the assistant, for the model to continue")
    request.untranslatable += (f"`{name}`" for name in ("compaction", "container") if body.get(name))
    request.take_params(_PARAMS, _HANDLED)
    _read_tools(request)
    _read_output_settings(request)
    return request


def _add_reply(blocks: list[dict[str, Any]], request: Request) -> None:
    request.add_to_reply()
    for block in blocks:
        if (kind := block.get("type")) == "text":
            request.add_to_reply(as_text(block.get("text") or ""))
        elif kind == "tool_use":
            request.add_to_reply(call=tool_call(block.get("id"), str(block.get("name")), block.get("input")))
        elif kind not in (
            "thinking",
            "redacted_thinking",
        ):  # The session puts the model's own reasoning back.
            request.add_to_reply(as_text(block))
            request.untranslatable.append(f"a block of type {kind!r:.40}")


def _add_turn(role: str, blocks: list[dict[str, Any]], request: Request) -> None:
    rest = []
    for block in blocks:
        if block.get("type") == "tool_result":
            parts = [_part(each, request) for each in parts_of(block.get("content"))]
            flag = (
                [text_part("The tool failed:")] if block.get("is_error") else []
            )  # No other API has the flag.
            request.add("tool", flag + parts, tool_call_id=block.get("tool_use_id"))
        else:
            rest.append(_part(block, request))
    if rest or not blocks:
        request.add(role, rest)


def _part(block: dict[str, Any], request: Request) -> dict[str, Any]:
    kind, source = block.get("type"), block.get("source")
    data_url = f"data:{field_of(source, 'media_type')};base64,{field_of(source, 'data')}"
    match kind, field_of(source, "type"):
        case "text", _:
            return text_part(block.get("text"))
        case "image", "base64" | "url" as form:
            return {
                "type": "image_url",
                "image_url": {"url": data_url if form == "base64" else field_of(source, "url")},
            }
        case "document", "text":
            return text_part(field_of(source, "data"))
        case "document", "base64":
            return {
                "type": "file",
                "file": {"filename": block.get("title") or "file.pdf", "file_data": data_url},
            }
    request.untranslatable.append(f"a block of type {kind!r:.40}")
    return {name: value for name, value in block.items() if name != "cache_control"}


def _read_tools(request: Request) -> None:
    tools = []
    for tool in objects(request.body.get("tools"), "tools"):
        if tool.get("type") in (None, "custom"):
            tools.append(function_tool(text_at(tool, "name", "tool"), tool, tool.get("input_schema")))
        else:
            request.left_out.append(f"the built-in tool {tool['type']!r:.40}")
    choice = request.body.get("tool_choice")
    kind, name = str(field_of(choice, "type")), field_of(choice, "name")
    if (kind == "tool" and name not in [tool["function"]["name"] for tool in tools]) or (
        kind == "any" and not tools
    ):
        request.untranslatable.append("a `tool_choice` that forces a built-in tool")
    if tools:
        request.params["tools"] = tools
        if choice:
            request.params["tool_choice"] = _CHOICES.get(kind) or {
                "type": "function",
                "function": {"name": name},
            }
        if field_of(choice, "disable_parallel_tool_use"):
            request.params["parallel_tool_calls"] = False


def _read_output_settings(request: Request) -> None:
    body = request.body
    if field_of(body, "thinking", "type") not in (None, "disabled"):
        request.left_out.append("`thinking`")
    if effort := field_of(body, "output_config", "effort"):
        request.params["reasoning_effort"] = effort if effort in ("low", "medium") else "high"
    if schema := field_of(body, "output_config", "format", "schema") or field_of(
        body, "output_format", "schema"
    ):
        wanted = {"name": "output", "schema": schema}
        request.params["response_format"] = {"type": "json_schema", "json_schema": wanted}


def write_reply(reply: Reply, request: Request) -> dict[str, Any]:
    call, blocks = reply.call, list[dict[str, Any]]()
    if call.reasoning:
        blocks.append({"type": "thinking", "thinking": call.reasoning, "signature": ""})
    if reply.text or not reply.tool_calls:
        blocks.append({"type": "text", "text": reply.text or reply.problem or ""})
    for each in reply.message.get("tool_calls", ()):
        named = {"id": each["id"], "name": each["function"]["name"]}
        blocks.append(
            {"type": "tool_use", **named, "input": json_object(each["function"]["arguments"]) or {}}
        )
    usual = "tool_use" if reply.tool_calls else "refusal" if reply.problem else "end_turn"
    usage = call.usage or Usage()
    cached, written = usage.cached_tokens or 0, usage.cache_write_tokens or 0
    return {
        "id": f"msg_{call.id:x}",
        "type": "message",
        "role": "assistant",
        "model": call.model,
        "content": blocks,
        "stop_reason": _STOP_REASONS.get(call.finish_reason or "", usual),
        "stop_sequence": None,
        "usage": {
            "input_tokens": max(0, (usage.input_tokens or 0) - cached - written),
            "output_tokens": usage.output_tokens or 0,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": written,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens or 0},
        },
    }


def read_back(body: dict[str, Any]) -> Message:
    _add_reply(
        [block for block in body["content"] if isinstance(block, dict)], request := Request("messages", {})
    )
    return request.last_reply()


def events(body: dict[str, Any], request: Request) -> Iterator[Any]:
    ending = {name: body.get(name) for name in ("stop_reason", "stop_sequence")}
    ending |= {name: body[name] for name in ("stop_details", "container") if name in body}
    usage = body.get("usage") or {"input_tokens": 0, "output_tokens": 0}
    begun: dict[str, Any] = (
        body | dict.fromkeys(ending) | {"content": [], "usage": usage | {"output_tokens": 0}}
    )
    yield {"type": "message_start", "message": begun}
    for index, block in enumerate(body["content"]):
        empty, deltas = _as_deltas(block)
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": usage}
    yield {"type": "message_stop"}


def _as_deltas(block: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The fields that start empty, and the deltas that fill them. Clients ignore text in a block's start."""
    if block.get("type") == "text":
        cited = [{"type": "citations_delta", "citation": each} for each in block.get("citations") or ()]
        empty: dict[str, Any] = {"text": "", "citations": []} if cited else {"text": ""}
        return empty, [*cited, {"type": "text_delta", "text": block.get("text", "")}]
    if block.get("type") == "thinking":
        names = ("thinking", "signature")
        return dict.fromkeys(names, ""), [
            {"type": f"{name}_delta", name: block.get(name, "")} for name in names
        ]
    if "input" in block:
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": as_text(block["input"])}]
    return {}, []


def error(refusal: Refusal) -> dict[str, Any]:
    message = str(refusal)
    if refusal.code == "context_length_exceeded":  # Clients look for these words, to shorten their history.
        message = f"prompt is too long: {message}"
    kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


error_event = error
