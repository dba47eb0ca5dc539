"""What the dialects need to make a `Reply` out of whatever a server sent."""

import json
import math
import re
from collections.abc import Iterable
from typing import Any

import orjson

from protocol.chat import Message, ModelCall, Reply, ToolCall, VersionMark, text_of
from protocol.errors import ContractError
from protocol.json_data import as_text, dumps, json_object, to_json_data

MALFORMED = "malformed_arguments"
"""The only key of the object that stands in a message for arguments that could not be read."""


def _finite_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return number


# Unlike orjson it takes a lone surrogate and finds where a value ends.
DECODER = json.JSONDecoder(parse_float=_finite_float, parse_constant=_finite_float)
_TAG_IN_PROSE = re.compile(r"(?<=`)</?think>(?=`)|(?<=\w )</?think>(?= (?:tag|token|block)s?\b)")


class Incomplete(Exception):
    """A 200 that holds no finished reply. The request is worth sending again."""


def parse_body(body: bytes) -> Any:
    """The body as JSON, or else as text."""
    try:
        return orjson.loads(body)
    except ValueError:
        text = body.decode("utf-8-sig", "replace")
    try:  # Servers send lone surrogates and NaN, which only the lenient parser takes.
        return orjson.loads(dumps(json.loads(text)))
    except (ValueError, TypeError, RecursionError):
        return text


def read_arguments(value: Any) -> dict[str, Any] | None:
    """The object that `value` is, or decodes to in one or two passes, if a record can hold it."""
    try:
        for _ in range(2):
            value = DECODER.decode(value) if isinstance(value, str) else value
        return to_json_data(value, "the arguments") if isinstance(value, dict) else None
    except (ValueError, RecursionError, ContractError):
        return None


def arguments_of(call: Any) -> dict[str, Any] | None:
    """The arguments of a message's tool call, or None if the model's could not be read."""
    arguments = read_arguments(field_of(call, "function", "arguments") or {})
    return None if arguments is None or arguments.keys() == {MALFORMED} else arguments


def field_of(value: Any, *path: str) -> Any:
    """Any level of a reply may be missing, null or of another type."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def count_at(value: Any, *path: str) -> int | None:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if type(value) is int and 0 <= value < 2**40 else None


def list_at(value: Any, *path: str) -> list[Any]:
    found = field_of(value, *path)
    return found if isinstance(found, list) else []


def as_floats(values: list[Any]) -> list[float | None]:
    """None for whatever is not a number."""
    if set(map(type, values)) == {float}:
        return values
    return [float(each) if isinstance(each, int | float) else None for each in values]


def token_ids(value: Any) -> list[int] | None:
    return value if isinstance(value, list) and set(map(type, value)) == {int} else None


def version_of(body: dict[str, Any]) -> str | None:
    return (
        "@".join(filter(None, (text_of(body.get("model")), text_of(body.get("system_fingerprint"))))) or None
    )


def version_marks(fields: Any) -> list[VersionMark] | None:
    """The versions of weights that vLLM or SGLang gives. Both say `default` until a trainer names one."""
    spans = list_at(fields, "weight_versions") or [{"version": field_of(fields, "weight_version")}]
    marks = [(count_at(span, "start") or 0, text_of(field_of(span, "version"))) for span in spans]
    return [(start, name) for start, name in marks if name not in ("", "default")] or None


def read_logprobs(entries: list[Any], call: ModelCall) -> None:
    """Fills in `call` from one entry for each sampled token."""
    if not entries:
        return
    call.tokens = [text_of(field_of(entry, "token")) for entry in entries]
    call.logprobs = as_floats([field_of(entry, "logprob") for entry in entries])
    call.token_ids = call.token_ids or token_ids([field_of(entry, "id") for entry in entries])
    alternatives = [list_at(entry, "top_logprobs") for entry in entries]
    if any(alternatives):
        call.top_logprobs = [
            [[field_of(other, "token"), field_of(other, "logprob")] for other in others]
            for others in alternatives
        ]


def split_reasoning(text: str) -> tuple[str, str]:
    """The answer and the reasoning. A chat template may have supplied the opening tag itself."""
    if "think>" not in text or "think>" not in _TAG_IN_PROSE.sub("", text):
        return text, ""
    before, _, answer = text.rpartition("</think>")
    answer, _, unfinished = answer.partition("<think>")
    return answer.strip(), (before.replace("<think>", "", 1) + unfinished).strip()


def make_reply(
    call: ModelCall,
    text: str,
    raw_calls: Iterable[tuple[Any, Any, Any]] = (),
    *,
    reasoning: str = "",
    problem: str | None = None,
    position: int = 0,
) -> Reply:
    """`raw_calls` are (id, name, arguments) as sent. `position` makes the ids that we supply unique."""
    text, inline_reasoning = split_reasoning(text)
    call.reasoning = "\n".join(filter(None, (reasoning, inline_reasoning))) or None
    message: Message = {"role": "assistant", "content": text}
    tool_calls = []
    for index, (call_id, name, raw) in enumerate(raw_calls):
        arguments = {} if raw is None or raw == "" else read_arguments(raw)
        tool_call = ToolCall(str(call_id or f"call_{position}_{index}"), str(name or "unnamed"), arguments)
        tool_calls.append(tool_call)
        # Servers refuse history with malformed arguments, so those travel inside a valid object.
        encoded = as_text({MALFORMED: raw} if arguments is None else arguments)
        if (
            raw != encoded
            and isinstance(raw, str)
            and raw[:1] == "{"
            and arguments
            and json_object(raw) == arguments
        ):
            encoded = raw  # The model's own spacing, which the server's cache has.
        function = {"name": tool_call.name, "arguments": encoded}
        message.setdefault("tool_calls", []).append(
            {"id": tool_call.id, "type": "function", "function": function}
        )
    return Reply(message, text, tuple(tool_calls), call, problem)
