"""A game as an environment: one step plays a list of moves."""

from collections.abc import Sequence

from actors.envs.sokoban.board import Board
from actors.envs.sokoban.game import Game, Observation
from actors.envs.sokoban.words import read_moves
from protocol.interfaces import Step


class SokobanEnv:
    __slots__ = ("_game", "_level")

    def __init__(self, level: Board, max_steps: int) -> None:
        self._level = level
        self._game = Game(level, max_steps)

    async def reset(self) -> Observation:
        self._game = Game(self._level, self._game.max_steps)
        return self._game.observe()

    async def step(self, action: object) -> Step[Observation]:
        """Play the moves in order, dropping any that come after the end, or one `{"engine_id": N}`."""
        game = self._game
        if isinstance(action, dict) and action.keys() == {"engine_id"}:
            reward = game.act(action["engine_id"])
            return self._outcome([game.last_action.removeprefix("push ")], [reward])
        moves = read_moves(action)
        rewards = []
        for move in moves:
            rewards.append(game.move(move))
            if game.over:
                break
        return self._outcome(moves[: len(rewards)], rewards)

    def _outcome(self, moves: Sequence[str], rewards: list[float]) -> Step[Observation]:
        game = self._game
        return Step(
            game.observe(),
            reward=sum(rewards),
            terminated=game.terminated,
            truncated=game.truncated,
            info={"success": game.terminated, "moves": moves, "rewards": rewards},
        )
