"""A policy that plays a fixed list of actions."""

from collections.abc import Iterable
from typing import Any

from protocol.interfaces import Decision, Turn


class ScriptedPolicy:
    """Plays `actions` in order, one a turn, and truncates the episode if they run out."""

    def __init__(self, actions: Iterable[Any]) -> None:
        self._actions = list(actions)
        self.settings = {"script": self._actions}

    async def __call__(self, turn: Turn) -> Decision:
        if len(turn.history) >= len(self._actions):
            return Decision(stop="script_ended")
        return Decision(self._actions[len(turn.history)])
