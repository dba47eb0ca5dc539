"""Checking a user's environment by playing it: its contract, its records and its determinism."""

from collections.abc import AsyncIterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from random import Random
from typing import Any, Literal

import anyio
import anyio.to_thread

from actors.engine.config import find_baseline
from actors.engine.limits import Limits
from actors.engine.runtime import run_episodes
from actors.hooks.calling import as_async
from actors.hooks.wrapper import Wrapper
from actors.runs.summary import plural
from actors.usercode.importing import describe_error
from protocol.chat import is_messages
from protocol.errors import RunStopped
from protocol.interfaces import (
    Decision,
    EnvFactory,
    Environment,
    Policy,
    Prompt,
    Tasks,
    Turn,
    ValidatedTasks,
    action_json_schema,
)
from protocol.json_data import as_text
from protocol.records import Episode, Task
from protocol.sandboxes import SandboxOptions

CHECKED_TASKS = 3
CHECKED_TURNS = 50
_COMPARED_FIELDS = ("invalid", "observation", "reward", "terminated", "truncated", "info")
_BARRIER_SECONDS = 10.0
_PLACEHOLDER_TEXT = "I do not know."
_REPEAT_CHECKS = {
    "determinism": (
        "the same seeds gave the same episodes",
        "draw randomness from random.Random(task.seed), and keep nothing from one episode to the next",
    ),
    "isolation": (
        "episodes played side by side were the same as alone",
        "episodes share state; keep it on self, not in a class, a module or the global random generator",
    ),
}


@dataclass(frozen=True, slots=True)
class Finding:
    """The result of one of `check_environment`'s checks."""

    check: str
    """Which check: `contract`, `records`, `determinism`, `isolation`, `tasks`, `closing`, `group scorer`,
    `oracle` or `nothing`."""
    outcome: Literal["passed", "failed", "skipped"]
    """How it went. A check that could not run is `skipped`, never `passed`."""
    detail: str
    """What was verified, or else what went wrong and how to fix it."""


async def check_environment(
    env: Environment | EnvFactory,
    tasks: Tasks | None = None,
    *,
    policy: Policy | str | None = None,
    sandbox: SandboxOptions | str | None = None,
) -> list[Finding]:
    """Checks that an environment keeps its contract, can be recorded, and is deterministic.

    It plays the first 3 tasks for up to 50 steps each: one at a time, then again, then concurrently. The
    three sets of episodes must match. A fault in the environment is a failed finding, not an exception.

    If it has the baselines `oracle` and `nothing`, as `harbor:` tasks do, and no `policy` is named, those
    play every task instead. The first must win each, and the second none.

    Args:
        env: An `Environment`, or a class or function that takes a `Task` and returns an `Env`.
        tasks: The tasks to draw from. By default the environment's own, or else numbered ones.
        policy: A `Policy`, or the name of a baseline. By default the `random` baseline, or else the first
            baseline, or else random actions that fit the environment's `Prompt`.
        sandbox: How sandboxes are made, as for a run.

    Returns:
        A finding for each check.

    Raises:
        ConfigError: `policy` names no baseline of the environment, or there is no sandbox for it.

    Example:
        ```python
        from actors import check_environment, load_environment

        for finding in await check_environment(await load_environment("sokoban")):
            assert finding.outcome == "passed", finding.detail
        ```
    """
    env = Environment.of(env)
    tasks = tasks if tasks is not None else env.tasks
    try:
        if isinstance(tasks, ValidatedTasks):
            await tasks.validate_tasks(None, env.scorer)
        chosen = await _first_tasks(tasks)
    except Exception as error:
        return [Finding("tasks", "failed", f"drawing a task failed: {describe_error(error)}")]
    if not chosen:
        return [Finding("tasks", "failed", "there are no tasks; give the environment at least one")]
    if policy is None and env.baselines.keys() >= {"oracle", "nothing"}:
        return await _check_solutions(replace(env, tasks=tasks), sandbox)
    if policy is None:
        policy = "random" if "random" in env.baselines else next(iter(env.baselines), _placeholder_policy)
    policy = find_baseline(env, policy) if isinstance(policy, str) else policy
    try:
        findings = await _play_and_compare(
            replace(env, tasks=chosen, default_tasks=None, group_scorer=None), policy, sandbox
        )
    except RunStopped as stopped:
        findings = [Finding("contract", "failed", str(stopped))]
    if env.group_scorer is not None:
        findings.append(Finding("group scorer", "skipped", "it needs whole groups; try a short run with -k"))
    return findings


async def _check_solutions(env: Environment, sandbox: SandboxOptions | str | None) -> list[Finding]:
    findings: list[Finding] = []
    for name, must_win, passed in (("oracle", True, "won"), ("nothing", False, "won none of")):
        try:
            episodes = (await run_episodes(env=env, policy=name, sandbox=sandbox)).episodes
        except RunStopped as stopped:
            return [*findings, Finding(name, "failed", str(stopped))]
        faults = [_solution_fault(each) for each in episodes if each.error or bool(each.success) != must_win]
        findings += [Finding(name, "failed", fault) for fault in faults]
        if not faults:
            findings.append(Finding(name, "passed", f"it {passed} {plural(len(episodes), 'task')}"))
    return findings


def _solution_fault(episode: Episode) -> str:
    if episode.error:
        what = f"failed in the {episode.error.stage} stage: {episode.error.message}"
    elif episode.success:
        what = "is won by doing nothing; make its tests stricter"
    else:
        output = " ".join((episode.explanation or "").split())[-300:]
        what = f"gives its own solution {episode.reward}" + (
            f"; the tests' output ends: {output}" * bool(output)
        )
    return "; ".join([f"task {episode.task_id} {what}", *episode.notes])


async def _play_and_compare(
    env: Environment, policy: Policy, sandbox: SandboxOptions | str | None
) -> list[Finding]:
    async def play(player: Policy, concurrency: int = 1, samples: int = 1) -> list[Episode]:
        limits = Limits(episodes=concurrency)
        result = await run_episodes(
            env=env, policy=player, limits=limits, samples=samples, max_turns=CHECKED_TURNS, sandbox=sandbox
        )
        return [episode for episode in result.episodes if episode.sample == 0]

    first = await play(policy)
    findings = list(_contract_findings(first))
    if any(episode.error for episode in first):
        return [*findings, *(Finding(check, "skipped", "fix the failure first") for check in _REPEAT_CHECKS)]
    findings.append(_compare("determinism", first, await play(policy)))
    if findings[-1].outcome != "passed":
        return [*findings, Finding("isolation", "skipped", "it needs determinism to pass first")]
    count = 2 * len(first)  # Two samples each, so that even a single task has concurrent episodes.
    return [
        *findings,
        _compare("isolation", first, await play(_BarrierPolicy(policy, count), count, samples=2)),
    ]


class _BarrierPolicy(Wrapper):
    """Delays each first action until every episode has been reset, so that even quick episodes overlap."""

    def __init__(self, policy: Policy, count: int) -> None:
        super().__init__(policy)
        self._policy = as_async(policy)
        self._missing = count
        self._all_reset = anyio.Event()

    async def __call__(self, turn: Turn) -> Any:
        if not turn.history:
            self._missing -= 1
            if not self._missing:
                self._all_reset.set()
            with anyio.move_on_after(_BARRIER_SECONDS):
                await self._all_reset.wait()
        return await self._policy(turn)


async def _first_tasks(tasks: Tasks | None) -> list[Task]:
    if tasks is None:
        return [Task(str(number), number) for number in range(CHECKED_TASKS)]
    if not isinstance(tasks, AsyncIterable):
        return list(islice(tasks, CHECKED_TASKS))
    source, chosen = aiter(tasks), list[Task]()
    while len(chosen) < CHECKED_TASKS and (task := await anext(source, None)) is not None:
        chosen.append(task)
    return chosen


def _contract_findings(episodes: Sequence[Episode]) -> Iterator[Finding]:
    for episode in episodes:
        if error := episode.error:
            lines = [line.strip() for line in error.traceback.splitlines() if line.startswith("  File ")]
            where = f" ({lines[-1]})" if lines else ""
            yield Finding(
                "records" if "cannot be recorded" in error.message else "contract",
                "failed",
                f"task {episode.task_id}, {error.stage} stage, after {len(episode.steps)} steps: "
                f"{error.type}: {error.message}{where}",
            )
            return

    if steps := _steps_played(episodes):
        played = f"{plural(len(episodes), 'episode')} and {plural(steps, 'step')}"
        yield Finding("contract", "passed", f"{played} were played and scored")
        yield Finding("records", "passed", "every observation and action that came up can be recorded")
    else:
        yield Finding(
            "contract", "skipped", "reset() works, but no step was played; name a policy (--policy)"
        )
        yield Finding("records", "skipped", "first observations can be recorded, but no step was played")
    close_errors = (note for episode in episodes for note in episode.notes if "did not close" in note)
    if close_error := next(close_errors, None):
        yield Finding("closing", "failed", close_error)


def _steps_played(episodes: Sequence[Episode]) -> int:
    return sum(step.invalid is None for episode in episodes for step in episode.steps)


def _compare(check: str, first: Sequence[Episode], second: Sequence[Episode]) -> Finding:
    passed_detail, remedy = _REPEAT_CHECKS[check]
    skip_reason = None if _steps_played(first) else "first observations repeat, but no step was played"
    for one, other in zip(first, second, strict=True):
        for (what, before), (_, after) in zip_longest(
            _compared_values(one), _compared_values(other), fillvalue=("length", None)
        ):
            if before == after:
                continue
            if what.startswith("the action"):
                skip_reason = "the policy varies; name one that uses only turn.rng (--policy)"
                break
            change = f"{what} was {as_text(before)!r:.120}, then {as_text(after)!r:.120}"
            return Finding(check, "failed", f"task {one.task_id}: {change}; {remedy}")
    return Finding(check, "skipped", skip_reason) if skip_reason else Finding(check, "passed", passed_detail)


def _compared_values(episode: Episode) -> Iterator[tuple[str, Any]]:
    """Yields each value of an episode that must repeat, with its name for an error message."""
    yield "the failure", episode.error and episode.error.message
    yield "the first observation", episode.initial
    for number, step in enumerate(episode.steps, 1):
        yield f"the action of step {number}", step.action if step.invalid is None else step.proposed
        for name in _COMPARED_FIELDS:
            yield f"`{name}` of step {number}", getattr(step, name)
    yield "the episode's reward", episode.reward


async def _placeholder_policy(turn: Turn) -> Any:
    """Plays random actions that fit the prompt, for an environment that has no baseline."""
    prompt = turn.prompt
    if prompt is None or prompt.tools:  # Random calls to real tools could do real harm.
        if turn.initial and is_messages(turn.initial):
            return {"role": "assistant", "content": _PLACEHOLDER_TEXT}
        return Decision(stop="no_policy")
    if prompt.show is not None:
        prompt.show(turn.observation)
    try:
        arguments = _random_arguments(prompt, turn.rng)
        return arguments if prompt.read is None else prompt.read(arguments)
    except ValueError as error:
        return Decision(invalid=str(error))


def _random_arguments(prompt: Prompt, rng: Random) -> Any:
    if (schema := action_json_schema(prompt)) is None:
        return _PLACEHOLDER_TEXT
    arguments = _random_value(schema, schema, rng)
    return prompt.schema.model_validate(arguments) if hasattr(prompt.schema, "model_validate") else arguments


def _random_value(schema: dict[str, Any], root: dict[str, Any], rng: Random) -> Any:
    """A random value that fits `schema`. References are resolved in `root`."""
    if "$ref" in schema:
        return _random_value(root["$defs"][schema["$ref"].rpartition("/")[2]], root, rng)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return _random_value(rng.choice(options), root, rng)
    if "enum" in schema or "const" in schema:
        return rng.choice(schema.get("enum") or [schema["const"]])
    match schema.get("type"):
        case "object":
            parts = schema.get("properties", {})
            return {key: _random_value(parts.get(key, {}), root, rng) for key in schema.get("required", ())}
        case "array":
            return [
                _random_value(schema.get("items", {}), root, rng) for _ in range(schema.get("minItems") or 1)
            ]
        case "integer" | "number":
            least = int(schema.get("minimum", min(1, schema.get("maximum", 1))))
            return rng.randint(least, int(schema.get("maximum", least + 9)))
        case "boolean":
            return rng.random() < 0.5
    return "text"
