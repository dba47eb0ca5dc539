import pytest

from actors import ChatPolicy, Task, run_episodes
from actors.envs.sokoban import load_environment
from actors.envs.sokoban.guardrails import guard
from tests.neon.support import Says
from tests.sokoban.support import CORRIDOR

pytestmark = pytest.mark.anyio

ROOM = "######\n#@$  #\n#  . #\n#    #\n######"


async def steps_of(policy, level, turns=1):
    tasks = [Task("level", {"level": level})]
    result = await run_episodes(tasks, env=load_environment(), policy=guard(policy), max_turns=turns)
    return result.episodes[0].steps


@pytest.mark.parametrize(
    ("level", "proposed", "played", "rule"),
    [
        (ROOM, ["up"], ["down"], "move_into_wall"),
        (ROOM, ["down", "left", "right"], ["down"], "move_into_wall"),
        (ROOM, ["right", "right", "up"], ["right"], "push_into_dead_corner"),
        (ROOM, ["right", "down"], ["right", "down"], None),
        ("#####\n#@$.#\n#####", ["right"], ["right"], None),
        (CORRIDOR, ["right", "right", "up"], ["right", "right", "up"], None),
        (ROOM, ["sideways"], None, None),
    ],
)
async def test_play_stops_short_of_a_wall_or_a_dead_corner(level, proposed, played, rule):
    [step] = await steps_of(lambda turn: proposed, level)
    assert (step.action, step.rule) == (played, rule)


async def test_the_solver_is_never_overridden():
    env = load_environment("medium")
    summary = (await run_episodes(env=env, policy=guard(env.baselines["solver"]), max_tasks=10)).summary
    assert (summary.success.mean, summary.step_shares["native"]) == (1, 1)


async def test_a_model_is_told_what_was_really_played_for_the_rest_of_the_episode():
    model = Says({"actions": ["up"]}, {"actions": ["right"]})
    steps = await steps_of(ChatPolicy(model, action_mode="text"), ROOM, turns=3)
    assert steps[0].parsed == {"actions": ["up"]}
    told = [message["content"] for message in model.asked[2][0] if message["role"] == "user"]
    assert ['Played instead: ["down"]' in text for text in told] == [False, True, False]
