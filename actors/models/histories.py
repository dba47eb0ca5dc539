"""Translating a request's history once for each message of an episode, and not once for each call."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from protocol.chat import Message
from protocol.context import current_episode
from protocol.growing import Growing, Sealed
from protocol.json_data import copy_json

T = TypeVar("T")

_SHORT = 8
"""Up to so many messages, remembering the work would cost more than doing it again."""


def folded(key: Hashable, items: Sequence[Any], empty: T, extend: Callable[[T, Sequence[Any]], T]) -> T:
    """`extend(empty, items)`, from the episode's earlier result under `key`. Do not change the result."""
    if (memory := _memory_for(items)) is None:
        return extend(empty, items)
    growing: Growing[T] = memory.setdefault(key, Growing(empty))
    if type(items) is Sealed:
        return growing.of(items, extend)
    # Copies, as the result may share their parts and is kept.
    return growing.of(items, lambda earlier, new: extend(earlier, copy_json(new)))


def translated(translate: Callable[..., T], messages: Sequence[Message], *args: Hashable) -> list[T]:
    """`translate(message, *args)` for each message. It is `Sealed` if it is remembered."""
    if _memory_for(messages) is None:
        return [translate(message, *args) for message in messages]

    def extend(earlier: Sealed[T], new: Sequence[Message]) -> Sealed[T]:
        return Sealed(earlier + [translate(message, *args) for message in new])

    return folded((translate, *args), messages, Sealed(), extend)


def _memory_for(items: Sequence[Any]) -> dict[object, Any] | None:
    context = current_episode.get()
    return None if len(items) <= _SHORT or context is None else context.model_state
