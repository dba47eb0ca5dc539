"""The words that name a move."""

import re
import reprlib

from actors.envs.sokoban.board import DIRECTIONS, Direction
from protocol.errors import ConfigError, InvalidAction

CHOICES = "up, down, left or right"

MEANINGS: dict[str, Direction] = {
    word: direction
    for direction, compass in zip(DIRECTIONS, ("north", "south", "west", "east"), strict=True)
    for word in (direction, f"move_{direction}", compass, direction[0])
}


def read_moves(action: object) -> list[Direction]:
    """The canonical word for each item of an action. One bad item refuses them all."""
    if not isinstance(action, list | tuple):
        raise InvalidAction(f'the moves must be a list, such as ["up", "left"], not {reprlib.repr(action)}')
    if not action:
        raise InvalidAction(f"the list of moves is empty; give at least one of {CHOICES}")
    return [_read_move(item) for item in action]


def read_script(script: str) -> list[Direction]:
    """The moves of "right,down,left" or "rdl"."""
    words: list[str] = []
    for token in re.findall(r"[^,\s]+", script.lower()):
        words += list(token) if set(token) <= set("udlr") else [token]
    try:
        return read_moves(words)
    except InvalidAction as error:
        raise ConfigError(f"script: {error}, as in script=right,down,left or script=rdl") from None


def _read_move(item: object) -> Direction:
    word = item.strip().lower() if isinstance(item, str) else ""
    if word in MEANINGS:
        return MEANINGS[word]
    # Two numberings of the directions are in use and they disagree, so a number is never guessed at.
    if word.isdigit() or type(item) is int:
        raise InvalidAction(f"{reprlib.repr(item)} is a number, and moves are words; use {CHOICES}")
    raise InvalidAction(f"{reprlib.repr(item)} is not a move; use {CHOICES}")
