"""The rules and rewards of one game. No async and no I/O."""

from dataclasses import dataclass, replace
from typing import TypedDict

from actors.envs.sokoban.board import DIRECTIONS, Board, Direction, Glyphs
from protocol.errors import ContractError, InvalidAction

STEP_REWARD = -0.01
SOLVE_REWARD = 1.0

ROOM = Glyphs(wall="#", floor="_", target="O", box="X", box_on_target="√", player="P", player_on_target="P")

ACTION_NAMES = (
    "no operation",
    *(f"push {direction}" for direction in DIRECTIONS),
    *(f"move {direction}" for direction in DIRECTIONS),
)
"""Each engine id's name. `push` walks or pushes, and `move` only walks."""


class Observation(TypedDict):
    room_text: str
    player_position: list[int]
    boxes_on_target: int
    num_boxes: int
    steps_taken: int
    max_steps: int
    last_action: str
    reward_last: float
    total_reward: float
    terminated: bool
    truncated: bool


@dataclass(slots=True)
class Game:
    """A level in play. Every action costs a step, even one that changes nothing."""

    board: Board
    max_steps: int
    steps_taken: int = 0
    last_action: str = "Initial"
    reward_last: float = 0.0
    total_reward: float = 0.0

    @property
    def terminated(self) -> bool:
        return self.board.solved

    @property
    def truncated(self) -> bool:
        return self.steps_taken >= self.max_steps and not self.terminated

    @property
    def over(self) -> bool:
        return self.terminated or self.truncated

    def move(self, direction: Direction) -> float:
        """Walk or push, and return the reward."""
        return self.act(1 + DIRECTIONS.index(direction))

    def act(self, engine_id: int) -> float:
        """Play an index of `ACTION_NAMES`, and return the reward."""
        if self.over:
            raise ContractError("this game of Sokoban is over and takes no more moves; start another")
        if type(engine_id) is not int or not 0 <= engine_id < len(ACTION_NAMES):
            raise InvalidAction(f"{engine_id!r:.40} is not an engine id; use 0 to {len(ACTION_NAMES) - 1}")
        if engine_id:
            walk_only, direction = divmod(engine_id - 1, len(DIRECTIONS))
            self.board = self.board.after(DIRECTIONS[direction], push=not walk_only)
        self.steps_taken += 1
        self.last_action = ACTION_NAMES[engine_id]
        self.reward_last = STEP_REWARD + (SOLVE_REWARD if self.terminated else 0.0)
        self.total_reward += self.reward_last
        return self.reward_last

    def observe(self) -> Observation:
        board = self.board
        return {
            "room_text": room_text(board),
            "player_position": list(board.locate(board.player)),
            "boxes_on_target": (board.boxes & board.targets).bit_count(),
            "num_boxes": board.boxes.bit_count(),
            "steps_taken": self.steps_taken,
            "max_steps": self.max_steps,
            "last_action": self.last_action,
            "reward_last": self.reward_last,
            "total_reward": self.total_reward,
            "terminated": self.terminated,
            "truncated": self.truncated,
        }


def room_text(board: Board, glyphs: Glyphs = ROOM) -> str:
    return "\n".join(f" {'  '.join(row)} " for row in board.draw(glyphs))


def observed_board(observation: Observation) -> Board:
    """The whole position behind an observation."""
    board = Board.read([row[1::3] for row in observation["room_text"].split("\n")], ROOM)
    # The grid hides a target under the player, but there are always as many targets as boxes.
    visible = board.targets & ~board.player
    hidden = board.player if visible.bit_count() < observation["num_boxes"] else 0
    return replace(board, targets=visible | hidden)
