"""One TextArena game, kept off the global random generators and the network. Every call blocks."""

import functools
import inspect
import pkgutil
import threading
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import nltk
import textarena
from textarena.envs.registration import ENV_REGISTRY

from actors.envs.adapters.randomness import Dice, use_dice_in
from protocol.errors import ConfigError

_SETTING_UP = threading.Lock()  # Sokoban searches for its levels in global variables.
_offline = ContextVar("offline", default=False)
_download = nltk.download


@functools.wraps(_download)
def _download_unless_offline(*args: Any, **keywords: Any) -> Any:
    return False if _offline.get() else _download(*args, **keywords)


nltk.download = _download_unless_offline  # Word games call it when they are imported and when they are made.


@dataclass(frozen=True, slots=True)
class Rules:
    name: str
    options: Mapping[str, Any]
    players: int
    online: bool


class Table:
    def __init__(self, rules: Rules, seed: int) -> None:
        self.done = False
        self._dice = Dice(seed)
        self._seen: dict[int, str] = {}
        token = _offline.set(not rules.online)
        try:
            _prepare(rules.name, rules.online)
            self._env = self._dice.call(textarena.make, rules.name, **rules.options)
            with _SETTING_UP:
                self._dice.call(self._env.reset, num_players=rules.players, seed=seed)
        finally:
            _offline.reset(token)
        if (seats := self._env.state.num_players) != rules.players:
            raise ValueError(f"it ignores the number of players, and seats {seats}")
        self.player, self.news = self._look()

    def play(self, move: str) -> bool:
        """Whether the game refused the move, and asks the same player for another."""
        mover, errors = self.player, self._errors()
        self.done, _ = self._dice.call(self._env.step, action=move)
        if self.done:
            return False
        self.player, self.news = self._look()
        return self.player == mover and self._errors() > errors

    def result(self) -> tuple[Mapping[int, float], Mapping[int, Mapping[str, Any]]]:
        """Each player's reward, and the details of how it came about."""
        rewards, details = self._dice.call(self._env.close)
        return rewards, details

    def _errors(self) -> int:
        return getattr(self._env.state, "error_count", 0)

    def _look(self) -> tuple[int, str]:
        """Whose turn it is, and what that player has not been told yet."""
        player, seen = self._dice.call(self._env.get_observation)
        names = self._env.state.role_mapping
        if not isinstance(seen, str):  # A -raw id gives new messages, and the others the whole history.
            lines = (f"[{names.get(sender, f'Player {sender}')}] {text}" for sender, text, *_ in seen)
            return player, "\n".join(lines)
        news = seen.removeprefix(self._seen.get(player, "")).strip()
        self._seen[player] = seen
        return player, news or seen


@functools.cache
def _prepare(name: str, online: bool) -> None:
    entry = ENV_REGISTRY[name].entry_point
    game = pkgutil.resolve_name(entry) if isinstance(entry, str) else entry
    package = game.__module__.partition(".")[0]
    if not online and package == "textarena" and "OpenRouter" in inspect.getsource(game):
        raise ConfigError(
            f"{name} calls models at OpenRouter by itself, outside the run's records and budgets; "
            "to allow that, pass -a online=true"
        )
    use_dice_in("textarena", package)
