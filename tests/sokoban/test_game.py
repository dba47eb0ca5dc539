import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.envs.sokoban.game import Game, observed_board
from actors.envs.sokoban.xsb import read_level, write_level
from protocol.errors import ContractError, InvalidAction
from tests.sokoban.strategies import levels
from tests.sokoban.support import CORRIDOR, VECTORS, YARD, cells, naive_move


def game_of(level, max_steps=20):
    return Game(read_level(level), max_steps)


def test_first_observation_has_exactly_the_documented_fields():
    assert game_of("#######\n#@$.* #\n#######").observe() == {
        "room_text": " #  #  #  #  #  #  # \n #  P  X  O  √  _  # \n #  #  #  #  #  #  # ",
        "player_position": [1, 1],
        "boxes_on_target": 1,
        "num_boxes": 2,
        "steps_taken": 0,
        "max_steps": 20,
        "last_action": "Initial",
        "reward_last": 0.0,
        "total_reward": 0.0,
        "terminated": False,
        "truncated": False,
    }


@pytest.mark.parametrize(
    ("row", "after"),
    [
        ("#@ $.#", "# @$.#"),
        ("#@.$ #", "# +$ #"),
        ("#@$ .#", "# @$.#"),
        ("#@*.$#", "# +*$#"),
        ("#@$.$.#", "# @*$.#"),
        ("#.$@##", "#.$@##"),
        ("#.@$##", "#.@$##"),
        ("#@$$..#", "#@$$..#"),
    ],
)
def test_every_move_short_of_a_solve_costs_one_step(row, after):
    game = game_of("\n".join(["#" * len(row), row, "#" * len(row)]))
    assert game.move("right") == -0.01
    assert write_level(game.board).split("\n")[1] == after
    assert (game.steps_taken, game.last_action) == (1, "push right")


def test_solving_on_the_last_step_terminates_and_does_not_truncate():
    game = game_of(CORRIDOR, max_steps=2)
    assert [game.move("right"), game.move("right")] == [-0.01, 0.99]
    assert (game.terminated, game.truncated, game.total_reward) == (True, False, pytest.approx(0.98))


def test_running_out_of_steps_truncates_and_does_not_terminate():
    game = game_of(CORRIDOR, max_steps=1)
    game.move("right")
    assert (game.terminated, game.truncated) == (False, True)
    with pytest.raises(ContractError, match="is over"):
        game.move("right")


@pytest.mark.parametrize(
    ("engine_id", "name", "position"),
    [
        (0, "no operation", [2, 2]),
        (1, "push up", [1, 2]),
        (2, "push down", [3, 2]),
        (3, "push left", [2, 1]),
        (4, "push right", [2, 3]),
        (5, "move up", [1, 2]),
        (6, "move down", [3, 2]),
        (7, "move left", [2, 1]),
        (8, "move right", [2, 2]),
    ],
)
def test_engine_ids_push_walk_or_wait(engine_id, name, position):
    game = game_of("######\n#   .#\n# @$ #\n#    #\n######")
    assert game.act(engine_id) == -0.01
    seen = game.observe()
    assert (seen["last_action"], seen["player_position"], seen["steps_taken"]) == (name, position, 1)


@pytest.mark.parametrize("engine_id", [-1, 9, True, "4", 1.0])
def test_unknown_engine_id_costs_nothing(engine_id):
    game = game_of(YARD)
    with pytest.raises(InvalidAction, match="use 0 to 8"):
        game.act(engine_id)
    assert game == game_of(YARD)


@given(levels(), st.lists(st.sampled_from(list(VECTORS)), max_size=20))
def test_play_agrees_with_naive_rules_and_the_observation_tells_all(level, words):
    game = game_of(level)
    (player,), boxes = cells(level, "@+"), cells(level, "$*")
    for word in words:
        player, boxes = naive_move(cells(level, "#"), player, boxes, word)
        solved = boxes == cells(level, ".*+")
        assert game.move(word) == (0.99 if solved else -0.01)
        drawn = write_level(game.board)
        assert (cells(drawn, "@+"), cells(drawn, "$*")) == ({player}, boxes)
        assert observed_board(game.observe()) == game.board
        if solved:
            break
