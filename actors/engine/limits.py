"""How much a runtime does at once, and how long it waits."""

from dataclasses import dataclass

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

    def __post_init__(self) -> None:
        for name in ("episodes", "policy", "env", "scorer"):
            require_count(f"Limits.{name}", getattr(self, name), least=1)
        for stage in ("policy", "env", "scorer", "recorder", "close"):
            seconds = getattr(self, f"{stage}_timeout")
            if not isinstance(seconds, int | float) or not seconds > 0:
                raise ConfigError(f"Limits.{stage}_timeout must be seconds above 0, not {seconds!r}")


def require_count(name: str, value: object, *, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise ConfigError(f"{name} must be a whole number from {least} up, not {value!r}")
