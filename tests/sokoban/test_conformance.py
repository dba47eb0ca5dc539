import json

import pytest

from actors.envs.sokoban import load_environment
from actors.envs.sokoban.game import observed_board
from actors.envs.sokoban.xsb import write_level
from tests.sokoban.support import play, start

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


async def test_recorded_trajectories_replay_exactly(conformance):
    lines = (conformance / "sokoban" / "trajectories.jsonl").read_text(encoding="utf-8").splitlines()
    assert len(lines) == 60
    for case in map(json.loads, lines):
        env, seen = await start(case["level"], max_steps=case["max_steps"])
        assert seen["room_text"] == case["initial_room_text"], case["id"]
        assert seen["boxes_on_target"] == case["initial_boxes_on_target"], case["id"]
        for action, expected in zip(case["actions"], case["steps"], strict=True):
            step = await env.step([action])
            seen = step.observation
            played = {
                "grid": write_level(observed_board(seen)),
                "reward": pytest.approx(step.reward, abs=1e-6),
                "terminated": step.terminated,
                "truncated": step.truncated,
                "boxes_on_target": seen["boxes_on_target"],
            }
            assert played == {key: expected[key] for key in played}, case["id"]
        assert seen["room_text"] == case["final_room_text"], case["id"]
        assert seen["total_reward"] == pytest.approx(case["total_reward"], abs=1e-6), case["id"]


@pytest.mark.parametrize("name", ["unfiltered-test.txt", "medium-valid.txt", "hard.txt"])
async def test_solver_wins_every_boxoban_level_within_the_default_limit(conformance, name):
    sokoban = load_environment(levels=conformance / "sokoban" / "boxoban" / name)
    assert [task.id for task in sokoban.tasks] == [str(number) for number in range(100)]
    for task in sokoban.tasks:
        steps, _ = await play(await sokoban.factory(task), sokoban.baselines["solver"])
        assert steps[-1].info["success"], task.id
