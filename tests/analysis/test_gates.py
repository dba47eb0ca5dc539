"""Gates for CI, and results by category."""

import csv
import json
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest

from actors import ConfigError, Score, Task, break_down, compare_runs, run_episodes_sync
from actors.analysis.gates import no_worse
from actors.analysis.results import TaskResults
from tests.cli.conftest import episodes, scratch
from tests.toys import one, walk

__all__ = ["episodes", "scratch"]


def play(out, rewards, metadata=lambda number: {}, *, length=1, **options):
    """A run in which each task earns its entry of `rewards`. None fails."""
    given = [Task(str(number), length, metadata=metadata(number)) for number in range(len(rewards))]

    async def scorer(episode):
        return float(rewards[int(episode.task_id)])

    return run_episodes_sync(given, env=walk, policy=one, scorer=scorer, out=out, **options)


@pytest.mark.parametrize(
    ("rewards", "options", "flags", "code", "reason"),
    [
        ([1] * 40 + [0] * 10, {}, "", 0, "B is not shown to be worse"),
        ([1] * 38 + [0] * 12, {}, "", 0, "changes by -0.04"),
        ([1] * 20 + [0] * 30, {}, "", 1, "B is worse: the reward changes by -0.4, with a 95% interval"),
        ([1] * 20 + [0] * 30, {}, "--margin 0.3", 0, "not shown to be worse by over 0.3"),
        ([1] * 20 + [None] * 30, {}, "", 1, "no reward for 30 episodes of A's tasks, which count as 0"),
        ([1] * 20, {}, "", 1, "no reward for 30 episodes"),
        ([1] * 50, {"length": 2}, "", 1, "no reward for 50 episodes"),
        ([1] * 48 + [-1, None], {}, "", 1, "may be negative"),
        ([1] * 50, {"group_scorer": lambda group: [1]}, "", 1, "scored differently"),
    ],
)
def test_a_candidate_cannot_pass_by_failing_omitting_or_changing_tasks(
    episodes, rewards, options, flags, code, reason
):
    play("a", [1] * 40 + [0] * 10)
    play("b", rewards, **options)
    gated = episodes(f"compare a b --fail-if-worse {flags}")
    assert (gated.code, reason in gated.out.splitlines()[-1]) == (code, True), gated.out
    assert json.loads(episodes(f"compare a b --fail-if-worse --json {flags}").out)["gate"]["passed"] == (
        not code
    )
    assert episodes("compare a b").code == 0


@pytest.mark.parametrize(
    ("rewards", "floor", "code", "reason"),
    [
        ([0.1, 0.7], 0.4, 0, "0.4, is at least 0.4"),
        ([1, 0], 0.6, 1, "0.5, is below 0.6"),
        ([1, 0, None], 0.4, 1, "no reward for 1 episode, which count as 0"),
        ([1, None], 0.3, 1, "may be negative"),
        ([-1, None], -2, 1, "may be negative"),
    ],
)
def test_a_floor(episodes, rewards, floor, code, reason):
    play("a", rewards)
    gated = episodes(f"show a --fail-below={floor}")
    assert (gated.code, reason in gated.out.splitlines()[-1], episodes("show a").code) == (code, True, 0)


def test_an_unfinished_run_is_under_any_floor(episodes):
    play("a", [1] * 2000, enough_groups=2)
    assert "did not play all its episodes" in episodes("show a --fail-below 0").out.splitlines()[-1]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("compare a a --margin 0.1", "add --fail-if-worse"),
        ("compare a a --fail-if-worse --margin=-1", "such as 0.02"),
        ("compare a a --fail-if-worse", "a gate needs two"),
        ("show a --fail-below nan", "such as 0.8"),
        ("show a 0 --by topic", "leave the episode out"),
        ("show a --by subject", "name one of its columns ('topic')"),
    ],
)
def test_a_bad_flag_is_refused_with_its_remedy(episodes, line, problem):
    play("a", [1], lambda number: {"topic": "x"})
    ran = episodes(line)
    assert (ran.code, problem in ran.err) == (2, True), ran.err


@pytest.mark.parametrize("margin", [0, 0.1])
@pytest.mark.parametrize(("tasks", "samples"), [(10, 1), (10, 4), (60, 1), (60, 4)])
@pytest.mark.parametrize("is_binary", [True, False])
def test_false_alarms_are_at_most_5_in_100(is_binary, tasks, samples, margin):
    def simulated(levels):
        def draw(level):
            return float(rng.random() < level) if is_binary else level + rng.expovariate(1)

        results = [TaskResults(0, 0, (), samples, [draw(level) for _ in range(samples)]) for level in levels]
        return SimpleNamespace(tasks=dict(enumerate(results)), source=None)

    rng, alarms = Random(0), 0
    for _ in range(500):
        levels = [rng.uniform(0.15, 0.95) for _ in range(tasks)]
        alarms += not no_worse(
            simulated(levels), simulated([each - margin for each in levels]), margin
        ).passed
    assert alarms <= 25


def level_of(number):
    return {"Level": 10 if number < 8 else 2, "about": {"tags": ["a", "b"][: number % 3]}}


def test_a_comparison_does_not_say_that_an_unplayed_task_lacks_a_reward():
    a, b = play("a", [1, 1, 1], level_of), play("b", [1], level_of)
    assert "2 left out, not played by B or lacking a reward" in str(compare_runs(a, b, by="level"))


def test_a_task_is_solved_by_one_run_alone_only_if_the_other_never_solved_it():
    def won(*samples):
        def scorer(episode):
            return Score(1, success=episode.sample in samples)

        return run_episodes_sync([Task("t", 1)], env=walk, policy=one, scorer=scorer, samples=2)

    assert "1 task solved by A alone: t" in str(compare_runs(won(0, 1), won()))
    assert "1 task solved in over half of A's samples and at most half of B's: t" in str(
        compare_runs(won(0, 1), won(0))
    )


def test_a_breakdown_has_each_value_and_both_means(episodes):
    result = play("a", [1] * 6 + [0, None, 0, 0], level_of)
    found = break_down(result, "level")
    assert [(value, each.mean, each.count) for value, each in found.groups.items()] == [
        ("2", 0, 2),
        ("10", 6 / 7, 7),
    ]
    assert (found.over_tasks.mean, found.over_groups.mean, found.left_out) == (6 / 9, 3 / 7, {"10": 1})
    assert found.groups["2"].high == pytest.approx(0.658, abs=0.001)
    assert found.over_groups.low < 3 / 7 < found.over_groups.high
    assert "1 left out for lack of a reward" in episodes("show a --by level").out
    assert json.loads(episodes("show a --by level --json").out)["breakdown"]["groups"]["2"]["count"] == 2

    tags = break_down("a", "about.tags")
    assert ({value: each.count for value, each in tags.groups.items()}, tags.over_groups.low) == (
        {"a": 5, "b": 3, "(none)": 4},
        None,
    )


def test_a_comparison_is_broken_down(episodes):
    play("a", [1] * 8 + [0, 0], level_of)
    play("b", [1] * 4 + [0] * 3 + [None, 1, 1], level_of)
    found = compare_runs("a", "b", by="level").breakdown
    assert {value: (each.mean, each.tasks) for value, each in found.groups.items()} == {
        "2": (1, 2),
        "10": (-3 / 7, 7),
    }
    assert (found.over_tasks.mean, found.over_groups.mean) == pytest.approx((-1 / 9, 2 / 7))
    assert "A 0, B 1: +1" in episodes("compare a b --by level").out


def test_a_column_of_long_texts_is_refused():
    with pytest.raises(ConfigError, match="name a column of categories"):
        break_down(play(None, [1], lambda number: {"text": "x" * 201}), "text")


def test_a_table_carries_the_metadata(episodes, monkeypatch):
    monkeypatch.setattr("actors.training.tables.MAX_METADATA", 3)
    rows = [{"n": 1, "mixed": 1, "text": "=1+1", "more": 1}, {"n": 0.5, "mixed": ["a"]}]
    play("a", [1, 0], rows.__getitem__)
    assert episodes("export a table.csv").code == 0
    table = csv.DictReader(Path("table.csv").read_text(encoding="utf-8-sig").splitlines())
    assert [[text for name, text in row.items() if name.startswith("metadata")] for row in table] == [
        ["1", "1", "'=1+1", '{"more":1}'],
        ['["a"]', "0.5", "", ""],
    ]
