"""The difference between two runs over paired tasks, with its 95% interval."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean

from actors.runs.estimates import t_quantile

Pair = tuple[Sequence[float], Sequence[float]]
"""One task's values in run A and in run B. Neither is empty."""


@dataclass(frozen=True, slots=True)
class Difference:
    """Two runs' means over the paired tasks, each task weighted equally, and their difference."""

    a: float
    b: float
    mean: float
    """`b` minus `a`."""
    low: float | None
    """With `high`, the 95% interval of `mean`. Both are None if it cannot be estimated."""
    high: float | None
    tasks: int


def paired_difference(pairs: Sequence[Pair], confidence: float = 0.95) -> Difference:
    """The mean difference between two runs over `pairs`, with its interval."""
    a, b = [fmean(pair[0]) for pair in pairs], [fmean(pair[1]) for pair in pairs]
    gaps = [after - before for before, after in zip(a, b, strict=True)]
    low, high = _interval(pairs, gaps, confidence)
    return Difference(fmean(a), fmean(b), fmean(gaps), low, high, len(pairs))


def _interval(
    pairs: Sequence[Pair], gaps: list[float], confidence: float
) -> tuple[float, float] | tuple[None, None]:
    tasks, mean = len(gaps), fmean(gaps)
    if tasks < 2:
        return None, None
    squares = math.fsum((gap - mean) ** 2 for gap in gaps)
    if not all(value in (0, 1) for pair in pairs for values in pair for value in values):
        half = t_quantile(tasks - 1, confidence) * math.sqrt(squares / (tasks - 1) / tasks)
        # Gaps that are equal but for rounding would give a zero-width interval, which overstates certainty.
        if math.isclose(min(gaps), max(gaps)):
            return None, None
        is_share = all(0 <= value <= 1 for pair in pairs for values in pair for value in values)
        return (max(-1.0, mean - half), min(1.0, mean + half)) if is_share else (mean - half, mean + half)

    samples = fmean(min(map(len, pair)) for pair in pairs)
    if all(len(values) == 1 for pair in pairs for values in pair):
        gains, losses = gaps.count(1), gaps.count(-1)
        z = NormalDist().inv_cdf((1 + confidence) / 2)
        return -_tango_upper_bound(losses, gains, tasks, z), _tango_upper_bound(gains, losses, tasks, z)
    # Add the variance of one more flipped sample: where wins are rare, the observed variance is too small.
    half = t_quantile(tasks - 1, confidence) * math.sqrt(squares + samples**-2) / tasks
    return max(-1.0, mean - half), min(1.0, mean + half)


def _tango_upper_bound(gains: int, losses: int, tasks: int, z: float) -> float:
    """The upper end of Tango's score interval for paired proportions, which holds even with no flip."""
    seen = (gains - losses) / tasks
    inside, outside = seen, 1.0
    for _ in range(50):
        gap = (inside + outside) / 2
        linear = (2 * tasks - gains + losses) * gap - gains - losses
        root = math.sqrt(max(0.0, linear**2 + 8 * tasks * losses * gap * (1 - gap)))
        likeliest_loss = (root - linear) / (4 * tasks)
        if tasks * (gap - seen) ** 2 <= z**2 * (2 * likeliest_loss + gap * (1 - gap)):
            inside = gap
        else:
            outside = gap
    return inside


def format_difference(gap: Difference, form: str) -> str:
    text = f"A {gap.a:{form}}, B {gap.b:{form}}: {gap.mean:+{form}}"
    if gap.low is None or gap.high is None:
        why = "one task gives" if gap.tasks == 1 else "every task shows the same difference, so there is"
        return f"{text}  ({why} no interval)"
    verdict = "B is higher" if gap.low > 0 else "A is higher" if gap.high < 0 else "it could be chance"
    return f"{text}  (95% interval {gap.low:+{form}} to {gap.high:+{form}}; {verdict})"
