import pytest

from actors import ConfigError, Decision, Score, Task, compare_runs, run_episodes
from actors.analysis.differences import paired_difference
from tests.toys import one, tasks, walk

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def play(table, out=None, **options):
    """A run whose samples earn what `table` says. None fails."""

    async def scorer(episode):
        reward = table[episode.task_id][episode.sample]
        return Score(reward, success=reward >= 1)

    options = {"policy": one, "samples": len(next(iter(table.values())))} | options
    return await run_episodes([Task(name, 1) for name in table], env=walk, scorer=scorer, out=out, **options)


async def test_tasks_are_paired_by_id_and_flips_are_named(tmp_path):
    await play({"x": [0, 0], "y": [1, 1], "z": [0, 1], "w": [1, 1]}, tmp_path / "a")
    await play({"w": [1, 1], "z": [1, 1], "y": [0, 0], "x": [1, 1]}, tmp_path / "b")
    found = compare_runs(tmp_path / "a", tmp_path / "b")
    assert found.reward == paired_difference(
        [([1, 1], [1, 1]), ([0, 0], [1, 1]), ([1, 1], [0, 0]), ([0, 1], [1, 1])]
    )
    assert (found.reward.a, found.reward.b, found.success.mean) == (0.625, 0.75, 0.125)
    assert [[flip.task_id for flip in flips] for flips in (found.gained, found.lost)] == [["x", "z"], ["y"]]
    assert found.warnings == ["With only 4 tasks, an interval is a rough guide at best."]
    assert "could be chance" in str(found)


async def test_a_failure_is_missing_not_zero_and_every_episode_is_accounted_for():
    a = await play({"x": [1, 1], "y": [1, 1], "only": [5, 5]})
    b = await play({"x": [1, None], "y": [None, None]})
    found = compare_runs(a, b)
    assert (found.reward.mean, found.reward.tasks) == (0, 1)
    assert found.tasks_left_out == {"only_in_a": 1, "only_in_b": 0, "no_reward": 1}
    assert (found.a.compared, found.b.compared, found.b.left_out["failed"]) == (2, 1, 3)
    assert found.a.left_out["task_not_in_other_run"] == found.a.left_out["no_reward_in_other_run"] == 2
    assert "lopsided: 0% of episodes in A, 75.0% in B" in str(found)
    assert "different tasks" in str(found)


async def test_other_content_seeds_settings_and_rescues_are_warned_of(tmp_path):
    async def rescued(turn):
        return Decision(1, source="fallback" if turn.history else "native")

    a = await run_episodes(tasks(12, 1), env=walk, policy=one, out=tmp_path / "a")
    b = await run_episodes(tasks(12, 2), env=walk, policy=rescued, seed=1, out=tmp_path / "b")
    with (b.path / "episodes.jsonl").open("a") as file:
        file.write("{damaged\n")
    found = compare_runs(a, b)
    expected = [
        "input or target differs",
        "seed differs in 12",
        "seed was 0 and is now 1",
        "50.0% of B",
        "damaged",
    ]
    assert all(words in warning for words, warning in zip(expected, found.warnings, strict=True))
    assert found.policy_changes == ["policy was one and is now rescued"]
    assert found.b.step_shares == {"native": 0.5, "invalid": 0, "fallback": 0.5, "guardrail": 0}
    assert (found.success, len(found.gained)) == (None, 12)


async def test_runs_that_cannot_be_paired_are_refused_with_the_reason():
    with pytest.raises(ConfigError, match="share no task"):
        compare_runs(await play({"x": [1]}), await play({"y": [1]}))
    with pytest.raises(ConfigError, match=r"B has no episode with a reward \(1 failed\)"):
        compare_runs(await play({"x": [1]}), await play({"x": [None]}))
