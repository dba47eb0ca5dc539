"""Finding the action in a model's reply. Nothing is repaired, guessed or partly accepted."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from actors.models.replies import DECODER, read_arguments
from protocol.chat import Reply
from protocol.errors import InvalidAction
from protocol.interfaces import Prompt

MAX_OBJECTS_TRIED = 1_000  # Each try may read the rest of the text.

_OBJECT_START = re.compile(r'\{\s*["}]')
_CALL_TAG = re.compile(r"<(?:tool_call|function=([\w.-]+))>\s*$")


def read_action(reply: Reply, prompt: Prompt, schema: dict[str, Any] | None) -> Any:
    """Raises InvalidAction with a reason that the model can act on. `schema` is the prompt's, as JSON."""
    if reply.problem:
        raise InvalidAction(reply.problem)
    if not reply.text.strip() and (schema is None or not reply.tool_calls):
        raise InvalidAction(_cut_off(reply) or "the reply was empty")
    if schema is None:
        return _read(prompt, reply.text)

    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    calls = calls or _calls_in_text(reply.text, prompt.tool, schema)
    if not calls:
        raise InvalidAction(_cut_off(reply) or "the reply held no tool call and no JSON action")
    actions = []
    for name, arguments in calls:
        if name != prompt.tool:
            raise InvalidAction(f"there is no tool called {name!r:.80}; the only one is {prompt.tool!r}")
        if arguments is None:
            raise InvalidAction(_cut_off(reply) or "the call's arguments were not a JSON object")
        if missing := [key for key in schema.get("required", ()) if key not in arguments]:
            raise InvalidAction(f"the action lacks {', '.join(map(repr, missing))}")
        actions.append(_read(prompt, arguments))
    if len(actions) == 1:
        return actions[0]
    if prompt.join is None:
        raise InvalidAction(f"the reply made {len(actions)} calls, and one is allowed")
    return prompt.join(actions)


def parsed_object(reply: Reply, prompt: Prompt, schema: dict[str, Any] | None) -> Any:
    """For the record: the arguments that `read_action` starts from, as a list if there were several calls."""
    if schema is None:
        return None
    found = [call.arguments for call in reply.tool_calls]
    with suppress(InvalidAction):
        found = found or [arguments for _, arguments in _calls_in_text(reply.text, prompt.tool, schema)]
    return found[0] if len(found) == 1 else found or None


def json_objects(text: str, *, nested: bool = False) -> Iterator[tuple[int, dict[str, Any]]]:
    """The whole JSON objects in `text`, with where each starts. `nested` adds those inside others."""
    end = 0
    starts = (match.start() for match in _OBJECT_START.finditer(text) if nested or match.start() >= end)
    for start in islice(starts, MAX_OBJECTS_TRIED):
        try:
            found, end = DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            continue
        yield start, found


def _calls_in_text(text: str, tool: str, schema: dict[str, Any]) -> list[tuple[str, dict[str, Any] | None]]:
    keys = schema.get("properties", {}).keys()
    calls: list[tuple[str, dict[str, Any] | None]] = []
    all_tagged = True
    for start, found in json_objects(text):
        tag = _CALL_TAG.search(text, max(0, start - 200), start)
        wrapped = next((key for key in ("arguments", "parameters") if key in found and key not in keys), None)
        if wrapped and "name" in found:
            calls.append((str(found["name"]), read_arguments(found[wrapped])))
        elif tag or not keys or not keys.isdisjoint(found):
            calls.append((tag[1] if tag and tag[1] else tool, read_arguments(found)))
        else:
            continue
        all_tagged &= tag is not None
    if all_tagged:
        return calls
    # Among prose, a second action may be a correction, an example or a plan. Choosing would be a guess.
    if any(call != calls[0] for call in calls):
        raise InvalidAction(f"the reply held {len(calls)} JSON actions that differ; give exactly one")
    return calls[:1]


def _read(prompt: Prompt, value: Any) -> Any:
    # Whatever a reader trips over is the model's doing. As an error it would drop out of the mean.
    try:
        if hasattr(prompt.schema, "model_validate"):
            value = prompt.schema.model_validate(value)
        return value if prompt.read is None else prompt.read(value)
    except InvalidAction:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise InvalidAction(f"the action could not be read: {' '.join(str(error).split()):.300}") from error


def _cut_off(reply: Reply) -> str | None:
    if reply.call.finish_reason == "length":
        return "the reply reached the token limit before it gave a whole action"
    return None
