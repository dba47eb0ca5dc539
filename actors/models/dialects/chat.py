"""The chat-completions dialect, which nearly every provider and model server speaks."""

import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from actors.models.histories import translated
from actors.models.provider_fields import Layout, other_fields, pieces_of
from actors.models.replies import (
    DECODER,
    Incomplete,
    count_at,
    field_of,
    list_at,
    make_reply,
    parse_body,
    read_logprobs,
    token_ids,
    version_marks,
    version_of,
)
from protocol.chat import (
    PROVIDER_FIELDS,
    Message,
    ModelCall,
    Reply,
    Usage,
    is_text_part,
    text_of,
    with_images_after_results,
)

PARAMETER_NAMES: dict[str, str] = {}

_SERVER_FAULTS = ("abort", "aborted", "error", "server_interrupted", "insufficient_system_resource")
_MESSAGE_FIELDS = frozenset({"role", "content", "tool_calls", "function_call", "refusal"})
_CALL_FIELDS = frozenset({"id", "type", "function", "index"})
_DELTA_KEY = re.compile(rb'"delta": ?')
_PADDING = re.compile(rb',"obfuscation":"\w*"}$')  # OpenAI's, which is random.
_LABELS = frozenset({"role", "id", "type", "format", "name", "channel"})
"""Servers repeat these whole in each delta."""


def request_path(base_path: str) -> str:
    return f"{base_path}/chat/completions"


def request_headers(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


def unsupported(request: dict[str, Any]) -> Collection[str]:
    return ()


def write_request(request: dict[str, Any]) -> dict[str, Any]:
    if request.get("stream") and "stream_options" not in request:
        request = request | {"stream_options": {"include_usage": True}}
    for message in request["messages"]:
        if PROVIDER_FIELDS in message or type(message.get("content")) is list:
            messages = translated(_with_provider_fields, request["messages"])
            if any(type(each.get("content")) is list and each.get("role") == "tool" for each in messages):
                messages = [*with_images_after_results(messages)]
            return request | {"messages": messages}
    return request


def _with_provider_fields(message: Message) -> Message:
    if PROVIDER_FIELDS not in message:
        return message
    written = {name: value for name, value in message.items() if name != PROVIDER_FIELDS}
    items, calls = [], []
    for kind, value, fields in pieces_of(message):
        if kind == "item":
            items.append(value)
        elif kind == "text":
            written = written | fields
        else:
            calls.append(value | fields | {"function": value["function"] | fields.get("function", {})})
    if calls:
        written["tool_calls"] = calls
    text = text_of(message.get("content"))
    if items and isinstance(items[0], str):
        written["content"] = items[0] + text
    elif items:
        written["content"] = [*items, {"type": "text", "text": text}] if text else items
    return written


def read_reply(body: Any, call: ModelCall, request: dict[str, Any]) -> Reply:
    choices = field_of(body, "choices")
    choice = choices[0] if isinstance(choices, list) and choices else None
    message = field_of(choice, "message")
    if not isinstance(choice, dict) or not isinstance(message, dict):
        raise Incomplete("the reply holds no message" if isinstance(body, dict) else "the reply is not JSON")
    finish = choice.get("finish_reason")
    if finish in _SERVER_FAULTS:
        raise Incomplete(f"the server gave up on the reply (finish reason {finish})")

    if finish == "stop" and list_at(message, "tool_calls"):  # As Gemini says, but only in a stream.
        finish = "tool_calls"
    call.finish_reason = finish if isinstance(finish, str) else None
    call.usage = _usage(body)
    call.version = version_of(body)
    call.prompt_token_ids = token_ids(body.get("prompt_token_ids") or choice.get("prompt_token_ids"))
    call.token_ids = token_ids(choice.get("token_ids") or choice.get("response_token_ids"))
    if call.token_ids:
        call.versions = version_marks(body.get("metadata"))
    read_logprobs(list_at(choice, "logprobs", "content"), call)
    reply = read_message(message, call, len(request["messages"]))
    return _layout(message, reply).keep_in(reply)


def read_message(message: dict[str, Any], call: ModelCall, position: int) -> Reply:
    """The reply that an assistant's message holds."""
    content = message.get("content")
    reasoning = text_of(message.get("reasoning") or message.get("reasoning_content"))
    if isinstance(content, list):
        reasoning += "".join(text_of(field_of(part, "thinking")) for part in content)
    if not (calls := list_at(message, "tool_calls")):
        calls = [{"function": message["function_call"]}] if field_of(message, "function_call", "name") else []
    problem = None
    if refusal := message.get("refusal"):
        problem = f"the model refused: {refusal}"
    elif call.finish_reason == "content_filter":
        problem = "the provider filtered the reply"
    raw_calls = [
        (field_of(each, "id"), field_of(each, "function", "name"), field_of(each, "function", "arguments"))
        for each in calls
    ]
    return make_reply(
        call, text_of(content), raw_calls, reasoning=reasoning, problem=problem, position=position
    )


def _layout(message: dict[str, Any], reply: Reply) -> Layout:
    layout, content = Layout(), message.get("content")
    if isinstance(content, list):
        for part in content:
            if isinstance(part, dict) and not is_text_part(part):
                layout.add_item(part)
    elif reply.tool_calls and isinstance(content, str) and "</think>" in content:
        # A tool loop needs its reasoning. Elsewhere it would only fill the context, as no server removes it.
        layout.add_item(content[: content.rfind(reply.text)])
    layout.add_text(reply.text, other_fields(message, _MESSAGE_FIELDS))
    for each in list_at(message, "tool_calls"):
        fields = other_fields(each, _CALL_FIELDS)
        if function := other_fields(field_of(each, "function"), ("name", "arguments")):
            fields["function"] = function
        layout.add_call(fields)
    return layout


def _usage(body: dict[str, Any]) -> Usage | None:
    usage = body.get("usage")
    prompt, output = count_at(usage, "prompt_tokens"), count_at(usage, "completion_tokens")
    if prompt is None and output is None:
        return None
    reasoning = count_at(usage, "completion_tokens_details", "reasoning_tokens")
    # Gemini's thinking shows only in the total.
    if prompt is not None and (gap := (count_at(usage, "total_tokens") or 0) - prompt - (output or 0)) > 0:
        output, reasoning = (output or 0) + gap, reasoning or (None if output is None else gap)
    cached = count_at(usage, "prompt_tokens_details", "cached_tokens")
    if cached is None:
        cached = count_at(usage, "prompt_cache_hit_tokens") or count_at(body, "timings", "cache_n")
    written = count_at(usage, "prompt_tokens_details", "cache_write_tokens")
    if written is None:
        written = count_at(usage, "cache_creation_input_tokens")
    return Usage(prompt, output, cached, reasoning, written)


class Assembler:
    """Adds up a stream's chunks. Fields that it has never heard of are joined like those that it knows."""

    def __init__(self) -> None:
        self.body: dict[str, Any] | None = None
        self._message: dict[str, Any] = {}
        self._choice: dict[str, Any] = {}
        self._rest: dict[str, Any] = {}
        self._frame: tuple[bytes, bytes] | None = None
        """What came before and after the last chunk's delta, if a repeat of that would add nothing."""
        self._is_padded = False

    def add(self, data: bytes) -> bool:
        if self._is_padded:
            data = _PADDING.sub(b"}", data)
        delta, frame = None, self._frame
        if frame and data.startswith(frame[0]) and data.endswith(frame[1]):  # As nearly every chunk does.
            delta = parse_body(data[len(frame[0]) : -len(frame[1])])
        if type(delta) is not dict:
            self._frame = None
            if type(delta := self._add_all_but_delta(parse_body(data), data)) is not dict:
                return False
        if len(delta) == 1 and type(text := delta.get("content")) is str is type(
            self._message.get("content")
        ):
            so_far = self._message.pop("content")  # As in `_join`.
            so_far += text
            self._message["content"] = so_far
            return bool(text)
        _join(self._message, delta)
        return any(value for name, value in delta.items() if name != "role")

    def _add_all_but_delta(self, event: Any, data: bytes) -> Any:
        """Returns the delta."""
        if event == "[DONE]":
            choices = [self._choice | {"message": self._message}] if self._message or self._choice else []
            self.body = self._rest | {"choices": choices}
        if isinstance(event, list) and event:  # Gemini's errors.
            event = event[0]
        if not isinstance(event, dict):
            return None
        if (padding := event.pop("obfuscation", None)) is not None:
            self._is_padded = True
        choices, groq = event.pop("choices", None), event.pop("x_groq", None)
        if isinstance(groq, dict):
            event |= other_fields(groq, ("id",))
        for name, value in event.items():
            if value:  # Usage is a running total, so the last one counts.
                self._rest[name] = value
        if event.get("error") or event.get("object") == "error":
            self.body = event
            if field_of(event, "error", "failed_generation") == "":  # Groq has streamed it already.
                event["error"]["failed_generation"] = self._message.get("content", "")
        if not isinstance(choices, list) or not choices or not isinstance(choice := choices[0], dict):
            return None
        delta = choice.pop("delta", None)
        others = (padding, groq, *(value for name, value in choice.items() if name != "index"))
        if delta and all(each is None for each in others):
            self._frame = _around_delta(data)
        if finish := choice.pop("finish_reason", None):
            self._choice["finish_reason"] = finish
        if choice.get("error"):
            self.body = {"error": choice["error"]}
        _join(self._choice, choice)
        return delta


def _around_delta(data: bytes) -> tuple[bytes, bytes] | None:
    if data.count(b'"delta"') == 1 and (key := _DELTA_KEY.search(data)):
        with suppress(ValueError):  # Latin-1 has a character for each byte, so positions carry over.
            return data[: key.end()], data[DECODER.raw_decode(data.decode("latin-1"), key.end())[1] :]
    return None


def new_assembler() -> Assembler:
    return Assembler()


def _join(whole: dict[str, Any], delta: dict[str, Any]) -> None:
    for name, value in delta.items():
        # Taken out, so that Python can lengthen a text in place and a long reply takes linear time.
        so_far = whole.pop(name, None)
        if isinstance(value, list):
            so_far = so_far if isinstance(so_far, list) else []
            _join_items(so_far, value, name)
        elif value is None or (value == "" and so_far):
            pass
        elif isinstance(value, str) and isinstance(so_far, str):
            if name not in _LABELS or (name == "name" and value != so_far):
                so_far += value
        elif isinstance(value, dict) and isinstance(so_far, dict):
            _join(so_far, value)
        else:
            so_far = value
        if so_far is not None:
            whole[name] = so_far


def _join_items(items: list[Any], deltas: list[Any], name: str) -> None:
    for delta in deltas:
        earlier = None
        if isinstance(delta, dict) and ("index" in delta or (name == "tool_calls" and _continues(delta))):
            earlier = next((item for item in reversed(items) if _is_same_item(item, delta)), None)
        if earlier is None:
            items.append(delta)
        else:
            _join(earlier, delta)


def _continues(call: dict[str, Any]) -> bool:
    """For a tool call with no index. Gemini sends each of those whole."""
    return bool(call.get("id")) or not field_of(call, "function", "name")


def _is_same_item(item: Any, delta: dict[str, Any]) -> bool:
    return isinstance(item, dict) and all(
        item.get(key) in (None, "") or delta.get(key) in (None, "", item[key])
        for key in ("index", "id", "type")
    )
