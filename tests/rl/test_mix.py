import pytest

from actors import (
    ConfigError,
    Environment,
    Prompt,
    Workers,
    break_down,
    export_run,
    load_environment,
    mix,
    run_episodes,
)
from tests.rl.support import policy_of, say
from tests.toys import lines, tasks

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def part(system, count, **fields):
    return Environment(factory=say, tasks=tasks(count, 1), prompt=Prompt(system=system), **fields)


async def test_each_part_keeps_its_ids_prompt_and_scorers(tmp_path):
    both = mix(
        {
            "a": (part("Be A.", 4, scorer=lambda episode: 10 + int(episode.task.id)), 3),
            "b": (part("Be B.", 9, default_tasks=2, group_scorer=lambda group: [-1] * len(group)), 1),
            "c": (part("Be C.", 1), 1),
            "off": (part("Never.", 1), 0),
        }
    )
    result = await run_episodes(env=both, policy=policy_of("Hi."), out=tmp_path / "run")

    assert [(each.task_id, each.reward) for each in result.episodes] == [
        *[("a/0", 10), ("a/1", 11), ("b/0", -1), ("c/0", 1), ("a/2", 12), ("a/3", 13), ("b/1", -1)]
    ]
    assert [each.initial for each in result.episodes][:3] == ["task 0;", "task 1;", "task 0;"]
    assert all(f"{each}" in str(break_down(tmp_path / "run", "mix")) for each in "abc")
    await export_run(tmp_path / "run", tmp_path / "sft.jsonl", env=both)
    assert "".join(row["messages"][0]["content"][3] for row in lines(tmp_path, "sft.jsonl")) == "AABCAAB"


@pytest.mark.parametrize("workers", [None, Workers(1)])
async def test_built_in_games_play_a_baseline_that_they_share_as_they_do_alone(workers):
    envs = {name: await load_environment(name) for name in ("sokoban", "neon")}
    both = mix({name: (env, 1) for name, env in envs.items()})
    result = await run_episodes(env=both, policy="random", max_tasks=4, max_turns=3, workers=workers)
    alone = await run_episodes(env=envs["neon"], policy="random", max_tasks=1, max_turns=3)
    assert result.summary.scored == 4
    assert result.episodes[1].initial == alone.episodes[0].initial


@pytest.mark.parametrize(
    ("parts", "problem"),
    [
        ({}, "weight is above 0"),
        ({"a": part("", 1)}, r"must be \(environment, weight\)"),
        ({"a/b": (part("", 1), 1)}, "without a slash"),
        ({"a": (part("", 1), -1)}, "from 0 up"),
        ({"a": (say, 1)}, "brings no tasks"),
        ({"a": (mix({"b": (part("", 1), 1)}), 1)}, "itself a mix"),
    ],
)
def test_a_mix_that_cannot_work_is_refused(parts, problem):
    with pytest.raises(ConfigError, match=problem):
        mix(parts)
