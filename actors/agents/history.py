"""Recognising the model's replies in an agent's later requests, and a request in the journal."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import orjson

from actors.agents.apis.requests import HINTS, Request
from actors.models.dialects import chat
from actors.models.replies import field_of
from protocol.chat import PROVIDER_FIELDS, Message, text_of
from protocol.growing import Growing, Sealed
from protocol.json_data import copy_json, dumps, json_object

_NOT_SETTINGS = HINTS | {"messages", "input", "system", "instructions"}

_Key = tuple[str, ...]
_Restored = tuple[list[Message], list[Message], dict[_Key, int]]
"""A history as it was told and as it was sampled, and how often each reply comes in it."""
_Hashed = tuple[bytes, dict[str, int]]
"""A history's hash, and the number of each tool call's id."""


class Replies:
    """The model's messages, by what is left of them once an agent's library has sent them back.

    A library respaces arguments and drops the fields that it does not know. The trace would then hold a
    message twice, and a provider would miss its reasoning and signatures.
    """

    def __init__(self) -> None:
        self._known: dict[_Key, list[tuple[Message, Message]]] = {}
        self._histories = Growing[_Restored](([], [], {}))

    def add(self, as_told: Message, as_sampled: Message) -> None:
        """Nothing may change either of them afterwards."""
        self._known.setdefault(_key(as_told), []).append((as_told, as_sampled))

    def restore(self, messages: Sequence[Message]) -> tuple[list[Message], list[Message]]:
        """`messages` with each known reply as the agent was told it, and again as the model gave it."""
        told, sampled, _ = self._histories.of(messages, self._restore_more)
        return Sealed(told), Sealed(sampled)

    def _restore_more(self, earlier: _Restored, new: Sequence[Message]) -> _Restored:
        new = copy_json(new)  # They are kept, and the agent may change its own.
        told, sampled, seen = [*earlier[0], *new], [*earlier[1], *new], earlier[2].copy()
        for at, message in enumerate(new, len(earlier[0])):
            if message["role"] == "assistant":
                count = seen.get(key := _key(message), 0)
                # Each is used once, as a provider refuses a request that has one of its ids twice.
                for known in self._known.get(key, [])[count : count + 1]:
                    if _has_same_calls(message, known[0]):
                        told[at], sampled[at] = known
                    seen[key] = count + 1
        return told, sampled, seen


def _key(message: Message) -> _Key:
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

    if not any(PROVIDER_FIELDS in message for message in sampled):
        return body
    return body | {"messages": [*map(restored, body["messages"], sampled)]}


class Digests:
    """What the journal knows a request by: all of it but its ids, and the text that `volatile` matches."""

    def __init__(self, volatile: Sequence[re.Pattern[bytes]]) -> None:
        self._volatile = volatile
        self._histories = Growing[_Hashed]((b"", {}))

    def of(self, request: Request, role: str) -> int:
        history, _ = self._histories.of(request.messages, self._hash_more)
        settings = {name: value for name, value in request.body.items() if name not in _NOT_SETTINGS}
        return int.from_bytes(self._hash(history, [role, request.api, settings or request.params])[:7]) + 1

    def _hash_more(self, earlier: _Hashed, new: Sequence[Message]) -> _Hashed:
        hashed, numbers = earlier[0], earlier[1].copy()
        for message in new:  # One at a time, so that it does not matter which requests came before.
            hashed = self._hash(hashed, _without_ids(message, numbers))
        return hashed, numbers

    def _hash(self, before: bytes, value: Any) -> bytes:
        encoded = orjson.dumps(orjson.loads(dumps(value)), option=orjson.OPT_SORT_KEYS)
        for pattern in self._volatile:  # One pattern with alternatives takes ten times as long.
            encoded = pattern.sub(b"", encoded)
        return hashlib.sha256(before + encoded).digest()


def _without_ids(message: Message, numbers: dict[str, int]) -> Message:
    """`numbers` has a number for each tool call's id so far, and gains this message's."""
    if calls := message.get("tool_calls"):
        calls = [call | {"id": numbers.setdefault(str(call.get("id")), len(numbers))} for call in calls]
        return message | {"tool_calls": calls}
    if "tool_call_id" in message:
        return message | {"tool_call_id": numbers.get(str(message["tool_call_id"]))}
    return message
