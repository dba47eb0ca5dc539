"""How much a runtime does at once, and how long it waits."""

from dataclasses import dataclass, fields

from protocol.errors import ConfigError


@dataclass(frozen=True, slots=True, kw_only=True)
class Limits:
    """Shared by all the runs of a runtime. A timeout is the seconds one call may take, queueing aside."""

    episodes: int = 256
    """Episodes in play at once."""
    policy: int = 64
    """Policy calls at once."""
    env: int = 32
    """Environment constructions, resets and steps at once."""
    scorer: int = 16
    """Scorer calls at once."""

    policy_timeout: float = 1800.0
    env_timeout: float = 300.0
    scorer_timeout: float = 1800.0
    recorder_timeout: float = 120.0
    close_timeout: float = 10.0
    """For closing an environment, and for a cancelled call to let go."""

    stall_warning: float = 60.0
    """When a run has not moved for so many seconds, what is waiting where is logged."""
    block_warning: float = 1.0
    """An `async def` hook that holds the loop for so many seconds is named in the log and in its record."""

    def __post_init__(self) -> None:
        for name in ("episodes", "policy", "env", "scorer"):
            require_count(f"Limits.{name}", getattr(self, name), least=1)
        for name in (part.name for part in fields(self) if part.type is float):
            seconds = getattr(self, name)
            if not isinstance(seconds, int | float) or not seconds > 0:
                raise ConfigError(f"Limits.{name} must be seconds above 0, not {seconds!r}")


def require_count(name: str, value: object, *, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ConfigError(f"{name} must be a whole number from {least} up, not {value!r}")
