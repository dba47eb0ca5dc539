"""Recognising the model's replies in an agent's later requests, and a request in the journal."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from actors.agents.apis.requests import HINTS, Request
from actors.models.dialects import chat
from actors.models.replies import field_of
from protocol.chat import PROVIDER_FIELDS, Message, text_of
from protocol.json_data import dumps, json_object


class Replies:
    """The model's messages, by what is left of them once an agent's library has sent them back.

    A library respaces arguments and drops the fields that it does not know. The trace would then hold a
    message twice, and a provider would miss its reasoning and signatures.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[str, ...], list[tuple[Message, Message]]] = {}

    def add(self, as_told: Message, as_sampled: Message) -> None:
        self._known.setdefault(_key(as_told), []).append((as_told, as_sampled))

    def restore(self, messages: Sequence[Message]) -> tuple[list[Message], list[Message]]:
        """`messages` with each known reply as the agent was told it, and again as the model gave it."""
        told, sampled, seen = list(messages), list(messages), Counter[tuple[str, ...]]()
        for at, message in enumerate(messages):
            if message["role"] == "assistant":
                key = _key(message)
                # Each is used once, as a provider refuses a request that has one of its ids twice.
                for known in self._known.get(key, [])[seen[key] : seen[key] + 1]:
                    if _has_same_calls(message, known[0]):
                        told[at], sampled[at] = known
                seen[key] += 1
        return told, sampled


def _key(message: Message) -> tuple[str, ...]:
    ids = (str(call.get("id")) for call in message.get("tool_calls") or ())
    return text_of(message.get("content")).strip(), *ids


def _has_same_calls(one: Message, other: Message) -> bool:
    def parsed(message: Message) -> Iterator[Any]:
        for call in message.get("tool_calls") or ():
            arguments = field_of(call, "function", "arguments")
            yield (
                field_of(call, "function", "name"),
                arguments if (read := json_object(arguments)) is None else read,
            )

    return (one.get("tool_calls") or None) == other.get("tool_calls") or [*parsed(one)] == [*parsed(other)]


def with_dropped_fields(body: dict[str, Any], sampled: Sequence[Message]) -> dict[str, Any]:
    """A chat-completions request with the provider's fields that the agent's library did not send back."""

    def restored(sent: Message, known: Message) -> Message:
        if PROVIDER_FIELDS not in known:
            return sent
        whole: Message = chat.write_request({"messages": [known]})["messages"][0]
        calls = zip(whole.get("tool_calls", ()), sent.get("tool_calls") or (), strict=False)
        calls_restored = [own | theirs for own, theirs in calls]
        return whole | sent | ({"tool_calls": calls_restored} if calls_restored else {})

    return body | {"messages": [*map(restored, body["messages"], sampled)]}


def digest_of(request: Request, role: str, volatile: re.Pattern[bytes]) -> int:
    """What the journal knows a request by: all of it but its ids, and the text that `volatile` matches."""
    numbers: dict[str, int] = {}

    def without_ids(message: Message) -> Message:
        if calls := message.get("tool_calls"):
            calls = [call | {"id": numbers.setdefault(str(call.get("id")), len(numbers))} for call in calls]
            return message | {"tool_calls": calls}
        if "tool_call_id" in message:
            return message | {"tool_call_id": numbers.get(str(message["tool_call_id"]))}
        return message

    history = ("messages", "input", "system", "instructions")
    settings = {name: value for name, value in request.body.items() if name not in (*HINTS, *history)}
    whole = [role, request.api, [*map(without_ids, request.messages)], settings or request.params]
    encoded = volatile.sub(b"", orjson.dumps(orjson.loads(dumps(whole)), option=orjson.OPT_SORT_KEYS))
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=7).digest()) + 1
