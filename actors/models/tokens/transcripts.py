"""The ids of an episode's conversations so far, which each later request is appended to."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from actors.models.template import as_plain
from protocol.chat import Message
from protocol.json_data import copy_json

_KEPT = 16


@dataclass(slots=True, eq=False)
class Transcript:
    """A request and its reply, with the ids that the model read and sampled."""

    messages: list[Message]
    """Copies, because a hook may change a message in place, and that change must be sent."""
    tools: Any
    ids: "array[int]"
    end_token: int | None

    def is_start_of(self, messages: Sequence[Message], tools: Any) -> bool:
        count = len(self.messages)
        if len(messages) <= count or tools != self.tools:
            return False
        return messages[:count] == self.messages or all(map(_reads_alike, self.messages, messages))


class Transcripts:
    """An agent may have several conversations going, so it keeps the latest few."""

    def __init__(self) -> None:
        self._kept: list[Transcript] = []

    def __bool__(self) -> bool:
        return bool(self._kept)

    def extended_by(self, messages: Sequence[Message], tools: Any) -> Transcript | None:
        found = (each for each in reversed(self._kept) if each.is_start_of(messages, tools))
        return max(found, key=lambda each: len(each.messages), default=None)

    def add(
        self, base: Transcript | None, messages: list[Message], tools: Any, ids: "array[int]", end: int | None
    ) -> None:
        """`messages` end with the reply. `base` is the transcript that they extend, which this replaces."""
        known = base.messages if base else []
        copies = known + copy_json(messages[len(known) :])
        self._kept = [each for each in self._kept if each is not base]
        if len(self._kept) == _KEPT:
            self._kept.remove(min(self._kept, key=lambda each: len(each.ids)))
        self._kept.append(Transcript(copies, base.tools if base else copy_json(tools), ids, end))


def _reads_alike(one: Message, other: Message) -> bool:
    """Libraries send a message back with null fields, respaced arguments, or its text as parts."""
    return one == other or _essence(one) == _essence(other)


def _essence(message: Message) -> Message:
    plain = as_plain(message)
    if plain["role"] == "assistant":
        calls = [call.get("function") for call in plain.get("tool_calls") or ()]
        return {"role": "assistant", "content": plain["content"].strip(), "tool_calls": calls}
    return {name: value for name, value in plain.items() if value is not None and name != "cache_control"}
