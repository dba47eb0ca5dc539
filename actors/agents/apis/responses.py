"""Serving OpenAI's Responses API."""

from collections.abc import Iterator
from typing import Any

from actors.agents.apis import chat
from actors.agents.apis.requests import (
    Refusal,
    Request,
    calls_as_written,
    function_tool,
    objects,
    parts_of,
    started_at,
    text_at,
    text_part,
    tool_call,
)
from actors.models.replies import field_of, list_at
from protocol.chat import Message, Reply, Usage, is_text_part, text_of
from protocol.json_data import as_text, json_object

_PARAMS = {"max_output_tokens": "max_tokens", "temperature": "temperature", "top_p": "top_p"}
_HANDLED = (
    "input",
    "instructions",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "reasoning",
    "text",
    "include",
)
_MORE_TOOLS = "additional_tools"
"""An input item in which tools may be offered too."""
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
"""A `custom` tool takes text, and the other APIs' tools take an object."""


def read_request(body: dict[str, Any]) -> Request:
    if body.get("background"):
        raise Refusal("a reply cannot be fetched later, so leave `background` out")
    request = Request("responses", body)
    if instructions := body.get("instructions"):
        request.add("system", [text_part(instructions)])
    for item in input_items(body):
        _add_item(item, request)
    request.untranslatable += (f"`{name}`" for name in ("conversation", "prompt") if body.get(name))
    if not (request.messages or request.untranslatable):
        raise Refusal("`input` must hold at least one message")
    request.take_params(_PARAMS, _HANDLED)
    _read_tools(request)
    _read_output_settings(request)
    return request


def input_items(body: dict[str, Any]) -> list[dict[str, Any]]:
    given = body.get("input")
    return [{"role": "user", "content": given}] if isinstance(given, str) else objects(given, "input")


def _add_item(item: dict[str, Any], request: Request) -> None:
    kind = item.get("type") or "message"
    if kind == "message" and item.get("role") == "assistant":
        # Commentary is reasoning, which the session puts back as the model sent it.
        request.add_to_reply("" if item.get("phase") == "commentary" else text_of(item.get("content")))
    elif kind == "message":
        parts = [_part(each, request) for each in parts_of(item.get("content"))]
        request.add(text_at(item, "role", "message"), parts)
    elif kind in ("function_call", "custom_tool_call"):
        arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
        name = _flat_name(item.get("namespace"), str(item.get("name")))
        request.add_to_reply(call=tool_call(item.get("call_id"), name, arguments))
    elif kind in ("function_call_output", "custom_tool_call_output"):
        output = item.get("output")
        parts = parts_of(output if isinstance(output, list) else as_text(output))
        request.add("tool", [_part(each, request) for each in parts], tool_call_id=item.get("call_id"))
    elif kind not in ("reasoning", _MORE_TOOLS):
        request.untranslatable.append(f"an item of type {kind!r:.40}")
        _add_other_item(str(kind), item, request)


def _add_other_item(kind: str, item: dict[str, Any], request: Request) -> None:
    """For the trace alone, which shows a built-in tool's call as any other."""
    call_id = item.get("call_id") or item.get("id")
    fields = {name: value for name, value in item.items() if name not in ("type", "id", "call_id", "status")}
    if kind.endswith("_call"):
        request.add_to_reply(call=tool_call(call_id, kind.removesuffix("_call"), fields))
    elif kind.endswith("_output"):
        request.add("tool", [text_part(fields)], tool_call_id=call_id)
    else:
        request.add("user", [{"type": kind, **fields}])


def _part(part: dict[str, Any], request: Request) -> dict[str, Any]:
    kind = part.get("type")
    if is_text_part(part):
        return part
    if kind == "input_image" and part.get("image_url"):
        detail = {"detail": part["detail"]} if part.get("detail") in ("low", "high") else {}
        return {"type": "image_url", "image_url": {"url": part["image_url"], **detail}}
    if kind == "input_file" and part.get("file_data"):
        return {"type": "file", "file": {"filename": part.get("filename"), "file_data": part["file_data"]}}
    request.untranslatable.append(f"a part of type {kind!r:.40} that does not hold its own data")
    return part


def _flat_name(namespace: Any, name: str) -> str:
    return f"{str(namespace).rstrip('_')}__{name}" if namespace else name


def _offered(body: dict[str, Any]) -> list[dict[str, Any]]:
    holders = [body, *(item for item in input_items(body) if item.get("type") == _MORE_TOOLS)]
    return [tool for holder in holders for tool in objects(holder.get("tools"), "tools")]


def _own_tools(body: dict[str, Any]) -> dict[str, tuple[str | None, dict[str, Any]]]:
    """The tools that the agent runs itself, with their namespaces, by the name that other APIs are given."""
    found = {}
    for outer in _offered(body):
        namespace = text_at(outer, "name", "namespace") if outer.get("type") == "namespace" else None
        for tool in objects(outer.get("tools"), "tools") if namespace else [outer]:
            if tool.get("type") in ("function", "custom"):
                found[_flat_name(namespace, text_at(tool, "name", "tool"))] = namespace, tool
    return found


def _read_tools(request: Request) -> None:
    body, params, own = request.body, request.params, _own_tools(request.body)
    for tool in _offered(body):
        if tool.get("type") not in ("function", "custom", "namespace"):
            request.left_out.append(f"the built-in tool {tool.get('type')!r:.40}")
    choice = body.get("tool_choice")
    if field_of(choice, "type") in ("function", "custom"):
        choice = {"type": "function", "function": {"name": field_of(choice, "name")}}
    elif choice not in (None, "auto", "none") and not (choice == "required" and own):
        request.untranslatable.append("a `tool_choice` that names or forces a built-in tool, or lists tools")
    if own:
        params["tools"] = [_function(name, tool) for name, (_, tool) in own.items()]
        if choice:
            params["tool_choice"] = choice
        if body.get("parallel_tool_calls") is False:
            params["parallel_tool_calls"] = False


def _function(name: str, tool: dict[str, Any]) -> dict[str, Any]:
    if tool["type"] == "function":
        return function_tool(name, tool, tool.get("parameters"))
    description = as_text(tool.get("description") or "")
    if grammar := field_of(tool, "format", "definition"):
        description += f"\n\n`input` must follow this grammar:\n{grammar}"
    return function_tool(name, {"description": description}, _FREE_TEXT)


def _read_output_settings(request: Request) -> None:
    body = request.body
    if effort := field_of(body, "reasoning", "effort"):
        request.params["reasoning_effort"] = effort
    if field_of(body, "text", "verbosity"):
        request.left_out.append("`text.verbosity`")
    if "message.output_text.logprobs" in list_at(body, "include"):
        request.left_out.append("logprobs")
    wanted = field_of(body, "text", "format")
    if (kind := field_of(wanted, "type")) == "json_schema":
        schema = {name: value for name, value in wanted.items() if name != "type"}
        request.params["response_format"] = {"type": kind, "json_schema": schema}
    elif kind == "json_object":
        request.params["response_format"] = {"type": kind}


def write_reply(reply: Reply, request: Request) -> dict[str, Any]:
    call, body = reply.call, request.body
    usage = call.usage or Usage()
    prompt, output = usage.input_tokens or 0, usage.output_tokens or 0
    cut_for = {"length": "max_output_tokens", "content_filter": "content_filter"}.get(
        call.finish_reason or ""
    )
    return {
        "id": f"resp_{call.id:x}",
        "object": "response",
        "created_at": started_at(reply),
        "model": call.model,
        "status": "incomplete" if cut_for else "completed",
        "incomplete_details": cut_for and {"reason": cut_for},
        "error": None,
        "output": list(_output(reply, request)),
        "tools": body.get("tools") or [],
        "tool_choice": body.get("tool_choice") or "auto",
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "usage": {
            "input_tokens": prompt,
            "output_tokens": output,
            "total_tokens": prompt + output,
            "input_tokens_details": {
                "cached_tokens": usage.cached_tokens or 0,
                "cache_write_tokens": usage.cache_write_tokens or 0,
            },
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        },
    }


def _output(reply: Reply, request: Request) -> Iterator[dict[str, Any]]:
    suffix, own = f"{reply.call.id:x}", _own_tools(request.body)
    if reply.call.reasoning:
        summary = [{"type": "summary_text", "text": reply.call.reasoning}]
        yield {"type": "reasoning", "id": f"rs_{suffix}", "summary": summary}
    if reply.text or not reply.tool_calls:
        part: dict[str, Any] = {"type": "output_text", "text": reply.text, "annotations": []}
        if reply.problem and not reply.text:
            part = {"type": "refusal", "refusal": reply.problem}
        fields = {"role": "assistant", "status": "completed", "content": [part]}
        yield {"type": "message", "id": f"msg_{suffix}", **fields}
    for index, (call_id, name, arguments) in enumerate(calls_as_written(reply)):
        namespace, tool = own.get(name) or (None, {"type": "function", "name": name})
        item = {"id": f"fc_{suffix}_{index}", "call_id": call_id, "name": tool["name"], "status": "completed"}
        item |= {"namespace": namespace} if namespace else {}
        if tool["type"] == "custom":
            text = field_of(json_object(arguments), "input")
            yield {"type": "custom_tool_call", **item, "input": arguments if text is None else as_text(text)}
        else:
            yield {"type": "function_call", **item, "arguments": arguments}


def read_back(body: dict[str, Any]) -> Message:
    request = Request("responses", {})
    for item in body["output"]:
        if isinstance(item, dict):
            _add_item(item | {"role": "assistant"} if item.get("type") == "message" else item, request)
    return request.last_reply()


def events(body: dict[str, Any], request: Request) -> Iterator[Any]:
    begun: dict[str, Any] = body | {
        "status": "in_progress",
        "output": [],
        "usage": None,
        "incomplete_details": None,
    }
    named: list[tuple[str, dict[str, Any]]] = [
        (kind, {"response": begun}) for kind in ("created", "in_progress")
    ]
    for index, item in enumerate(body["output"]):
        named += ((kind, fields | {"output_index": index}) for kind, fields in _item_events(item))
    named.append(("incomplete" if body.get("status") == "incomplete" else "completed", {"response": body}))
    for number, (kind, fields) in enumerate(named):
        yield {"type": f"response.{kind}", "sequence_number": number, **fields}


def _item_events(item: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """An item starts empty, because clients add its deltas to it."""
    kind, of_item = str(item.get("type")), {"item_id": item.get("id")}
    empty = {"message": "content", "reasoning": "summary", "function_call": "arguments"}.get(kind)
    yield "output_item.added", {"item": item | {empty: "" if empty == "arguments" else []} if empty else item}
    if kind == "function_call":
        yield "function_call_arguments.delta", of_item | {"delta": item.get("arguments")}
        yield (
            "function_call_arguments.done",
            of_item | {name: item.get(name) for name in ("name", "arguments")},
        )
    elif kind == "message":
        for index, part in enumerate(list_at(item, "content")):
            yield from _part_events(part, "content_part", of_item | {"content_index": index})
    elif kind == "reasoning":
        for index, part in enumerate(list_at(item, "summary")):
            yield from _part_events(part, "reasoning_summary_part", of_item | {"summary_index": index})
    yield "output_item.done", {"item": item}


def _part_events(
    part: dict[str, Any], kind: str, place: dict[str, Any]
) -> Iterator[tuple[str, dict[str, Any]]]:
    name = "refusal" if part.get("type") == "refusal" else "text"
    stream = {"summary_text": "reasoning_summary_text", "refusal": "refusal"}.get(
        part.get("type", ""), "output_text"
    )
    logprobs = {"logprobs": part.get("logprobs") or []} if stream == "output_text" else {}
    yield f"{kind}.added", place | {"part": part | {name: ""}}
    yield f"{stream}.delta", place | {"delta": part.get(name, ""), **logprobs}
    yield f"{stream}.done", place | {name: part.get(name, ""), **logprobs}
    yield f"{kind}.done", place | {"part": part}


error = chat.error


def error_event(refusal: Refusal) -> dict[str, Any]:
    """Some clients read the error's fields from the event, and OpenAI's SDK raises only for its `error`."""
    details: dict[str, Any] = error(refusal)["error"]
    return details | {"type": "error", "sequence_number": 0, "error": details}
