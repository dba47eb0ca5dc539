"""Means with 95% intervals that treat the samples of one task as one cluster, not as independent."""

import functools
import math
from dataclasses import dataclass
from statistics import NormalDist

_Z = 1.959964
_MANY_DEGREES = 100
_T_FOR_FEW = (12.706205, 4.302653, 3.182446, 2.776445, 2.570582)

# Sums are kept as scaled integers: they are exact, so a mean does not depend on the order of arrival.
_SCALE_BITS = 128
ONE = 1 << _SCALE_BITS


@dataclass(frozen=True, slots=True)
class Estimate:
    """A mean with its 95% interval, which is clustered by task."""

    mean: float
    """The mean of the values."""
    low: float | None
    """The interval's lower end. None with a single task."""
    high: float | None
    """The interval's upper end. None with a single task."""
    count: int
    """How many values there are."""
    tasks: int
    """How many tasks the values come from."""


def scaled(value: float) -> int:
    return int(math.ldexp(value, _SCALE_BITS))


@dataclass(slots=True)
class ClusteredMean:
    """Running sums over tasks, from which the cluster-robust variance follows in constant memory."""

    tasks: int = 0
    count: int = 0
    total: int = 0
    count_squares: int = 0
    total_squares: int = 0
    products: int = 0
    least: float = math.inf
    most: float = -math.inf

    def add_values(self, values: list[int]) -> None:
        """Adds one task's values, each passed through `scaled`."""
        self.add_task(sum(values), len(values))
        self.least, self.most = min(self.least, min(values) / ONE), max(self.most, max(values) / ONE)

    def add_task(self, total: int, count: int) -> None:
        """`total` is the sum of the task's `count` values, each passed through `scaled`."""
        self.tasks += 1
        self.count += count
        self.total += total
        self.count_squares += count * count
        self.total_squares += total * total
        self.products += total * count

    def estimate(self) -> Estimate:
        """A t interval on the clustered standard error.

        Values that all lie within 0 to 1, or -1 to 1, are taken to be on that scale, and so is the interval.
        """
        mean = self.total / (self.count * ONE)
        if self.tasks < 2:
            return Estimate(mean, None, None, self.count, self.tasks)
        half = t_quantile(self.tasks - 1) * math.sqrt(self._variance())
        low, high = mean - half, mean + half
        if -1 <= self.least <= self.most <= 1:
            low, high = max(low, -1.0 if self.least < 0 else 0.0), min(high, 1.0)
        return Estimate(mean, low, high, self.count, self.tasks)

    def proportion(self) -> Estimate:
        """A Wilson interval on the effective sample size, which is still valid at 0% and 100%."""
        share = self.total / (self.count * ONE)
        if self.tasks < 2:
            return Estimate(share, None, None, self.count, self.tasks)
        size = float(self.tasks)
        if variance := self._variance():
            size = max(size, min(self.count, share * (1 - share) / variance))
        pull = _Z**2 / size
        centre = (share + pull / 2) / (1 + pull)
        half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
        low = 0.0 if share == 0 else centre - half
        high = 1.0 if share == 1 else centre + half
        return Estimate(share, low, high, self.count, self.tasks)

    def _variance(self) -> float:
        count, total = self.count, self.total
        residuals = (
            self.total_squares * count**2 - 2 * self.products * total * count + self.count_squares * total**2
        )
        return residuals * self.tasks / ((self.tasks - 1) * count**4 * ONE**2)


@functools.lru_cache(maxsize=256)
def t_quantile(degrees: int, confidence: float = 0.95) -> float:
    """Half the width of an interval of Student's t. Its series in 1/degrees is poor for few degrees."""
    if confidence != 0.95 and degrees <= _MANY_DEGREES:
        return _exact_t_quantile(degrees, confidence)
    if degrees <= len(_T_FOR_FEW):
        return _T_FOR_FEW[degrees - 1]
    z = _Z if confidence == 0.95 else NormalDist().inv_cdf((1 + confidence) / 2)
    return (
        z
        + (z**3 + z) / (4 * degrees)
        + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * degrees**2)
        + (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / (384 * degrees**3)
    )


def _exact_t_quantile(degrees: int, confidence: float) -> float:
    """Bisects on the angle atan(t / sqrt(degrees)), in which the distribution is a finite sum."""
    low, high, is_odd = 0.0, math.pi / 2, degrees % 2
    for _ in range(60):
        cosine = math.cos(angle := (low + high) / 2)
        term, total = cosine**is_odd, 0.0
        for power in range(is_odd, degrees - 1, 2):
            total += term
            term *= cosine**2 * (power + 1) / (power + 2)
        inside = (angle + math.sin(angle) * total) * 2 / math.pi if is_odd else math.sin(angle) * total
        low, high = (angle, high) if inside < confidence else (low, angle)
    return math.sqrt(degrees) * math.tan(low)


def pass_at(k: int, samples: int, successes: int) -> float:
    """The chance that `k` of a task's samples, drawn without replacement, hold a success."""
    return 1 - math.comb(samples - successes, k) / math.comb(samples, k)


def pass_all(k: int, samples: int, successes: int) -> float:
    """The chance that they are all successes."""
    return math.comb(successes, k) / math.comb(samples, k)
