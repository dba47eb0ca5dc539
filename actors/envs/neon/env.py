"""A mission as an environment, and its score."""

from actors.envs.neon.game import Game, Observation
from actors.envs.neon.missions import mission_named
from protocol.errors import ContractError
from protocol.interfaces import Score, Step
from protocol.records import Episode, Task


class NeonEnv:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._game: Game | None = None

    async def reset(self) -> Observation:
        self._game = _new_game(self._task)
        return self._game.observe()

    async def step(self, action: object) -> Step[Observation]:
        if self._game is None:
            raise ContractError("this mission has not begun; call reset() before step()")
        return self._game.play(action)


async def score_mission(episode: Episode) -> Score:
    """The reward is the clamped total. That hides penalties, so the raw total stands beside it."""
    played = [step for step in episode.steps if step.invalid is None]
    scores = {
        "task_score": played[-1].info["task_score"] if played else _new_game(episode.task).task_score,
        "raw_reward": sum(step.info["raw_reward"] for step in played),
    }
    return Score(sum(step.reward for step in played), any(step.info["success"] for step in played), scores)


def _new_game(task: Task) -> Game:
    mission = mission_named(task.id) if task.input is None else task
    return Game(mission.id, mission.input, mission.target)
