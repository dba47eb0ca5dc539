import pytest

from actors.envs.sokoban import load_environment
from protocol.errors import InvalidAction
from tests.sokoban.support import YARD, start

prompt = load_environment(max_actions=3).prompt


def test_model_is_offered_one_tool_with_the_four_words():
    words = {"type": "string", "enum": ["up", "down", "left", "right"]}
    assert prompt.tool == "interact_many"
    assert prompt.schema == {
        "type": "object",
        "properties": {"actions": {"type": "array", "items": words, "minItems": 1, "maxItems": 3}},
        "required": ["actions"],
        "additionalProperties": False,
    }


def test_rules_give_the_real_legend_and_limit():
    assert "# wall\n_ floor\nO target\nX box\n√ box on target\nP player\nS player on target" in prompt.system
    assert "1 to 3 moves" in prompt.system
    assert "exactly 1 move " in load_environment(max_actions=1).prompt.system


@pytest.mark.anyio
async def test_model_sees_the_target_under_the_player():
    env, first = await start(YARD, max_steps=9)
    assert "You are at [2, 1], standing on a target" in prompt.show(first)
    assert " #  S  X  _  √  _  # " in prompt.show(first)
    assert prompt.show((await env.step(["up"])).observation).split("\n")[:8] == [
        "Steps used: 1 of 9",
        "Boxes on targets: 1 of 2",
        "You are at [1, 1]",
        "Last move: up (reward -0.01)",
        "",
        " #  #  #  #  #  #  # ",
        " #  P  _  _  _  _  # ",
        " #  O  X  _  √  _  # ",
    ]


def test_reading_gives_canonical_words_and_ignores_other_keys():
    assert prompt.read({"actions": ["R", "north", "left"], "why": "..."}) == ["right", "up", "left"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"actions": ["up", "2"]}, "'2' is a number, and moves are words"),
        ({"actions": [0]}, "0 is a number"),
        ({"actions": []}, "is empty"),
        ({"actions": ["up"] * 4}, "4 moves are too many for one turn; give 1 to 3 moves"),
        ({"actions": ["up", "jump"]}, "'jump' is not a move; use up, down, left or right"),
        ({"actions": [None]}, "None is not a move"),
        ({"actions": "up"}, "must be a list"),
        ({"action": ["up"]}, 'object with "actions"'),
        (["up"], 'object with "actions"'),
    ],
)
def test_bad_arguments_are_refused_whole_with_a_reason(arguments, reason):
    with pytest.raises(InvalidAction, match=reason):
        prompt.read(arguments)


def test_several_calls_join_in_order_under_the_one_limit():
    assert prompt.join([["up"], ["left", "down"]]) == ["up", "left", "down"]
    with pytest.raises(InvalidAction, match="4 moves are too many"):
        prompt.join([["up", "up"], ["left", "down"]])
