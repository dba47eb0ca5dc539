"""How much a runtime does at once, and how long it waits."""

from dataclasses import dataclass, fields

from protocol.errors import ConfigError, require_count


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """How much a runtime does at once, and its deadlines. All the runs of a runtime share them.

    A timeout is the seconds that one call may take, not counting the time that it queued for a slot. A call
    that passes it fails its episode.

    Raises:
        ConfigError: A limit is below 1, or a time is not above 0.

    Example:
        ```python
        from actors import Limits

        limits = Limits(episodes=1024, policy=512, env_timeout=30)
        ```
    """

    episodes: int = 256
    """Episodes in play at once."""
    policy: int = 64
    """Policy calls at once. An `Agent` counts once for each model call that it has under way."""
    env: int = 32
    """Environment constructions, resets and steps at once."""
    scorer: int = 16
    """Scorer calls at once."""
    programs: int = 32
    """Episodes in play at once whose `Agent` is a program. Each program may take hundreds of megabytes."""
    sandbox: int = 8
    """Sandboxes being started at once, which includes building their images."""
    open_sandboxes: int = 64
    """Episodes in play at once that have a sandbox."""

    policy_timeout: float = 1800.0
    """For one call of the policy, its model's retries included."""
    env_timeout: float = 300.0
    """For making and resetting an environment, and for each step."""
    scorer_timeout: float = 1800.0
    """For one call of a scorer."""
    sandbox_timeout: float = 1800.0
    """For starting a sandbox, and building or pulling its image."""
    recorder_timeout: float = 120.0
    """For one write to the run directory. Passing it stops the run."""
    close_timeout: float = 10.0
    """For closing an environment, and for a cancelled call to return."""

    stall_warning: float = 60.0
    """After so many seconds without progress, a run logs what is waiting where."""
    block_warning: float = 1.0
    """An `async def` hook that blocks the loop for so many seconds is named in the log and the record."""

    def __post_init__(self) -> None:
        for name in ("episodes", "policy", "env", "scorer", "programs", "sandbox", "open_sandboxes"):
            require_count(f"Limits.{name}", getattr(self, name), least=1)
        for name in (part.name for part in fields(self) if part.type is float):
            seconds = getattr(self, name)
            if not isinstance(seconds, int | float) or not seconds > 0:
                raise ConfigError(f"Limits.{name} must be seconds above 0, not {seconds!r}")
