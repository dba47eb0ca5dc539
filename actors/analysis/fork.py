"""Branching from the middle of a recorded episode."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Unpack

from actors.analysis.source_run import (
    RunLike,
    SourceRun,
    refuse_side_effects,
    refuse_simulated_user,
    was_reset,
)
from actors.engine.budgets import Budget
from actors.engine.config import RunOptions
from actors.engine.limits import Limits
from actors.engine.runtime import Runtime, run_episodes
from actors.engine.tasks import DerivedTasks, derive_seed
from actors.runs.reading import RunResult
from actors.runs.summary import plural
from protocol.errors import ConfigError, require_count
from protocol.interfaces import EnvFactory, Environment, Policy, Scorer
from protocol.records import Episode, Lineage, Task, episode_name


async def fork_episode(
    episode: Episode,
    *,
    at: int,
    env: Environment | EnvFactory,
    policy: Policy | str,
    run: RunLike | None = None,
    force: bool = False,
    limits: Limits | None = None,
    runtime: Runtime | None = None,
    **options: Unpack[RunOptions],
) -> RunResult:
    """Keeps the first `at` steps of `episode`, and lets `policy` play on from there in `samples` branches.

    Each branch replays the kept steps in a new environment first. They count towards its reward and
    `max_turns`, but not towards its tokens or budgets.

    Args:
        episode: The recorded episode to branch from.
        at: How many steps to keep. 0 forks straight after the reset.
        env: The environment that the episode was played in, or its factory.
        policy: The `Policy` that plays the branches, or the name of one of the environment's `baselines`.
        run: The run that the episode came from, as a directory or its `RunResult`. The branches record it
            as their source, and take its turn limits and episode budget as defaults.
        force: Whether to fork even if the environment is not `replayable`, repeating its side effects.
        limits: The limits of a new runtime. Do not pass this with `runtime`.
        runtime: An open `Runtime` to play on, so that a search's many forks share limits and connections.
        **options: The fields of `RunOptions`. `samples` is the number of branches.

    Returns:
        A run whose episodes are the branches.

    Raises:
        ConfigError: `at` leaves no turn to play, or the environment is not `replayable`.
        RunStopped: The kept steps did not replay exactly, or the run ended early for another reason.

    Example:
        ```python
        from actors import fork_episode, load_environment, run_episodes

        sokoban = await load_environment("sokoban")
        [episode] = (await run_episodes(env=sokoban, policy="random", max_tasks=1)).episodes
        branches = await fork_episode(episode, at=1, env=sokoban, policy="random", samples=8)
        print(branches.summary.reward.mean)  # An estimate of the value of the state after step 1.
        ```
    """
    source = None if run is None else SourceRun(run)
    arguments = fork_arguments(episode, at, Environment.of(env), source, options, force=force)
    if runtime is None:
        return await run_episodes(policy=policy, limits=limits, **arguments)
    if limits is not None:
        raise ConfigError("a runtime has its own limits; pass limits or runtime, not both")
    return await runtime.run(policy=policy, **arguments)


def fork_arguments(
    episode: Episode, at: int, env: Environment, source: SourceRun | None, options: RunOptions, *, force: bool
) -> dict[str, Any]:
    """Validates a fork, and returns the arguments for `Runtime.run`, except `policy`."""
    _check_fork_point(episode, at)
    refuse_simulated_user(source)
    refuse_side_effects(env, force=force)
    arguments: dict[str, Any] = {}
    if source is not None:
        source.refuse_as_output(options.get("out"))
        arguments = {name: source.settings[name] for name in ("max_turns", "max_invalid")}
        arguments["episode_budget"] = Budget(**source.settings["episode_budget"])
    arguments |= {name: value for name, value in options.items() if value is not None}
    if at >= arguments.get("max_turns", at + 1):
        raise ConfigError(
            f"inherited steps count as turns, so none is left; raise max_turns (--max-turns) past {at}"
        )
    # Derive a new seed: with the source's, a branch would repeat the random draws of the kept steps.
    require_count("seed", seed := arguments.get("seed", 0), least=-(2**63))
    arguments["seed"] = derive_seed(
        "fork", seed, episode.sample, [step.action for step in episode.steps[:at]]
    )
    return {**arguments, "env": env, "tasks": _ForkTasks(episode, at, source, arguments.get("samples", 1))}


def _check_fork_point(episode: Episode, at: int) -> None:
    if not isinstance(episode, Episode):
        raise ConfigError(f"a fork starts from an Episode, such as run.episodes[0], not {episode!r:.80}")
    require_count("at (--at)", at, least=0)
    name, steps = episode_name(episode.task_id, episode.sample), episode.steps
    if not was_reset(episode):
        raise ConfigError(f"{name} never got past its reset, so there is nothing to fork; choose another")
    has_ended = bool(steps) and (steps[-1].terminated or steps[-1].truncated)
    if at > len(steps) - has_ended:
        raise ConfigError(
            f"{name} {'was over after' if has_ended else 'has only'} {plural(len(steps), 'step')}; "
            f"at (--at) is how many to keep, from 0 to {len(steps) - has_ended}"
        )


class _ForkTasks(DerivedTasks):
    """The forked episode's one task. Every sample starts from the kept steps."""

    def __init__(self, episode: Episode, at: int, source: SourceRun | None, samples: int) -> None:
        steps = [replace(step, inherited=True) for step in episode.steps[:at]]
        lineage = Lineage("fork", source.header.id if source else None, episode.sample, at)
        self._origin, self._samples = replace(episode, steps=steps, lineage=lineage), samples
        fork_point = {"task_id": episode.task_id, "sample": episode.sample, "steps": at}
        self.settings = {"lineage": {"kind": "fork", **(source.lineage() if source else {}), **fork_point}}

    def __iter__(self) -> Iterator[Task]:
        yield self._origin.task

    async def validate_tasks(self, most: int | None, scorer: Scorer | None) -> int:
        return 1

    def origins(self, index: int) -> dict[int, Episode]:
        return dict.fromkeys(range(self._samples), self._origin)
