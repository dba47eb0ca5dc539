"""The flags that set a runtime's limits, and spread a run over processes."""

from dataclasses import dataclass

from cyclopts import Parameter

from actors.cluster import Workers
from actors.engine.limits import Limits
from protocol.errors import ConfigError

_DEFAULT = Limits()


@Parameter(name="*", group="Limits")
@dataclass(frozen=True, kw_only=True)
class LimitOptions:
    concurrency: int | None = None
    """Episodes in play at once (256), and policy calls too (64) unless --policy-limit is given."""
    policy_limit: int | None = None
    """Policy calls at once."""
    env_limit: int = _DEFAULT.env
    """Environment calls at once."""
    scorer_limit: int = _DEFAULT.scorer
    """Scorer calls at once."""
    policy_timeout: float = _DEFAULT.policy_timeout
    """Seconds for one decision, retries included."""
    env_timeout: float = _DEFAULT.env_timeout
    """Seconds for one reset or step."""
    scorer_timeout: float = _DEFAULT.scorer_timeout
    """Seconds for one score."""

    def limits(self, samples: int = 1) -> Limits:
        for flag in ("concurrency", "policy_limit", "env_limit", "scorer_limit"):
            if (value := getattr(self, flag)) is not None and value < 1:
                raise ConfigError(f"--{flag.replace('_', '-')} must be 1 or more, not {value}")
        policy = self.policy_limit or self.concurrency or _DEFAULT.policy
        return Limits(
            episodes=max(self.concurrency or max(_DEFAULT.episodes, policy), samples),
            policy=policy,
            env=self.env_limit,
            scorer=self.scorer_limit,
            policy_timeout=self.policy_timeout,
            env_timeout=self.env_timeout,
            scorer_timeout=self.scorer_timeout,
        )


@Parameter(name="*", group="Workers")
@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    workers: int | None = None
    """Work in so many processes, which share the policy limit."""
    ray: str | None = None
    """The address of a Ray cluster (or auto) on which to put the workers."""

    def placement(self) -> Workers | None:
        if self.workers is None and self.ray is not None:
            raise ConfigError("--ray needs to know how many actors to start; add --workers N")
        return None if self.workers is None else Workers(self.workers, self.ray)
