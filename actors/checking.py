"""Checking a user's environment by playing it: its contract, its records and its determinism."""

from collections.abc import AsyncIterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from random import Random
from typing import Any, Literal

from actors.engine.limits import Limits
from actors.engine.runtime import run_episodes
from protocol.chat import is_messages
from protocol.errors import RunStopped
from protocol.interfaces import Decision, EnvFactory, Environment, Policy, Tasks, Turn
from protocol.plain import as_text
from protocol.records import Episode, Task

CHECKED_TASKS = 3
CHECKED_TURNS = 50
_COMPARED = ("action", "observation", "reward", "terminated", "truncated", "info", "invalid")


@dataclass(frozen=True, slots=True)
class Finding:
    """The outcome of one check. A check that could not be made is `skipped`, never `passed`."""

    check: str
    outcome: Literal["passed", "failed", "skipped"]
    detail: str


async def check_environment(
    env: Environment | EnvFactory, tasks: Tasks | None = None, *, policy: Policy | str | None = None
) -> list[Finding]:
    """Plays the first few tasks one at a time, then all at once with the same seeds, and compares.

    Without `policy` it plays the `random` baseline or the first, or else actions made up to fit the prompt.
    """
    env = Environment.of(env)
    chosen = await _first_tasks(tasks if tasks is not None else env.tasks)
    if not chosen:
        return [Finding("tasks", "failed", "there are no tasks; give the environment at least one")]
    if policy is None:
        policy = "random" if "random" in env.baselines else next(iter(env.baselines), _improvise)

    async def play(at_once: int) -> Sequence[Episode]:
        limits = Limits(episodes=at_once)
        return (
            await run_episodes(chosen, env=env, policy=policy, limits=limits, max_turns=CHECKED_TURNS)
        ).episodes

    try:
        first = await play(1)
        findings = list(_contract(first))
        if any(episode.error for episode in first):
            return [*findings, Finding("determinism", "skipped", "mend the failure above first")]
        return [*findings, _determinism(first, await play(CHECKED_TASKS))]
    except RunStopped as stopped:
        return [Finding("contract", "failed", str(stopped))]


async def _first_tasks(tasks: Tasks | None) -> list[Task]:
    if tasks is None:
        return [Task(str(number), number) for number in range(CHECKED_TASKS)]
    if not isinstance(tasks, AsyncIterable):
        return list(islice(tasks, CHECKED_TASKS))
    source, chosen = aiter(tasks), list[Task]()
    while len(chosen) < CHECKED_TASKS and (task := await anext(source, None)) is not None:
        chosen.append(task)
    return chosen


def _contract(episodes: Sequence[Episode]) -> Iterator[Finding]:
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

    if steps := sum(step.invalid is None for episode in episodes for step in episode.steps):
        yield Finding(
            "contract", "passed", f"{len(episodes)} episodes and {steps} steps were played and scored"
        )
    else:
        yield Finding(
            "contract", "skipped", "reset() works, but no step was played; name a policy (--policy)"
        )
    yield Finding("records", "passed", "every observation and action that came up can be recorded")
    troubles = (note for episode in episodes for note in episode.notes if "did not close" in note)
    if trouble := next(troubles, None):
        yield Finding("closing", "failed", trouble)


def _determinism(first: Sequence[Episode], second: Sequence[Episode]) -> Finding:
    for one, other in zip(first, second, strict=True):
        for (what, before), (_, after) in zip_longest(_facts(one), _facts(other), fillvalue=("length", None)):
            if before == after:
                continue
            if what.startswith("the action"):
                return Finding(
                    "determinism", "skipped", "the policy varies; name one that uses only turn.rng"
                )
            return Finding(
                "determinism",
                "failed",
                f"task {one.task_id}: {what} was {as_text(before)!r:.120}, then {as_text(after)!r:.120}; "
                "draw randomness from random.Random(task.seed), and share no state between episodes",
            )
    return Finding("determinism", "passed", "the same seeds gave the same episodes, alone and side by side")


def _facts(episode: Episode) -> Iterator[tuple[str, Any]]:
    yield "the failure", episode.error and episode.error.message
    yield "the first observation", episode.initial
    for number, step in enumerate(episode.steps, 1):
        for name in _COMPARED:
            yield f"the {name} of step {number}", getattr(step, name)
    yield "the episode's reward", episode.reward


async def _improvise(turn: Turn) -> Any:
    prompt = turn.prompt
    if prompt is None or prompt.schema is None:
        if prompt is None and turn.initial and is_messages(turn.initial):
            return {"role": "assistant", "content": "I do not know."}
        return Decision(stop="no_policy")
    is_model = hasattr(prompt.schema, "model_json_schema")
    schema = prompt.schema.model_json_schema() if is_model else prompt.schema
    if prompt.show is not None:
        prompt.show(turn.observation)
    try:
        arguments = _example(schema, schema, turn.rng)
        arguments = prompt.schema.model_validate(arguments) if is_model else arguments
        return arguments if prompt.read is None else prompt.read(arguments)
    except ValueError as error:
        return Decision(invalid=str(error))


def _example(schema: dict[str, Any], root: dict[str, Any], rng: Random) -> Any:
    if "$ref" in schema:
        return _example(root["$defs"][schema["$ref"].rpartition("/")[2]], root, rng)
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return _example(rng.choice(options), root, rng)
    if "enum" in schema or "const" in schema:
        return rng.choice(schema.get("enum") or [schema["const"]])
    match schema.get("type"):
        case "object":
            return {key: _example(schema["properties"][key], root, rng) for key in schema.get("required", ())}
        case "array":
            return [_example(schema.get("items", {}), root, rng) for _ in range(schema.get("minItems") or 1)]
        case "integer" | "number":
            least = int(schema.get("minimum", min(1, schema.get("maximum", 1))))
            return rng.randint(least, int(schema.get("maximum", least + 9)))
        case "boolean":
            return rng.random() < 0.5
    return "text"
