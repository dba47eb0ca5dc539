"""Moves that waste a step or lose the level, and what is played instead."""

from collections.abc import Callable

from actors.envs.sokoban.board import DIRECTIONS, Board, Direction, shift
from actors.envs.sokoban.game import Observation, observed_board
from actors.envs.sokoban.words import read_moves
from actors.policies.guardrails import guarded
from protocol.errors import InvalidAction
from protocol.interfaces import Policy

_Fault = Callable[[Board, Board], bool]
"""Judges a move by the positions before and after it."""


def move_into_wall(observation: Observation, action: object) -> list[Direction] | None:
    """Also a push that a wall or another box stops."""
    return _instead(observation, action, _is_blocked)


def push_into_dead_corner(observation: Observation, action: object) -> list[Direction] | None:
    return _instead(observation, action, _corners_a_box)


def guard(policy: Policy) -> Policy:
    return guarded(policy, (move_into_wall, push_into_dead_corner))


def _instead(observation: Observation, action: object, fault: _Fault) -> list[Direction] | None:
    """If the first bad move has `fault`: the moves before it, or else any one harmless move."""
    try:
        moves = read_moves(action)
    except InvalidAction:
        return None  # The game will refuse it, and say why.
    board = observed_board(observation)
    for index, move in enumerate(moves[: observation["max_steps"] - observation["steps_taken"]]):
        after = board.after(move)
        if fault(board, after):
            # With no harmless move the action is offered back, and stands with the objection on record.
            return (
                moves[:index]
                or [way for way in DIRECTIONS if _is_harmless(board, board.after(way))][:1]
                or moves
            )
        if after.solved or not _is_harmless(board, after):
            break
        board = after
    return None


def _is_harmless(before: Board, after: Board) -> bool:
    return not _is_blocked(before, after) and not _corners_a_box(before, after)


def _is_blocked(before: Board, after: Board) -> bool:
    return after.player == before.player


def _corners_a_box(before: Board, after: Board) -> bool:
    pushed = after.boxes & ~before.boxes & ~after.targets
    up, down, left, right = (shift(pushed, after.offset(way)) & after.walls for way in DIRECTIONS)
    return bool((up or down) and (left or right))
