"""The flags that configure a run: its directory, failure handling, limits, workers and budgets."""

import re
import secrets
import time
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from actors.cli.options import Out, Repeated, Switch, groups
from actors.cluster import Workers
from actors.engine.budgets import Budget
from actors.engine.config import PATIENCE, RunOptions
from actors.engine.limits import Limits
from actors.runs.prices import ANY_MODEL, Price
from protocol.errors import ConfigError, require_count


@Parameter(name="*", group=groups.RECORDING)
@dataclass(frozen=True, kw_only=True)
class RecordOptions:
    out: Annotated[Out, groups.IN_MAIN] = None
    """The run directory. By default a new one in runs/."""
    resume: Annotated[Switch, groups.IN_MAIN] = False
    """Continue the run in --out."""
    retry_failed: Switch = False
    """With --resume, play failed episodes again."""
    retries: int = 0
    """How many times to retry an episode whose play or scoring raised or timed out."""
    max_failures: float | None = None
    """Stop once more than this many episodes have failed. A value below 1 is a fraction."""
    patience: float = PATIENCE
    """Seconds to wait out a model's outage or a full machine before stopping. With 0, episodes fail."""
    journal: Annotated[bool, Parameter(show_default=False)] = True
    """Keep unfinished episodes' model replies, so a resume need not pay for them again. On by default."""

    def resume_directory(self) -> Path | None:
        """The run directory to resume, or None without --resume."""
        if self.resume and self.out is None:
            raise ConfigError("--resume needs the directory to continue; add --out DIR")
        return self.out if self.resume else None

    def run_options(self, name: str) -> RunOptions:
        """These flags as run options. Without --out, the new directory is named after `name`."""
        return RunOptions(
            out=self.resume_directory() or self.out or _new_directory(name),
            resume=self.resume,
            retry_failed=self.retry_failed,
            retries=self.retries,
            max_failures=self.max_failures,
            patience=self.patience,
            journal=self.journal,
        )


def _new_directory(env_name: str) -> Path:
    name = re.sub(r"\W+", "-", env_name.replace(".py", "")).strip("-")
    # The random part separates the runs of a sweep, which may start in the same second.
    return Path("runs", f"{name:.80}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


_DEFAULT = Limits()


@Parameter(name="*", group=groups.LIMITS)
@dataclass(frozen=True, kw_only=True)
class LimitOptions:
    concurrency: int | None = None
    """The most concurrent episodes (256), and policy calls too (64) unless --policy-limit is given."""
    policy_limit: int | None = None
    """The most concurrent policy calls."""
    env_limit: int = _DEFAULT.env
    """The most concurrent environment calls."""
    scorer_limit: int = _DEFAULT.scorer
    """The most concurrent scorer calls."""
    program_limit: int = _DEFAULT.programs
    """The most agents that run at once as programs."""
    sandbox_limit: int = _DEFAULT.sandbox
    """The most sandboxes that start at once."""
    open_sandboxes: int = _DEFAULT.open_sandboxes
    """The most episodes that have a sandbox open at once."""
    policy_timeout: float = _DEFAULT.policy_timeout
    """The timeout for one decision or one run of an agent, in seconds, retries included."""
    env_timeout: float = _DEFAULT.env_timeout
    """The timeout for one reset or step, in seconds."""
    scorer_timeout: float = _DEFAULT.scorer_timeout
    """The timeout for one scorer call, in seconds."""
    sandbox_timeout: float = _DEFAULT.sandbox_timeout
    """The timeout for starting a sandbox, in seconds, with the building of its image."""

    def limits(self, samples: int = 1) -> Limits:
        """These flags as `Limits`, with room for at least one group of `samples` episodes."""
        for each in fields(self):
            flag, value = f"--{each.name.replace('_', '-')}", getattr(self, each.name)
            if flag.endswith("-timeout"):
                if not value > 0:
                    raise ConfigError(f"{flag} must be seconds above 0, not {value:g}")
            elif value is not None:
                require_count(flag, value, least=1)
        policy = self.policy_limit or self.concurrency or _DEFAULT.policy
        return Limits(
            episodes=max(self.concurrency or max(_DEFAULT.episodes, policy), samples),
            policy=policy,
            env=self.env_limit,
            scorer=self.scorer_limit,
            programs=self.program_limit,
            sandbox=self.sandbox_limit,
            open_sandboxes=self.open_sandboxes,
            policy_timeout=self.policy_timeout,
            env_timeout=self.env_timeout,
            scorer_timeout=self.scorer_timeout,
            sandbox_timeout=self.sandbox_timeout,
        )


@Parameter(name="*", group=groups.WORKERS)
@dataclass(frozen=True, kw_only=True)
class WorkerOptions:
    workers: int | None = None
    """Play episodes in this many worker processes, which share the policy limit."""
    ray: str | None = None
    """The address of a Ray cluster (or auto) on which to put the workers."""

    def to_workers(self) -> Workers | None:
        if self.workers is None and self.ray is not None:
            raise ConfigError("--ray needs to know how many actors to start; add --workers N")
        return None if self.workers is None else Workers(self.workers, self.ray)


@Parameter(name="*", group=groups.BUDGETS)
@dataclass(frozen=True, kw_only=True)
class BudgetOptions:
    budget_tokens: int | None = None
    """Stop the run once it has used this many tokens. It can be resumed."""
    budget_cost: float | None = None
    """Stop the run once it has cost this much, at --price, or else in US dollars at list prices."""
    budget_seconds: float | None = None
    """Stop the run this many seconds after this start or resume."""
    price: Repeated = None
    """The price of a million tokens, as IN,OUT[,CACHED[,WRITTEN]]. Prefix MODEL= to price one model."""

    def run_options(self) -> RunOptions:
        return RunOptions(
            budget=Budget(tokens=self.budget_tokens, cost=self.budget_cost, seconds=self.budget_seconds),
            prices=dict(map(_price, self.price or ())),
        )


@Parameter(name="*", group=groups.BUDGETS)
@dataclass(frozen=True, kw_only=True)
class EpisodeBudgetOptions:
    episode_tokens: int | None = None
    """Truncate an episode once it has used this many tokens."""
    episode_cost: float | None = None
    """Truncate an episode once it has cost this much."""
    episode_seconds: float | None = None
    """Truncate an episode once it has taken this many seconds."""

    def budget(self) -> Budget | None:
        budget = Budget(tokens=self.episode_tokens, cost=self.episode_cost, seconds=self.episode_seconds)
        return None if budget == Budget() else budget


def _price(text: str) -> tuple[str, Price]:
    model, _, amounts = text.rpartition("=")
    try:
        numbers = [float(amount) for amount in amounts.split(",")]
    except ValueError:
        numbers = []
    if len(numbers) not in (2, 3, 4):
        raise ConfigError(f"--price takes [MODEL=]IN,OUT[,CACHED[,WRITTEN]], such as 0.15,0.6, not {text!r}")
    return model.strip() or ANY_MODEL, Price(*numbers)
