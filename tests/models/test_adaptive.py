"""The adaptive limit, on a virtual clock."""

import math
from statistics import mean

import pytest

from tests.models.simulation import Simulation, heavy_tailed, steady, varied

EVERY_SHAPE = pytest.mark.parametrize("lasts", [steady, varied, heavy_tailed])


def boundless(now):
    return math.inf


@EVERY_SHAPE
@pytest.mark.parametrize(("callers", "capacities"), [(128, (96, 32, 64)), (70, (64, 64, 64))])
def test_a_hidden_capacity_is_used_and_seldom_exceeded_as_it_falls_and_rises(lasts, callers, capacities):
    played = Simulation(callers, lambda now: capacities[min(2, int(now // 100))], lasts=lasts).run(300)
    assert played.work >= 0.9 * 100 * sum(capacities)
    assert played.refused_share < 0.02


@EVERY_SHAPE
def test_a_healthy_server_is_never_limited(lasts):
    played = Simulation(512, boundless, lasts=lasts, timeout=61).run(20)
    assert played.adaptive.limit == math.inf
    assert played.work > 0.98 * 512 * 20


@EVERY_SHAPE
@pytest.mark.parametrize(("noise", "share"), [(0.02, 0.9), (0.1, 0.8)])
def test_refusals_that_have_nothing_to_do_with_load_do_not_collapse_it(lasts, noise, share):
    adapted, unlimited = (
        Simulation(64, boundless, lasts=lasts, noise=noise, adapts=adapts).run(100)
        for adapts in (True, False)
    )
    assert adapted.work > share * unlimited.work


def test_it_recovers_from_an_outage_within_a_few_dozen_replies_time():
    played = Simulation(64, lambda now: 0 if 10 < now < 20 else math.inf).run(19)
    assert played.adaptive.limit == 1
    assert played.run(50).adaptive.limit >= 64


def test_a_server_that_queues_stays_full_while_its_queue_is_kept_short_of_the_timeout():
    played = Simulation(512, lambda now: 8, queues=True, timeout=80).run(1500)
    assert mean(played.latencies[-2000:]) < 30  # Left alone, 512 / 8 = 64 s.
    assert played.work > 0.99 * 8 * 1500


def test_replies_that_are_all_long_are_not_taken_for_a_queue():
    played = Simulation(64, boundless, lasts=steady, timeout=2).run(100)
    assert played.adaptive.limit == math.inf
    assert played.work > 0.97 * 64 * 100
