"""Serving chat completions."""

from collections.abc import Iterator
from typing import Any

from actors.agents.apis.requests import (
    Refusal,
    Request,
    calls_as_written,
    content_of,
    objects,
    parts_of,
    started_at,
    text_at,
    tool_call,
)
from actors.models.histories import translated
from actors.models.replies import field_of, list_at
from protocol.chat import Message, ModelCall, Reply, text_of

_PORTABLE = ("tools", "tool_choice", "parallel_tool_calls", "response_format", "reasoning_effort", "stop")
_SAMPLING = ("temperature", "top_p", "max_tokens", "seed", "logprobs", "top_logprobs")
_PARAMS = {name: name for name in (*_PORTABLE, *_SAMPLING)} | {"max_completion_tokens": "max_tokens"}
_FINISH_REASONS = ("stop", "length", "tool_calls", "content_filter")


def read_request(body: dict[str, Any]) -> Request:
    if body.get("n") not in (None, 1):
        raise Refusal("a call has one reply, so `n` must be 1; make that many requests at once instead")
    if not (messages := objects(body.get("messages"), "messages")):
        raise Refusal("`messages` must hold at least one message")
    # Not sealed, as the messages are the same whichever of them a client has moved its cache marks to.
    request = Request("chat", body, list(translated(_plain, messages)))
    request.take_params(_PARAMS, ("messages", "n"))
    request.untranslatable += (f"`{name}`" for name in ("functions", "audio") if body.get(name))
    for tool in objects(body.get("tools"), "tools"):
        if not isinstance(field_of(tool, "function", "name"), str):
            request.untranslatable.append(f"a tool of type {tool.get('type')!r:.40} with no function")
    return request


def _plain(message: dict[str, Any]) -> Message:
    """Without what clients add or drop as they send a message back, such as nulls and marks for a cache."""
    role, content = text_at(message, "role", "message"), message.get("content")
    if not isinstance(content, str):
        parts = [
            {name: value for name, value in part.items() if name != "cache_control"}
            for part in parts_of(content)
        ]
        content = text_of(parts) if role == "assistant" else content_of(parts)
    plain: Message = {"role": role, "content": content}
    if plain.keys() == message.keys():
        return plain
    calls = objects(message.get("tool_calls"), "tool_calls")
    if legacy := message.get("function_call"):
        calls = [*calls, {"id": "", "function": legacy}]
    if calls:
        plain["tool_calls"] = [_plain_call(call) for call in calls]
    return plain | {name: message[name] for name in ("tool_call_id", "name") if message.get(name)}


def _plain_call(call: dict[str, Any]) -> dict[str, Any]:
    if isinstance(custom := call.get("custom"), dict):
        return tool_call(call.get("id"), str(custom.get("name")), {"input": custom.get("input")})
    name, arguments = field_of(call, "function", "name"), field_of(call, "function", "arguments")
    return tool_call(call.get("id"), str(name), arguments)


def write_reply(reply: Reply, request: Request) -> dict[str, Any]:
    call, calls = reply.call, [tool_call(*each) for each in calls_as_written(reply)]
    message: dict[str, Any] = {
        "role": "assistant",
        "content": reply.text or (None if calls else ""),
        "refusal": reply.problem,
    }
    if calls:
        message["tool_calls"] = calls
    if call.reasoning:
        message["reasoning_content"] = call.reasoning
    finish = call.finish_reason
    if finish not in _FINISH_REASONS or finish == "stop":
        finish = "tool_calls" if calls else "stop"
    logprobs = _logprobs(call) if request.body.get("logprobs") else None
    return {
        "id": f"chatcmpl-{call.id:x}",
        "object": "chat.completion",
        "created": started_at(reply),
        "model": call.model,
        "choices": [{"index": 0, "message": message, "finish_reason": finish, "logprobs": logprobs}],
        "usage": _usage(call),
    }


def _logprobs(call: ModelCall) -> dict[str, Any] | None:
    def entry(token: str, logprob: float | None) -> dict[str, Any]:
        return {"token": token, "logprob": logprob, "bytes": None}

    if not call.tokens or not call.logprobs:
        return None
    alternatives = call.top_logprobs or [[]] * len(call.tokens)
    entries = [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in others]}
        for token, logprob, others in zip(call.tokens, call.logprobs, alternatives, strict=False)
    ]
    return {"content": entries, "refusal": None}


def _usage(call: ModelCall) -> dict[str, Any] | None:
    if (usage := call.usage) is None:
        return None
    prompt, output = usage.input_tokens or 0, usage.output_tokens or 0
    return {
        "prompt_tokens": prompt,
        "completion_tokens": output,
        "total_tokens": prompt + output,
        "prompt_tokens_details": {
            "cached_tokens": usage.cached_tokens or 0,
            "cache_write_tokens": usage.cache_write_tokens or 0,
        },
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
    }


def read_back(body: dict[str, Any]) -> Message:
    message = body["choices"][0]["message"]
    calls = [call for call in list_at(message, "tool_calls") if isinstance(call, dict)]
    return _plain(
        message | {"role": "assistant", "content": text_of(message.get("content")), "tool_calls": calls}
    )


def events(body: dict[str, Any], request: Request) -> Iterator[Any]:
    head = {name: value for name, value in body.items() if name not in ("choices", "usage")}
    head["object"] = "chat.completion.chunk"
    choice = {"index": 0, **body["choices"][0], "finish_reason": None}
    delta = {"role": "assistant", **choice.pop("message")}
    if calls := list_at(delta, "tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    yield head | {"choices": [choice | {"delta": delta}]}
    finish: dict[str, Any] = {
        "index": 0,
        "delta": {},
        "finish_reason": body["choices"][0].get("finish_reason") or "stop",
    }
    usage = {"usage": body.get("usage")}
    if field_of(request.body, "stream_options", "include_usage"):
        yield head | {"choices": [finish]}
        yield head | {"choices": [], **usage}
    else:  # A client that has not asked may not expect a chunk with no choice.
        yield head | {"choices": [finish], **usage}
    yield "[DONE]"


def error(refusal: Refusal) -> dict[str, Any]:
    message = str(refusal)
    if refusal.code == "context_length_exceeded":  # Clients look for these words, to shorten their history.
        message = f"This model's maximum context length is exceeded: {message}"
    return {
        "error": {"message": message, "type": "invalid_request_error", "param": None, "code": refusal.code}
    }


error_event = error
