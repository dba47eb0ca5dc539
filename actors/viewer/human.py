"""A person's lane in a match: the policy that waits for their move, and what their controls need to know."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import anyio
import orjson

from actors.models.replies import make_reply
from actors.policies.conversation import is_chat_turn
from actors.policies.parsing import read_action
from protocol.chat import ModelCall, as_content
from protocol.context import current_episode
from protocol.errors import ConfigError
from protocol.interfaces import Prompt, Turn, action_json_schema

PERSON = "you"
"""The name of the human player's lane."""


@dataclass(frozen=True, slots=True)
class MoveRequest:
    """The person is to move. Their time runs from when `shown` is set, as other lanes may hold it up."""

    briefing: Any
    """The observation as a model would be told it. None if the game has no words of its own for it."""
    shown: anyio.Event = field(default_factory=anyio.Event)


class HumanPolicy:
    """A policy that waits for a person's move.

    The move is parsed like a model's reply, but one that cannot be parsed is rejected without costing a turn.
    """

    def __init__(self, on_turn: Callable[[MoveRequest], None], move_timeout: float) -> None:
        self._on_turn = on_turn
        self._move_timeout = move_timeout
        self._turn: Turn | None = None
        self._action: Any = None

    async def __call__(self, turn: Turn) -> Any:
        show = turn.prompt.show if turn.prompt else None
        request = MoveRequest(as_content(show(turn.observation)) if show else None)
        self._turn, self._moved = turn, anyio.Event()
        self._on_turn(request)
        context = current_episode.get()
        try:
            with context.outside_deadline() if context else nullcontext():
                await request.shown.wait()
                with anyio.move_on_after(self._move_timeout):
                    await self._moved.wait()
                    return self._action
        finally:
            self._turn = None
        raise TimeoutError(f"no move was made for {self._move_timeout:g} s")

    def submit_move(self, text: str) -> None:
        """Answers the pending turn. Raises InvalidAction if `text` cannot be parsed as a move."""
        if (turn := self._turn) is None:
            raise ConfigError("it is not your turn")
        reply = make_reply(ModelCall(PERSON), text)
        if is_chat_turn(turn):
            self._action = reply.message
        elif turn.prompt is None:
            self._action = _json_or_text(text)
        else:
            self._action = read_action(reply, turn.prompt, action_json_schema(turn.prompt))
        self._turn = None
        self._moved.set()


def fields_by_choice(prompt: Prompt | None) -> dict[str, Any] | None:
    """For a schema whose one required field chooses the kind of action, the other fields that each kind uses.

    A flat schema cannot say that. So the prompt's `read` is given each kind with every field filled in, and
    the fields that it keeps are the ones that are used. None if it keeps the same ones for every kind.
    """
    schema = action_json_schema(prompt) or {}
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if prompt is None or prompt.read is None or len(required) != 1:
        return None
    [chooser] = required
    with suppress(Exception):  # `read` may refuse made-up values, or return something other than fields.
        filled = {name: _example_of(part) for name, part in properties.items()}
        kept = {choice: prompt.read(filled | {chooser: choice}) for choice in properties[chooser]["enum"]}
        if all(isinstance(action, Mapping) and chooser in action for action in kept.values()):
            uses = {
                str(choice): [name for name in properties if name != chooser and name in action]
                for choice, action in kept.items()
            }
            return {"chooser": chooser, "uses": uses} if len(set(map(tuple, uses.values()))) > 1 else None
    return None


def _example_of(part: Mapping[str, Any]) -> Any:
    if "enum" in part:
        return part["enum"][0]
    return {"string": "text", "boolean": True}.get(part.get("type", ""), part.get("minimum", 1))


def _json_or_text(text: str) -> Any:
    try:
        return orjson.loads(text)
    except ValueError:
        return text
