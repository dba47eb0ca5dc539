"""Replaying a run's recorded actions, to check that the environment still responds the same way."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from actors.analysis.source_run import (
    RunLike,
    SourceRun,
    recorded_tasks,
    refuse_side_effects,
    refuse_simulated_user,
    was_reset,
)
from actors.engine.limits import Limits
from actors.engine.replay import Diverged
from actors.engine.runtime import Runtime
from actors.runs.summary import aligned, plural
from protocol.interfaces import Decision, EnvFactory, Environment, Turn
from protocol.records import Episode, Failure, Lineage, episode_name
from protocol.sandboxes import SandboxOptions

MAX_MISMATCHES = 100
_MISMATCHES_SHOWN = 10


@dataclass(frozen=True, slots=True, order=True)
class Mismatch:
    """The first step of an episode that came out differently. Steps count from 1, and 0 is the reset."""

    task_index: int
    sample: int
    task_id: str
    step: int
    what: str


@dataclass(slots=True)
class Replay:
    """What `replay_run` returns. Print it for a report."""

    identical: int = 0
    """How many episodes matched their record at every step."""
    different: int = 0
    """How many episodes differed from their record, or raised."""
    skipped: int = 0
    """How many episodes never got past their reset, and so have nothing recorded to check."""
    steps: int = 0
    """How many steps matched their record."""
    mismatches: list[Mismatch] = field(default_factory=list)
    """The first difference in each of the first 100 episodes that differ, in task order. Each has `task_id`,
    `sample`, `step` (0 is the reset) and `what`, which describes the difference.
    """
    warnings: list[str] = field(default_factory=list)
    """Reasons why the run may lack episodes: it is unfinished, or has damaged lines."""

    def rows(self) -> Iterator[tuple[str, str]]:
        """Yields the report as `(label, text)` rows, warnings first."""
        for warning in self.warnings:
            yield "warning", warning
        counts = f"{self.identical:,} identical, {self.different:,} different"
        yield "episodes", counts + (f", {self.skipped:,} with nothing recorded" if self.skipped else "")
        yield "steps", f"{self.steps:,} came out the same"
        for mismatch in self.mismatches[:_MISMATCHES_SHOWN]:
            yield "differs", f"{episode_name(mismatch.task_id, mismatch.sample)} {mismatch.what}"
        if self.different > _MISMATCHES_SHOWN:
            yield "", f"and {plural(self.different - _MISMATCHES_SHOWN, 'more episode')}"

    def __str__(self) -> str:
        return aligned(self.rows())


async def replay_run(
    run: RunLike,
    *,
    env: Environment | EnvFactory,
    force: bool = False,
    limits: Limits | None = None,
    sandbox: SandboxOptions | str | None = None,
) -> Replay:
    """Replays each episode's actions in a new environment, up to the first step that differs.

    No policy or scorer is called, and nothing is written.

    Args:
        run: A run directory, or the `RunResult` of a run that has one.
        env: The environment to check, or its factory.
        force: Whether to replay even if the environment is not `replayable`, repeating its side effects.
        limits: How much runs at once, and the deadlines. By default `Limits()`, with room for one group.
        sandbox: How sandboxes are made, as for a run.

    Returns:
        The counts of identical and different episodes, and where they differ.

    Raises:
        ConfigError: `run` is not a run directory or is empty, or the environment is not `replayable`.

    Example:
        ```python
        from actors import load_environment, replay_run, run_episodes

        sokoban = await load_environment("sokoban")
        await run_episodes(env=sokoban, policy="random", max_tasks=5, out="runs/recorded")
        replay = await replay_run("runs/recorded", env=sokoban)
        assert replay.identical == 5
        ```
    """
    source, replay = SourceRun(run), Replay()
    env = replace(Environment.of(env), scorer=None, group_scorer=None)
    refuse_simulated_user(source)
    refuse_side_effects(env, force=force)
    async with (
        recorded_tasks(source, _replay_origin) as tasks,
        Runtime(limits or source.limits()) as runtime,
        runtime.stream(
            tasks, env=env, policy=_stop_policy, samples=source.settings["samples"], sandbox=sandbox
        ) as episodes,
    ):
        async for replayed in episodes:
            recorded = tasks.episode(replayed.task_id, replayed.sample)
            assert recorded is not None
            replay.steps += sum(step.invalid is None for step in replayed.steps)
            # One whose final grading failed ends in the same way again.
            failures = {each.error and (each.error.stage, each.error.type) for each in (recorded, replayed)}
            if replayed.error is None or (len(failures) == 1 and len(replayed.steps) == len(recorded.steps)):
                replay.identical += 1
            else:
                replay.different += 1
                mismatch = _mismatch(recorded, replayed, replayed.error)
                replay.mismatches = heapq.nsmallest(MAX_MISMATCHES, [*replay.mismatches, mismatch])
    replay.skipped = tasks.episodes - replay.identical - replay.different
    replay.warnings = [f"The run {gap}." for gap in source.missing_data()]
    return replay


def _replay_origin(episode: Episode) -> Episode | None:
    """Marks all of an episode's steps for the engine to replay. None if nothing was recorded."""
    if not was_reset(episode):
        return None
    return replace(episode, lineage=Lineage("replay", None, episode.sample, len(episode.steps)))


def _mismatch(recorded: Episode, replayed: Episode, error: Failure) -> Mismatch:
    step = len(replayed.steps) + 1 if replayed.initial == recorded.initial and recorded.steps else 0
    what = error.message
    if error.type != Diverged.__name__:
        what = f"at {f'step {step}' if step else 'the reset'}, it failed with {error.type}: {what}"
    return Mismatch(recorded.task_index, recorded.sample, recorded.task_id, step, what)


async def _stop_policy(turn: Turn) -> Decision:
    """Ends an episode that is still going after its last recorded step."""
    return Decision(stop="replayed")
