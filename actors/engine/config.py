"""A run's options, and the checked configuration that the engine reads."""

import os
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypedDict

from actors.engine.budgets import Budget
from actors.engine.limits import Limits
from actors.engine.tasks import DerivedTasks
from actors.hooks.calling import is_async
from actors.hooks.wrapper import (
    HasLimitedCapacity,
    PlaysInSandbox,
    describe,
    is_oracle,
    plays_rows,
    sandbox_players,
    sandbox_specs,
    user_settings,
)
from actors.runs.prices import Price
from actors.runs.settings import describe_prompt, without_secrets
from protocol.errors import ConfigError, ContractError, require_count
from protocol.interfaces import EnvFactory, Environment, GroupScorer, Policy, Scorer, Tasks
from protocol.json_data import to_json_data
from protocol.records import LiveStep
from protocol.sandboxes import SandboxOptions, SandboxSpec, as_sandbox_options

if TYPE_CHECKING:
    from actors.engine.feed.state import FeedState
    from actors.engine.group import ExecutorSpec

PATIENCE = 900.0


class RunOptions(TypedDict, total=False):
    """The keyword arguments that every way of starting a run takes. None means the default."""

    scorer: Scorer | None
    """Scores one episode. By default the environment's own, or else the sum of the step rewards."""
    group_scorer: GroupScorer | None
    """Scores the episodes of one task together, after `scorer`. By default the environment's own, if any."""
    samples: int
    """Episodes (rollouts) for each task. Default 1."""
    seed: int
    """Seeds each task that has no seed of its own, and each episode's `turn.rng`. Default 0."""
    max_tasks: int | None
    """Plays only the first so many tasks. By default all, or the environment's `default_tasks`."""
    max_turns: int
    """Truncates an episode after so many steps, whatever its environment says. Default 10,000."""
    max_invalid: int
    """Ends an episode after so many unusable actions in a row. Default 3."""
    retries: int
    """Further tries for an episode whose play or scoring raised or timed out. Default 0."""
    max_failures: float | None
    """Stops the run past this many failed episodes or, if between 0 and 1, past this share of them."""
    patience: float
    """Seconds to wait out a model's outage, or a shortage on this machine, before the run stops. With 0, the
    episodes that meet one fail. Default 900."""
    enough_groups: int | None
    """Ends the run once so many tasks have all their samples, with a reward, and cancels the rest."""
    workers: "ExecutorSpec | None"
    """`Workers(n)` plays the groups in other processes, or on a Ray cluster."""
    budget: Budget | None
    """Stops the run, which can be resumed. Tokens and cost count over all legs, and seconds over this one."""
    episode_budget: Budget | None
    """Truncates an episode, which is still scored."""
    sandbox: SandboxOptions | str | None
    """How sandboxes are made: a back end's name, or `SandboxOptions`. By default `auto`, with no network."""
    prices: Mapping[str, Price] | None
    """Each model's `Price` by its name, with `"*"` for any other model."""
    on_step: Callable[[LiveStep], None] | None
    """Called with each reset and step as it happens. It runs on the event loop, so it must not block."""
    out: str | os.PathLike[str] | None
    """The run directory. Without one nothing is written, and the result holds the episodes in memory."""
    resume: bool
    """Continues the run in `out`, if there is one. Default False."""
    reuse: str | os.PathLike[str] | None
    """An earlier run, whose episodes are taken over wherever their task and the settings are unchanged."""
    retry_failed: bool
    """On resume, plays failed episodes again. Default False."""
    journal: bool
    """Keeps unfinished episodes' model replies in `out`, so a resume need not pay for them. Default True."""


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Everything that a run was given, with the defaults filled in. Making one raises ConfigError."""

    tasks: Tasks
    env: Environment
    policy: Policy
    limits: Limits
    scorer: Scorer | None = None
    group_scorer: GroupScorer | None = None
    samples: int = 1
    seed: int = 0
    max_tasks: int | None = None
    max_turns: int = 10_000
    max_invalid: int = 3
    retries: int = 0
    max_failures: float | None = None
    patience: float = PATIENCE
    enough_groups: int | None = None
    workers: "ExecutorSpec | None" = None
    budget: Budget = field(default_factory=Budget)
    episode_budget: Budget = field(default_factory=Budget)
    prices: Mapping[str, Price] = field(default_factory=dict)
    sandbox: SandboxOptions | None = None
    on_step: Callable[[LiveStep], None] | None = None
    out: Path | None = None
    resume: bool = False
    reuse: Path | None = None
    retry_failed: bool = False
    journal: bool = True
    feed: "FeedState | None" = None

    @classmethod
    def build(
        cls,
        tasks: Tasks | None,
        env: Environment | EnvFactory,
        policy: Policy | str,
        limits: Limits,
        options: RunOptions,
    ) -> "RunConfig":
        if unknown := options.keys() - RunOptions.__optional_keys__:
            known = ", ".join(RunOptions.__annotations__)
            raise TypeError(f"a run has no option {min(unknown)!r}; its options are {known}")
        if not isinstance(env, Environment) and not callable(env):
            raise ConfigError(
                f"env must be a class or function that takes a Task, not {env!r:.80}; pass the class "
                "itself, or for a name or a file the result of `await load_environment(...)`"
            )
        env = Environment.of(env)
        chosen: dict[str, Any] = {"scorer": env.scorer, "group_scorer": env.group_scorer}
        if tasks is None:
            if env.tasks is None:
                raise ConfigError("this environment brings no tasks; pass some, such as [Task(id='1')]")
            tasks, chosen["max_tasks"] = env.tasks, env.default_tasks
        chosen |= {name: value for name, value in options.items() if value is not None}
        chosen |= {name: Path(chosen[name]) for name in ("out", "reuse") if name in chosen}
        chosen["sandbox"] = as_sandbox_options(chosen.get("sandbox"))
        if isinstance(policy, str):
            policy = find_baseline(env, policy)
        return cls(tasks=tasks, env=env, policy=policy, limits=limits, **chosen)

    def __post_init__(self) -> None:
        if isinstance(self.tasks, str) or not isinstance(self.tasks, Iterable | AsyncIterable):
            raise ConfigError(f"tasks must be an iterable of Task objects, not {self.tasks!r:.80}")
        hooks = {"policy": self.policy, "scorer": self.scorer, "group_scorer": self.group_scorer}
        for name, hook in hooks.items():
            if not callable(hook) and (hook is not None or name == "policy"):
                raise ConfigError(f"{name} must be callable, not {hook!r:.80}")
        if self.on_step is not None and is_async(self.on_step):
            raise ConfigError("on_step is not awaited; make it a plain def that puts the step on a queue")
        require_count("samples (-k)", self.samples, least=1)
        require_count("max_turns (--max-turns)", self.max_turns, least=1)
        require_count("max_invalid (--max-invalid)", self.max_invalid, least=1)
        require_count("retries (--retries)", self.retries, least=0)
        require_count("seed (--seed)", self.seed, least=-(2**63))
        if self.max_tasks is not None:
            require_count("max_tasks (-n)", self.max_tasks, least=1)
        if self.enough_groups is not None:
            require_count("enough_groups (--enough-groups)", self.enough_groups, least=1)
        if self.max_failures is not None and not self.max_failures >= 0:
            raise ConfigError(
                f"max_failures (--max-failures) must be a count or a share, not {self.max_failures!r}"
            )
        if not isinstance(self.patience, int | float) or not self.patience >= 0:
            raise ConfigError(f"patience (--patience) must be seconds from 0 up, not {self.patience!r}")
        if self.samples > self.limits.episodes:
            raise ConfigError(
                f"samples={self.samples} cannot fit in Limits.episodes={self.limits.episodes}, and a task's "
                "samples start together; raise the limit (--concurrency) or take fewer samples"
            )
        self._check_budgets()
        if not isinstance(self.sandbox, SandboxOptions | None):
            raise ConfigError(f"sandbox is a back end's name or SandboxOptions, not {self.sandbox!r:.80}")
        if self.reuse is not None and isinstance(self.tasks, DerivedTasks):
            raise ConfigError("reuse does not apply to a fork or a rescore, which has a source; leave it out")
        if self.reuse and self.out and self.out.resolve().is_relative_to(self.reuse.resolve()):
            raise ConfigError(
                f"{self.reuse} is reused, and never changed; name a directory outside it (--out)"
            )
        if self.resume and self.out is None:
            raise ConfigError("resuming needs the run's directory; pass out= (--out)")
        if self.retry_failed and not self.resume:
            raise ConfigError("retry_failed applies to an earlier run; pass resume=True (--resume) with it")

    def _check_budgets(self) -> None:
        if not isinstance(self.prices, Mapping) or not all(
            isinstance(p, Price) for p in self.prices.values()
        ):
            raise ConfigError("prices maps a model's name to its Price, as in {'*': Price(0.15, 0.6)}")
        for budget in (self.budget, self.episode_budget):
            if not isinstance(budget, Budget):
                raise ConfigError(f"a budget is written as Budget(tokens=..., cost=...), not {budget!r:.80}")

    @cached_property
    def policy_is_oracle(self) -> bool:
        return is_oracle(self.policy)

    @cached_property
    def policy_leaves_history_alone(self) -> bool:
        """If so, it needs no copies of records. Only its own class can promise that, and no base class."""
        promise = vars(type(self.policy)).get("leaves_history_alone")
        return promise is not None and bool(promise(self.policy))

    @property
    def envs(self) -> list[Environment]:
        """The parts of a mix, or else the one environment."""
        return [*self.env.parts.values()] or [self.env]

    @cached_property
    def env_has_limited_capacity(self) -> bool:
        return any(isinstance(env.factory, HasLimitedCapacity) for env in self.envs)

    @cached_property
    def sandbox_players(self) -> list[PlaysInSandbox]:
        return sandbox_players(self.policy)

    @cached_property
    def has_sandboxes(self) -> bool:
        """Whether any episode is played in one."""
        return any(map(self.needs_sandbox, self.envs))

    def needs_sandbox(self, env: Environment) -> bool:
        return env.sandbox is not None or self.with_policys_needs(None) is not None

    def with_policys_needs(self, spec: SandboxSpec | None) -> SandboxSpec | None:
        for policy in self.sandbox_players:
            spec = policy.adapt_sandbox(spec, self.sandbox)
        return spec

    def known_play_sandboxes(self) -> list[SandboxSpec]:
        """Those that episodes will be played in, as far as that is known without the tasks."""
        specs = []
        for env in filter(self.needs_sandbox, self.envs):
            specs += sandbox_specs([env.factory]) if callable(env.sandbox) else [env.sandbox or SandboxSpec()]
        return specs

    @property
    def has_scorer(self) -> bool:
        return self.scorer is not None or self.group_scorer is not None

    @property
    def only_scores(self) -> bool:
        return isinstance(self.tasks, DerivedTasks) and self.tasks.already_played

    def settings(self) -> dict[str, Any]:
        """The settings that decide the results, for `run.json`. A resume may not change them."""
        own = _recordable(
            env=self.env.name or describe(self.env.factory),
            **({"commit": self.env.commit} if self.env.commit else {}),
            args=self.env.args,
            policy=self._policy_description(),
            prompt_digest=describe_prompt(self.env.prompt),
            oracle=self.policy_is_oracle,
            scorer=describe(self.scorer),
            group_scorer=describe(self.group_scorer),
            samples=self.samples,
            seed=self.seed,
            max_turns=self.max_turns,
            max_invalid=self.max_invalid,
            episode_budget=self.episode_budget,
        )
        # Only what is given, so that runs with no sandbox still resume. The back end may change.
        given = asdict(self.sandbox or SandboxOptions()).items()
        if allowed := {name: value for name, value in given if value and name != "backend"}:
            own |= _recordable(sandbox=allowed)
        if user := user_settings(self.env.factory):
            own |= _recordable(user=user)
        if self.feed is not None:
            own |= {"feed": self.feed.id}
        return own | _recordable(**self.tasks.settings) if isinstance(self.tasks, DerivedTasks) else own

    def leg_options(self) -> dict[str, Any]:
        """The options that may differ from one leg of a run to the next, for `run.json`."""
        return _recordable(
            env=self.env.reference,
            factory=describe(self.env.factory) if plays_rows(self.env.factory) else None,
            policy=self._policy_description(),
            tools=self.env.prompt.tools if self.env.prompt else (),
            limits=asdict(self.limits),
            max_tasks=self.max_tasks,
            retries=self.retries,
            max_failures=self.max_failures,
            patience=self.patience,
            retry_failed=self.retry_failed,
            enough_groups=self.enough_groups,
            workers=self.workers,
            budget=self.budget,
            prices=self.prices,
            journal=self.journal,
            sandbox=self.sandbox and self.sandbox.backend,
        )

    def _policy_description(self) -> Any:
        names = (name for name, baseline in self.env.baselines.items() if baseline is self.policy)
        description = describe(self.policy)
        if name := next(names, None):
            return description | {"name": name} if isinstance(description, dict) else name
        return description


def find_baseline(env: Environment, name: str) -> Policy:
    for known, policy in env.baselines.items():
        if known.casefold() == name.casefold():
            return policy
    offered = f"choose one of {', '.join(env.baselines)}" if env.baselines else "it has none built in"
    raise ConfigError(f"this environment has no policy called {name!r}; {offered}")


def scoring_arguments(tasks: DerivedTasks, reference: str | None = None) -> dict[str, Any]:
    """The `tasks`, `env` and `policy` of a run that only sends played episodes to its scorers."""
    assert tasks.already_played
    return {"tasks": tasks, "env": Environment(factory=_no_play, reference=reference), "policy": _no_play}


def _no_play(_: object) -> NoReturn:
    raise ContractError("this run only scores episodes, and plays none")


def _recordable(**settings: Any) -> dict[str, Any]:
    try:
        return without_secrets(
            {name: to_json_data(value, f"the setting `{name}`") for name, value in settings.items()}
        )
    except ContractError as error:
        raise ConfigError(str(error)) from None
