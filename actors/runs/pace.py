"""How fast a run went, and what held it back."""

from collections.abc import Mapping
from dataclasses import dataclass

PLAY_LIMITS = {"programs": "--program-limit", "open_sandboxes": "--open-sandboxes"}
"""The limits on episodes in play that only some runs have, with their flags."""

_WORKING_STAGES = ("env", "policy", "scorer", "sandbox")


@dataclass(slots=True, eq=False)
class Meter:
    """One stage's load."""

    limit: int
    """The most calls at once."""
    active: int = 0
    """Calls under way now."""
    queued: int = 0
    """Calls waiting for a slot now."""
    peak: int = 0
    """The highest that `active` has been."""
    calls: int = 0
    """Calls so far."""
    busy: float = 0.0
    """Seconds spent in calls, summed over those that have ended."""
    waited: float = 0.0
    """Seconds spent waiting for a slot, summed likewise."""

    def add(self, other: "Meter") -> None:
        self.active += other.active
        self.queued += other.queued
        self.peak = max(self.peak, other.peak)
        self.calls += other.calls
        self.busy += other.busy
        self.waited += other.waited


@dataclass(frozen=True, slots=True)
class Bottleneck:
    """What held a run back most."""

    stage: str
    """The stage that episodes waited on."""
    limit: str | None
    """The field of `Limits` to raise, if any would help."""
    sentence: str
    """The finding and the advice, for a person."""


@dataclass(frozen=True, slots=True)
class Pace:
    """The speed of one leg of a run: its first start, or one resume."""

    seconds: float
    """Elapsed time."""
    cpu_seconds: float
    """CPU time of the busiest process."""
    episodes: int
    """Episodes that finished."""
    model_calls: int
    """Model calls that were made, not replayed."""
    episodes_per_second: float
    """`episodes` over `seconds`."""
    model_calls_per_second: float
    """`model_calls` over `seconds`."""
    stages: dict[str, Meter]
    """Each stage's load."""
    bottleneck: Bottleneck | None
    """None if nothing was played."""


def find_bottleneck(
    stages: Mapping[str, Meter], seconds: float, cpu_seconds: float, refused_share: float, held: float = 0
) -> Bottleneck | None:
    """`refused_share` is the share of model requests that were turned away as too many.

    `held` is the seconds that model calls waited for an endpoint's adapted limit, ceiling or rates.
    """
    stages = {"sandbox": Meter(1), **stages}
    passed_through = (*_WORKING_STAGES, "recorder", "caller")
    episode_time = sum(stages[name].busy + stages[name].waited for name in passed_through)
    if not episode_time or not seconds:
        return None

    if (drawing := stages["tasks"].busy / seconds) > 0.5:
        return Bottleneck(
            "tasks",
            None,
            f"The source of tasks held the run back: the engine waited on it {drawing:.0%} of the time.",
        )

    busiest = max(_WORKING_STAGES, key=lambda name: stages[name].busy)
    # A busy core makes every queue long, and no limit shortens them. A short run is too noisy to tell.
    if seconds > 0.25 and cpu_seconds / seconds > 0.85:
        return Bottleneck(
            busiest,
            None,
            f"A process's CPU held the run back, with episodes mostly in the {busiest} stage; "
            "a higher limit would not help, but more processes (--workers) would.",
        )
    # Once calls wait for the endpoint at all, a higher limit would only move the policy's queue there.
    queue = stages["policy"].waited if held > 0.01 * stages["policy"].busy else 0
    if (waiting := (held + queue) / episode_time) > 0.1:
        return Bottleneck(
            "policy",
            None,
            f"The model endpoint held the run back: episodes spent {min(waiting, 1):.0%} of their time "
            "waiting for its capacity, ceiling or rates, so add an endpoint, or raise any --max-in-flight, "
            "--requests-per-minute or --tokens-per-minute that you set.",
        )
    if refused_share > 0.1:
        return Bottleneck(
            "policy",
            None,
            f"The model endpoint held the run back: it turned away {refused_share:.0%} of requests, "
            "so lower Limits.policy (--policy-limit) or raise your rate limit.",
        )

    def fullness(name: str) -> float:
        return stages[name].busy / (stages[name].limit * seconds)

    for name, remedy in (("caller", "read episodes faster"), ("recorder", "write to a faster disk")):
        waiting = stages[name].waited + stages[name].busy
        # Quick episodes spend most of their time in any queue, so the queue must also be long.
        if (share := waiting / episode_time) > 0.5 and waiting > 0.5 * stages["episodes"].limit * seconds:
            return Bottleneck(
                name,
                None,
                f"The {name} held the run back: episodes spent {share:.0%} of their time "
                f"waiting for it, so {remedy}.",
            )

    if queued_for := [name for name in _WORKING_STAGES if stages[name].waited > 0.1 * episode_time]:
        name = max(queued_for, key=fullness)
        if fullness(name) > 0.5:
            return Bottleneck(
                name,
                name,
                f"The {name} stage held the run back: episodes spent {stages[name].waited / episode_time:.0%}"
                f" of their time queueing for it, so raise Limits.{name} (--{name}-limit) "
                f"above {stages[name].limit}.",
            )

    for name in sorted(stages.keys() & PLAY_LIMITS, key=lambda name: -stages[name].waited):
        if (share := stages[name].waited / (stages[name].waited + episode_time)) > 0.1:
            return Bottleneck(
                name,
                name,
                f"The limit on {name.replace('_', ' ')} held the run back: episodes spent {share:.0%} of "
                f"their time waiting to start, so raise Limits.{name} ({PLAY_LIMITS[name]}) "
                f"above {stages[name].limit}.",
            )

    spent = (
        f"episodes spent {(stages[busiest].busy + stages[busiest].waited) / episode_time:.0%} of their time"
    )
    if stages["episodes"].waited > 0.1 * seconds:
        return Bottleneck(
            busiest,
            "episodes",
            f"The {busiest} stage held the run back: {spent} there while others waited to start, "
            f"so raise Limits.episodes (--concurrency) above {stages['episodes'].limit}.",
        )
    return Bottleneck(busiest, None, f"No limit held the run back: {spent} in the {busiest} stage.")
