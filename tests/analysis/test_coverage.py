"""The interval of `compare`, on simulated runs whose true difference is known."""

from random import Random

import pytest

from actors.analysis.differences import paired_difference

TRUTH = 0.2


def wins(rng, samples):
    chance = rng.uniform(0.1, 0.7)
    gain = TRUTH + rng.uniform(-0.1, 0.1)  # It varies by task, so samples of a task are not independent.
    return [[float(rng.random() < p) for _ in range(samples)] for p in (chance, chance + gain)]


def rewards(rng, samples):
    level, gain = rng.gauss(0, 3), rng.gauss(TRUTH, 1)
    return [[mean + rng.expovariate(1) for _ in range(samples)] for mean in (level, level + gain)]


def coverage(draw, tasks, samples, truth, trials=2000):
    rng = Random(0)
    gaps = (paired_difference([draw(rng, samples) for _ in range(tasks)]) for _ in range(trials))
    return sum(gap.low <= truth <= gap.high for gap in gaps) / trials


@pytest.mark.parametrize("tasks", [12, 100])
@pytest.mark.parametrize("samples", [1, 4])
@pytest.mark.parametrize("draw", [wins, rewards])
def test_the_interval_covers_a_known_difference_93_to_97_times_in_100(draw, samples, tasks):
    assert 0.93 <= coverage(draw, tasks, samples, TRUTH, trials=2000 if tasks < 50 else 1000) <= 0.97


@pytest.mark.parametrize("samples", [1, 4])
def test_the_interval_errs_on_the_wide_side_where_wins_are_rare(samples):
    def rare(rng, samples):
        return [0.0] * samples, [float(rng.random() < 0.1) for _ in range(samples)]

    assert coverage(rare, 10, samples, 0.1) >= 0.95


def test_with_no_flip_the_interval_is_the_closed_form_of_the_score_test():
    gap = paired_difference([([1], [1])] * 30)
    assert (gap.low, gap.high) == pytest.approx((-3.841459 / 33.841459, 3.841459 / 33.841459))


def test_equal_gaps_in_a_continuous_reward_give_no_interval():
    gap = paired_difference([([level], [level + 0.1]) for level in (0.1, 0.2, 0.7)])
    assert (gap.mean, gap.low, gap.high) == (pytest.approx(0.1), None, None)
