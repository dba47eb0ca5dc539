"""Translating a request's history once for each message of an episode, and not once for each call."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from protocol.chat import Message
from protocol.context import current_episode
from protocol.growing import Growing
from protocol.json_data import copy_json

T = TypeVar("T")

_SHORT = 8
"""Up to so many messages, remembering the work would cost more than doing it again."""


def folded(key: Hashable, items: Sequence[Any], empty: T, extend: Callable[[T, Sequence[Any]], T]) -> T:
    """`extend(empty, items)`, from the episode's earlier result under `key`. Do not change the result."""
    if len(items) <= _SHORT or (context := current_episode.get()) is None:
        return extend(empty, items)
    growing: Growing[T] = context.model_state.setdefault(key, Growing(empty))
    # Copies, as the result may share their parts and is kept.
    return growing.of(items, lambda earlier, new: extend(earlier, copy_json(new)))


def translated(translate: Callable[..., T], messages: Sequence[Message], *args: Hashable) -> list[T]:
    """`translate(message, *args)` for each message."""

    def extend(earlier: list[T], new: Sequence[Message]) -> list[T]:
        return earlier + [translate(message, *args) for message in new]

    return folded((translate, *args), messages, [], extend)
