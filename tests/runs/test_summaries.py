import math
import random
import statistics
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors import Episode, StepRecord, Task
from actors.runs.estimates import t_quantile
from actors.runs.pace import Meter, find_bottleneck
from actors.runs.summary_builder import SummaryBuilder
from protocol.chat import ModelCall, Usage
from protocol.records import Failure


def episode(task, reward, success=None, **fields):
    fields = {"stop": "terminated", "task_index": 0, "sample": 0, "started": 0, "ended": 0} | fields
    return Episode(task_id=str(task), task=Task(str(task)), reward=reward, success=success, **fields)


def summarise(episodes, samples=1):
    tally = SummaryBuilder(samples)
    for each in episodes:
        tally.add(each)
    return tally.summary("complete", None)


@pytest.mark.parametrize(
    ("degrees", "tabled"), [(1, 12.706), (5, 2.571), (6, 2.447), (30, 2.042), (1000, 1.962)]
)
def test_t_quantiles_match_the_tables(degrees, tabled):
    assert t_quantile(degrees) == pytest.approx(tabled, abs=0.002)


def test_with_one_sample_a_task_the_interval_is_the_usual_t_interval():
    rewards = [1, 2, 4, 8, 16]
    estimate = summarise(episode(task, reward) for task, reward in enumerate(rewards)).reward
    half = 2.776445 * statistics.stdev(rewards) / math.sqrt(5)
    assert (estimate.mean, estimate.low, estimate.high) == pytest.approx((6.2, 6.2 - half, 6.2 + half))


def test_repeating_a_task_with_the_same_outcome_does_not_narrow_an_interval():
    outcomes = [(task, task % 3, task % 3 == 0) for task in range(10)]
    once = summarise(episode(*outcome) for outcome in outcomes)
    often = summarise((episode(*outcome) for outcome in outcomes for _ in range(8)), samples=8)
    assert (often.reward.low, often.reward.count, often.reward.tasks) == (once.reward.low, 80, 10)
    assert often.success.low == pytest.approx(once.success.low)


def test_intervals_cover_the_truth_when_tasks_differ_in_difficulty():
    rng, covered = random.Random(1), {"reward": 0, "success": 0}
    for _ in range(400):
        wins = [
            [rng.random() < chance for _ in range(4)] for chance in (rng.betavariate(1, 1) for _ in range(25))
        ]
        summary = summarise(
            (episode(t, won, won) for t, group in enumerate(wins) for won in group), samples=4
        )
        for name in covered:
            covered[name] += getattr(summary, name).low <= 0.5 <= getattr(summary, name).high
    assert all(0.92 <= count / 400 <= 0.98 for count in covered.values()), covered


def test_a_perfect_score_still_has_an_interval_and_one_task_has_none():
    perfect = summarise(episode(task, 1, True) for task in range(10)).success
    assert (perfect.low, perfect.high) == pytest.approx((0.7225, 1), abs=1e-4)
    assert summarise([episode("only", 1), episode("only", 0)], samples=2).reward.low is None


def test_pass_at_k_keeps_a_task_with_failed_samples_and_shows_what_they_could_have_changed():
    failure = {"stop": "error", "error": Failure("env", "OSError", "down")}
    episodes = [episode("a", float(won), won) for won in (True, False, False, False)]
    episodes += [episode("b", 0, False), episode("b", 0, False), *[episode("b", None, **failure)] * 2]
    summary = summarise(episodes, samples=4)
    assert {k: (e.mean, e.tasks) for k, e in summary.pass_at_k.items()} == {
        1: (0.125, 2),
        2: (0.25, 2),
        4: (0.5, 2),
    }
    assert summary.success_range == summary.pass_at_k_range[1] == (1 / 8, 3 / 8)
    assert (summary.pass_at_k_range[2], summary.pass_at_k_range[4]) == (
        pytest.approx((1 / 4, 2 / 3)),
        (0.5, 1),
    )
    assert (
        "50.0% to 100.0% had the episodes with no reward all lost or all won"
        in dict(summary.rows())["pass@4"]
    )
    assert any("pass@k counts such a task" in warning for warning in summary.warnings)


def test_pass_all_k_is_the_chance_that_every_try_wins():
    episodes = [episode("a", float(won), won) for won in (True, True, True, False)]
    episodes += [*[episode("b", 1, True)] * 3, episode("b", None, stop="cancelled")]
    summary = summarise(episodes, samples=4)
    assert {k: each.mean for k, each in summary.pass_all_k.items()} == {1: 0.875, 2: 0.75, 4: 0.5}
    assert summary.pass_all_k_range == {1: (0.75, 0.875), 2: (0.5, 0.75), 4: (0, 0.5)}
    assert dict(summary.rows())["pass^2"].startswith("75.0%")


def test_a_task_with_no_reward_at_all_widens_the_range_and_a_whole_run_has_none():
    summary = summarise([episode("a", 1, True), episode("b", None, stop="cancelled")])
    assert (summary.success.mean, summary.success_range, summary.pass_at_k_range) == (
        1,
        (0.5, 1),
        {1: (0.5, 1)},
    )
    whole = summarise([episode("a", 1, True), episode("b", 0, False)])
    assert (whole.success_range, whole.pass_at_k_range) == (None, {})


@pytest.mark.parametrize(("rewards", "bounds"), [((0, 0.5, 1), (0, 1)), ((-1, 0.5, 1), (-1, 1))])
def test_an_interval_stays_on_the_scale_of_its_values(rewards, bounds):
    summary = summarise([episode(n, reward, scores={"part": reward}) for n, reward in enumerate(rewards)])
    assert (summary.reward.low, summary.reward.high) == bounds
    assert summary.scores["part"] == summary.reward


@pytest.mark.parametrize(("count", "is_warned"), [(1, False), (2, True)])
def test_the_summary_warns_when_many_replies_were_cut_off_or_held_no_answer(count, is_warned):
    def answered(number):
        call = ModelCall("m", "policy", finish_reason="length" if number < count else "stop")
        step = StepRecord(1, 1, 0, True, False, {}, "native", None, None, None, None, [], [call], 0, 0, 0)
        return episode(number, 0, steps=[step], explanation="part: found no answer" if number < count else "")

    warnings = " ".join(summarise([answered(number) for number in range(20)]).warnings)
    assert (f"{count} of 20 replies were cut off" in warnings) is is_warned
    assert (f"no answer in {count} of 20" in warnings) is is_warned


def test_an_environment_that_reports_only_wins_does_not_score_100_percent():
    assert summarise([episode(0, 1, True), episode(1, 0, None)]).success.mean == 0.5
    assert summarise([episode(0, 1), episode(1, 0)]).success is None


def test_unknown_usage_is_not_zero():
    calls = [ModelCall("m", usage=Usage(10, 2)), ModelCall("m")]
    summary = summarise([episode(0, 1, calls=calls)])
    assert (summary.spend.input_tokens, summary.spend.cached_tokens) == (10, None)
    assert "10 in, 2 out, unknown for 1 call" in str(summary)


def test_a_run_with_no_reward_shows_no_mean():
    summary = summarise([episode(0, None), episode(1, None, stop="cancelled")])
    assert (summary.reward, summary.unscored, summary.cancelled) == (None, 1, 1)
    assert "none: no episode was scored" in str(summary)


@given(st.lists(st.tuples(st.integers(0, 4), st.floats(-1e100, 1e100)), min_size=1), st.randoms())
def test_a_summary_does_not_depend_on_the_order_of_arrival(outcomes, rng):
    episodes = [episode(task, reward) for task, reward in outcomes]
    expected = summarise(episodes, samples=len(episodes)).reward
    rng.shuffle(episodes)
    assert summarise(episodes, samples=len(episodes)).reward == expected


QUEUED_FOR_POLICY = {"policy": Meter(4, busy=40, waited=100)}


@pytest.mark.parametrize(
    ("loads", "cpu", "refused", "stage", "limit", "words"),
    [
        (QUEUED_FOR_POLICY, 1, 0, "policy", "policy", "raise Limits.policy"),
        (QUEUED_FOR_POLICY, 10, 0, "policy", None, "CPU held the run back"),
        (QUEUED_FOR_POLICY, 1, 0.3, "policy", None, "turned away 30%"),
        ({**QUEUED_FOR_POLICY, "env": Meter(4, busy=5, waited=150)}, 1, 0, "policy", "policy", "above 4"),
        (
            {"caller": Meter(8, waited=70), "env": Meter(4, busy=1)},
            1,
            0,
            "caller",
            None,
            "read episodes faster",
        ),
        ({"recorder": Meter(1, busy=9, waited=60)}, 1, 0, "recorder", None, "faster disk"),
        ({"tasks": Meter(1, busy=9), "env": Meter(4, busy=1)}, 1, 0, "tasks", None, "source of tasks"),
        ({"scorer": Meter(4, busy=12)}, 1, 0, "scorer", None, "No limit held the run back"),
    ],
)
def test_the_bottleneck_advises_only_what_would_help(loads, cpu, refused, stage, limit, words):
    names = ("tasks", "episodes", "env", "policy", "scorer", "recorder", "caller")
    stages = {name: replace(loads.get(name, Meter(8))) for name in names}
    found = find_bottleneck(stages, 10, cpu, refused)
    assert (found.stage, found.limit) == (stage, limit)
    assert words in found.sentence
