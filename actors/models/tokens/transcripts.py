"""The ids of an episode's conversations so far, which each later request is appended to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from actors.models.template import as_plain
from protocol.chat import Message
from protocol.json_data import copy_json, safe_text
from protocol.token_ids import TokenIds

_KEPT = 16


class _ReplyEnd(NamedTuple):
    messages: int
    ids: int
    end_token: int | None


@dataclass(slots=True, eq=False)
class Transcript:
    """A request and its reply, with the ids that the model read and sampled."""

    messages: list[Message]
    """Copies, because a hook may change a message in place, and that change must be sent."""
    tools: Any
    ids: TokenIds
    ends: list[_ReplyEnd]
    """Of each reply that was sampled in it."""

    @classmethod
    def after(
        cls,
        base: "Transcript | None",
        messages: list[Message],
        tools: Any,
        ids: TokenIds,
        end: int | None,
    ) -> "Transcript":
        """`messages` end with the reply, and `ids` with its end token, `end`. Both begin with `base`'s."""
        start = base or cls([], copy_json(tools), ids, [])
        copies = start.messages + copy_json(messages[len(start.messages) :])
        return cls(copies, start.tools, ids, [*start.ends, _ReplyEnd(len(messages), len(ids), end)])

    @property
    def end_token(self) -> int | None:
        return self.ends[-1].end_token

    def is_start_of(self, messages: Sequence[Message], tools: Any) -> bool:
        count = len(self.messages)
        if len(messages) <= count or tools != self.tools:
            return False
        return messages[:count] == self.messages or all(map(_reads_alike, self.messages, messages))

    def cut_to(self, messages: int) -> "Transcript | None":
        """Its first so many messages, if they end with a reply that was sampled."""
        ends = [end for end in self.ends if end.messages <= messages]
        if not ends or ends[-1].messages != messages:
            return None
        return Transcript(self.messages[:messages], self.tools, self.ids[: ends[-1].ids], ends)


class Transcripts:
    """An agent may have several conversations going, so it keeps the latest few."""

    def __init__(self) -> None:
        self._kept: list[Transcript] = []

    def __bool__(self) -> bool:
        return bool(self._kept)

    def extended_by(self, messages: Sequence[Message], tools: Any) -> Transcript | None:
        """The longest that `messages` begin with. An agent may also branch from an earlier reply."""
        replied = next((n for n in range(len(messages), 0, -1) if messages[n - 1]["role"] == "assistant"), 0)
        starts = (
            each if len(each.messages) <= replied else each.cut_to(replied) for each in self._kept[::-1]
        )
        found = (each for each in starts if each and each.is_start_of(messages, tools))
        return max(found, key=lambda each: len(each.messages), default=None)

    def add(self, transcript: Transcript, replacing: Transcript | None) -> None:
        self._kept = [each for each in self._kept if each is not replacing]
        if len(self._kept) == _KEPT:
            self._kept.remove(min(self._kept, key=lambda each: len(each.ids)))
        self._kept.append(transcript)


def _reads_alike(one: Message, other: Message) -> bool:
    """Libraries send a message back with null fields, respaced arguments, or its text as parts."""
    return one == other or _essence(one) == _essence(other)


def _essence(message: Message) -> Message:
    plain = as_plain(message)
    plain["content"] = safe_text(plain["content"])  # As a record holds it, and as it was tokenized.
    if plain["role"] == "assistant":
        calls = [call.get("function") for call in plain.get("tool_calls") or ()]
        return {"role": "assistant", "content": plain["content"].strip(), "tool_calls": calls}
    return {name: value for name, value in plain.items() if value is not None and name != "cache_control"}
