"""Anthropic's Messages API, translated from and to chat-completions form."""

import hashlib
from collections.abc import Collection, Sequence
from typing import Any

from actors.models.histories import folded, translated
from actors.models.provider_fields import Layout, other_fields, pieces_of
from actors.models.replies import Incomplete, count_at, field_of, make_reply, parse_body, version_of
from actors.models.schemas import for_anthropic
from protocol.chat import (
    PROVIDER_FIELDS,
    Message,
    ModelCall,
    Reply,
    Usage,
    is_text_part,
    text_of,
    without_provider_fields,
)
from protocol.images import image_url_of
from protocol.json_data import dumps, json_object

PARAMETER_NAMES = {
    "stop_sequences": "stop",
    "format": "response_format",
    "output_config": "response_format",
}
# The API has no default of its own, and thinking counts against the limit.
DEFAULT_MAX_TOKENS = 16_000
STREAMED_MAX_TOKENS = 32_000

_UNSUPPORTED = frozenset({"seed", "logprobs", "top_logprobs", "return_token_ids"})
_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "tool_use": "tool_calls",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
}
_PROBLEMS = {
    "refusal": "the model refused",
    "schema_enforcement_failed": "the reply did not follow the schema",
}
_THINKING = ("thinking", "redacted_thinking")
_SYSTEM = ("system", "developer")
_Digested = tuple[hashlib.blake2b, list[str]]


def request_path(base_path: str) -> str:
    return f"{base_path.removesuffix('/v1')}/v1/messages"


def request_headers(key: str) -> dict[str, str]:
    return {"anthropic-version": "2023-06-01"} | ({"x-api-key": key} if key else {})


def unsupported(request: dict[str, Any]) -> Collection[str]:
    if "response_format" in request and _output_schema(request) is None:
        return _UNSUPPORTED | {"response_format"}
    return _UNSUPPORTED


def write_request(request: dict[str, Any]) -> dict[str, Any]:
    body = dict(request)
    body.pop("n", None)
    budget = count_at(body, "thinking", "budget_tokens") or 0
    default = budget + (STREAMED_MAX_TOKENS if body.get("stream") else DEFAULT_MAX_TOKENS)
    body.setdefault("max_tokens", body.pop("max_completion_tokens", default))
    if stop := body.pop("stop", None):
        body["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if (effort := body.pop("reasoning_effort", None)) == "none":
        body.setdefault("thinking", {"type": "disabled"})
    elif effort:
        body["output_config"] = {"effort": effort, **body.get("output_config", {})}
    if body.pop("response_format", None):
        wanted = {"type": "json_schema", "schema": _output_schema(request)}
        body["output_config"] = {"format": wanted, **body.get("output_config", {})}

    system, body["messages"] = _system_and_turns(request)
    if system:
        body["system"] = _content_blocks(body.get("system")) + system
    one_call = body.pop("parallel_tool_calls", None) is False
    if tools := body.get("tools"):
        body["tools"] = [_tool(tool["function"]) if "function" in tool else tool for tool in tools]
    if (choice := body.get("tool_choice")) or (tools and one_call):
        body["tool_choice"] = _tool_choice(choice or "auto")
        if one_call and choice != "none":
            body["tool_choice"] = body["tool_choice"] | {"disable_parallel_tool_use": True}
    return body


def _output_schema(request: dict[str, Any]) -> dict[str, Any] | None:
    return for_anthropic(field_of(request, "response_format", "json_schema", "schema"))


def _system_and_turns(request: dict[str, Any]) -> tuple[list[Any], list[Message]]:
    system: list[Any] = []
    turns: list[Message] = []
    displaced, blocks = _displaced_thinking(request), translated(_blocks, request["messages"])
    for index, message in enumerate(request["messages"]):
        if message["role"] in _SYSTEM:
            system += _content_blocks(message.get("content"))
            continue
        role = "assistant" if message["role"] == "assistant" else "user"
        if not turns or turns[-1]["role"] != role:
            turns.append({"role": role, "content": []})
        turns[-1]["content"] += _blocks(message, with_thinking=False) if index in displaced else blocks[index]
        if message["role"] == "tool" and turns[-1]["content"][1:]:  # Results must come ahead of any text.
            turns[-1]["content"].sort(key=lambda block: block["type"] != "tool_result")
    return system, turns


def _displaced_thinking(request: dict[str, Any]) -> set[int]:
    """The messages whose thinking followed something else than it does now, as when a window has slid.

    Current models refuse such blocks. Those that take a budget do not, and need them to go on thinking.
    """
    tied = [field_of(message.get(PROVIDER_FIELDS), "after") for message in request["messages"]]
    if not any(tied) or count_at(request, "thinking", "budget_tokens"):
        return set()
    pairs = zip(tied, _prefix_digests(request), strict=False)
    return {index for index, (then, now) in enumerate(pairs) if then not in (None, now)}


def _prefix_digests(request: dict[str, Any]) -> list[str]:
    """A digest of all that precedes each message, and then of the whole request."""
    messages = request["messages"]
    system = [text_of(message.get("content")) for message in messages if message["role"] in _SYSTEM]
    items = [{"tools": request.get("tools"), "system": system}, *messages]
    empty: _Digested = hashlib.blake2b(digest_size=8), []
    return folded(_digest_more, items, empty, _digest_more)[1]


def _digest_more(earlier: _Digested, new: Sequence[Any]) -> _Digested:
    """The first item is the tools and the system text. The others are messages."""
    digest, digests = earlier[0].copy(), earlier[1].copy()
    for item in new:
        if not digests:
            digest.update(dumps([*item.values()]))
        elif item["role"] not in _SYSTEM:
            digest.update(dumps(without_provider_fields(item)))
        digests.append(digest.hexdigest())
    return digest, digests


def _blocks(message: Message, *, with_thinking: bool = True) -> list[Any]:
    if message["role"] == "tool":
        content = _content_blocks(message.get("content"))
        return [{"type": "tool_result", "tool_use_id": message.get("tool_call_id"), "content": content}]
    blocks = []
    if PROVIDER_FIELDS not in message:
        blocks, message = _content_blocks(message.get("content")), message | {"content": None}
    for kind, value, fields in pieces_of(message):
        if kind == "text":
            blocks += [block | fields for block in _content_blocks(value)]
        elif kind == "call":
            function = value["function"]
            named = {"name": function["name"], "input": json_object(function.get("arguments")) or {}}
            blocks.append({"type": "tool_use", "id": value["id"], **named, **fields})
        elif with_thinking or value.get("type") not in _THINKING:
            blocks.append(value)
    # The API refuses a message that is empty or ends in thinking, and an unusable reply may be just that.
    if not blocks or field_of(blocks[-1], "type") in _THINKING:
        blocks += _content_blocks("(empty)")
    return blocks


def _content_blocks(content: Any) -> list[Any]:
    blocks = []
    for part in content if isinstance(content, list) else [text_of(content)]:
        if url := image_url_of(part):
            blocks.append(_image(url) | other_fields(part, ("type", "image_url", "detail")))
        elif not (isinstance(part, str) or is_text_part(part)):
            blocks.append(part)
        elif (text := text_of(part)).strip():
            blocks.append(other_fields(part, ()) | {"type": "text", "text": text})
    return blocks


def _image(url: str) -> dict[str, Any]:
    if not url.startswith("data:"):
        return {"type": "image", "source": {"type": "url", "url": url}}
    media_type, _, data = url.removeprefix("data:").partition(";base64,")
    return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}


def _tool(function: dict[str, Any]) -> dict[str, Any]:
    schema = function.get("parameters") or {"type": "object"}
    tool = {"name": function["name"], "description": function.get("description", ""), "input_schema": schema}
    if function.get("strict") and (strict := for_anthropic(schema)) is not None:
        tool |= {"input_schema": strict, "strict": True}
    return tool


def _tool_choice(choice: Any) -> dict[str, Any]:
    if isinstance(choice, dict) and "function" not in choice:  # Already in this API's form.
        return choice
    if choice in ("auto", "none"):
        return {"type": choice}
    name = field_of(choice, "function", "name")
    return {"type": "tool", "name": name} if name else {"type": "any"}


def read_reply(body: Any, call: ModelCall, request: dict[str, Any]) -> Reply:
    blocks = field_of(body, "content")
    if not isinstance(blocks, list):
        raise Incomplete("the reply holds no message")
    stop = str(body.get("stop_reason") or "")
    call.finish_reason = _FINISH_REASONS.get(stop, stop or None)
    call.usage = _usage(body.get("usage"))
    call.version = version_of(body)

    layout = Layout()
    texts, thoughts, calls = [], [], []
    for block in blocks:
        if (kind := field_of(block, "type")) == "text":
            texts.append(text_of(block.get("text")))
            layout.add_text(texts[-1], other_fields(block, ("type", "text")))
        elif kind == "tool_use":
            if stop not in _PROBLEMS:
                calls.append((block.get("id"), block.get("name"), block.get("input")))
                layout.add_call(other_fields(block, ("type", "id", "name", "input")))
        elif isinstance(block, dict):
            if kind in _THINKING:
                thoughts.append(text_of(block.get("thinking")))
            if block.get("signature") != "" or stop != "max_tokens":  # Cut off unsigned, it would be refused.
                layout.add_item(block)

    if (problem := _PROBLEMS.get(stop)) and (category := field_of(body, "stop_details", "category")):
        problem = f"{problem} ({category})"
    reply = make_reply(
        call,
        "".join(texts),
        calls,
        reasoning="\n".join(filter(None, thoughts)),
        problem=problem,
        position=len(request["messages"]),
    )
    if (kept := layout.keep_in(reply).message.get(PROVIDER_FIELDS)) and thoughts:
        kept["after"] = _prefix_digests(request)[-1]
    return reply


def _usage(usage: Any) -> Usage | None:
    if (fresh := count_at(usage, "input_tokens")) is None:
        return None
    read, written = count_at(usage, "cache_read_input_tokens"), count_at(usage, "cache_creation_input_tokens")
    return Usage(
        fresh + (read or 0) + (written or 0),
        count_at(usage, "output_tokens"),
        read,
        count_at(usage, "output_tokens_details", "thinking_tokens"),
        written,
        count_at(usage, "cache_creation", "ephemeral_1h_input_tokens"),
    )


class Assembler:
    """Builds a message from its blocks' deltas."""

    def __init__(self) -> None:
        self.body: dict[str, Any] | None = None
        self._message: dict[str, Any] = {}
        self._usage: dict[str, Any] = {}
        self._blocks: dict[int | None, dict[str, Any]] = {}
        self._texts: dict[tuple[int | None, str], list[str]] = {}

    def add(self, data: bytes) -> bool:
        event = parse_body(data)
        kind, index = field_of(event, "type"), count_at(event, "index")
        if kind == "content_block_delta":
            self._add_delta(index, other_fields(event.get("delta"), ("type",)))
            return True
        if kind == "content_block_start" and isinstance(block := event.get("content_block"), dict):
            self._blocks[index] = block
            return block.get("type") not in ("text", "thinking")
        if kind == "message_start":
            self._message = other_fields(event.get("message"), ())
            self._usage = other_fields(self._message.get("usage"), ())
        elif kind == "message_delta":
            self._message |= other_fields(event.get("delta"), ())
            self._usage |= other_fields(event.get("usage"), ())
        elif kind == "message_stop":
            self.body = self._message | {"content": self._content(), "usage": self._usage}
        elif kind == "error" or field_of(event, "error"):
            self.body = {"error": event.get("error") or event}
        return False

    def _add_delta(self, index: int | None, delta: dict[str, Any]) -> None:
        if (block := self._blocks.get(index)) is None:
            return
        for name, value in delta.items():
            if name == "citation":
                block["citations"] = [*(block.get("citations") or ()), value]
            elif isinstance(value, str):
                self._texts.setdefault((index, name), []).append(value)
            else:
                block[name] = value

    def _content(self) -> list[dict[str, Any]]:
        for (index, name), pieces in self._texts.items():
            block, text = self._blocks[index], "".join(pieces)
            if name != "partial_json":
                block[name] = text_of(block.get(name)) + text
            elif text:  # Arguments that were cut off stay text, and are read as malformed.
                block["input"] = text if (arguments := json_object(text)) is None else arguments
        return list(self._blocks.values())


def new_assembler() -> Assembler:
    return Assembler()
