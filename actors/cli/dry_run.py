"""`episodes run --dry-run`: what a run would ask, how often, and roughly at what cost."""

import json
from collections.abc import AsyncIterable, Mapping, Sequence, Sized
from dataclasses import asdict, dataclass, fields, replace
from itertools import islice
from typing import Any

from actors.cli.capture import Captured, CapturingModel
from actors.cli.image_names import with_image_names
from actors.cli.options.model import ModelOptions, choose_policy
from actors.cli.terminal import echo, print_json
from actors.engine.config import RunOptions
from actors.engine.limits import Limits
from actors.engine.runtime import run_episodes
from actors.hooks.wrapper import InnerPolicy, Wrapper, sandbox_specs
from actors.runs.prices import Price, set_cost
from actors.runs.summary import plural
from protocol.chat import Usage
from protocol.errors import ActorsError, require_count
from protocol.images import estimate_tokens
from protocol.interfaces import Decision, Environment, Model, Policy, Tasks, Turn, ValidatedTasks
from protocol.json_data import dumps, to_json_data
from protocol.records import DRY_RUN, Episode, Task
from protocol.sandboxes import SandboxOptions, as_sandbox_options

SHOWN = 3
MEASURED = 20
"""How many of the first tasks are started, to measure their requests."""
ASSUMED_OUTPUT_TOKENS = 500
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


@dataclass(frozen=True, slots=True)
class FirstRequest:
    task_id: str
    target: Any
    request: dict[str, Any] | None
    """None if the policy asks no model."""
    observation: Any


@dataclass(frozen=True, slots=True)
class Preview:
    first: list[FirstRequest]
    tasks: int | None
    episodes: int | None
    input_tokens: int | None = None
    """For each episode's first request, on average."""
    output_tokens: int | None = None
    """The limit on each reply, or else a guess."""
    cost: float | None = None
    """Of every episode's first request and reply."""
    cost_is_estimate: bool = False
    by_agent: bool = False


@dataclass(frozen=True, kw_only=True)
class _CapturingOptions(ModelOptions):
    def make_model(self) -> Model | None:
        model = super().make_model()
        return model and CapturingModel(model)


class _FirstTurnOnly(Wrapper):
    """Ends each episode at its first turn, and keeps what the policy would have asked its model."""

    def __init__(self, policy: Policy | None) -> None:
        super().__init__(*filter(None, [policy]))
        self._policy = policy and InnerPolicy(policy)
        self.captured: list[Captured | None] = []

    async def __call__(self, turn: Turn) -> Decision:
        try:
            if self._policy:
                await self._policy.decide(turn)
        except Captured as captured:
            self.captured.append(captured)
        else:
            self.captured.append(None)
        return Decision(stop=DRY_RUN)


async def preview(env: Environment, policy: str | None, model: ModelOptions, options: RunOptions) -> Preview:
    """Validates the tasks as a run would, and starts the first few. No policy but the model's is called."""
    samples, most = options["samples"], options["max_tasks"]
    require_count("samples (-k)", samples, least=1)
    if most is not None:
        require_count("max_tasks (-n)", most, least=1)
    most, tasks = most or env.default_tasks, env.tasks or ()
    capturing = _CapturingOptions(**{each.name: getattr(model, each.name) for each in fields(model)})
    if policy or model != ModelOptions():
        choose_policy(env, policy, model)  # It refuses what a run would.
    asking = replace(capturing, fallback=None, fallback_if_fatal=False)
    asks_model = model.model and not model.has_agent  # An agent is not started, as it may have side effects.
    player = _FirstTurnOnly(choose_policy(env, policy, asking)[1] if asks_model else None)

    count = most
    if isinstance(tasks, ValidatedTasks):
        count = await tasks.validate_tasks(most, env.scorer)
    elif isinstance(tasks, Sized):
        count = min(len(tasks), most or len(tasks))
    await _require_scorers_sandboxes(env, options)
    result = await run_episodes(
        await _first_tasks(tasks, min(count or MEASURED, SHOWN if env.sandbox else MEASURED)),
        env=replace(env, scorer=None, group_scorer=None),
        policy=player,
        seed=options["seed"],
        sandbox=options.get("sandbox"),
        limits=Limits(episodes=1),  # One at a time, so that the requests come in the tasks' order.
    )
    _raise_any_failure(result.episodes)
    first = [
        FirstRequest(
            episode.task_id, episode.task.target, captured.request if captured else None, episode.initial
        )
        for episode, captured in zip(result.episodes, player.captured, strict=True)
    ]
    seen = Preview(first[:SHOWN], count, count and count * samples, by_agent=model.has_agent)
    captured = [each for each in player.captured if each]
    return _with_cost(seen, captured, options["prices"] or {}) if captured else seen


def print_preview(seen: Preview, *, as_json: bool) -> None:
    named = (FirstRequest(**with_image_names(asdict(each))) for each in seen.first)
    seen = replace(seen, first=list(named))
    if as_json:
        print_json(asdict(seen))
        return
    for each in seen.first:
        what, value = ("request", each.request) if each.request else ("observation", each.observation)
        echo(f"Task {each.task_id}, first {what}:")
        echo(json.dumps(to_json_data(value, f"the {what}"), indent=2, ensure_ascii=False))
        echo(f"Target: {'none' if each.target is None else dumps(each.target).decode()}\n")
    if seen.episodes is None or seen.tasks is None:
        echo("The number of episodes is not known in advance; set it with -n")
    else:
        echo(f"{plural(seen.episodes, 'episode')} of {plural(seen.tasks, 'task')}")
    if seen.by_agent:
        echo("An agent makes its own requests, so they and their cost cannot be shown; try it with -n 1")
    elif seen.input_tokens is None:
        echo("Add --model to see the requests and a rough cost")
    else:
        echo(
            f"About {seen.input_tokens:,} tokens in each first request, "
            f"and {seen.output_tokens:,} assumed in each reply"
        )
        if seen.cost is not None:
            unit = " US dollars at the list price" if seen.cost_is_estimate else ""
            cost = f"{seen.cost:,.4f}{unit}"
            echo(f"Rough cost: {cost}, for one call an episode; later turns and a judge are extra")
        elif seen.episodes is not None:
            echo("For a rough cost, add --price IN,OUT")
    echo("This was a dry run: no model was called, and nothing was recorded")


async def _require_scorers_sandboxes(env: Environment, options: RunOptions) -> None:
    """The first turns are played with no scorer, so the engine does not check these."""
    if specs := sandbox_specs([env.scorer, env.group_scorer]):
        from actors.sandboxes.opening import Backends

        await Backends().prepare_run(as_sandbox_options(options.get("sandbox")) or SandboxOptions(), specs)


async def _first_tasks(tasks: Tasks, count: int) -> list[Task]:
    if not isinstance(tasks, AsyncIterable):
        return list(islice(tasks, count))
    first, iterator = list[Task](), aiter(tasks)
    while len(first) < count and (task := await anext(iterator, None)) is not None:
        first.append(task)
    return first


def _raise_any_failure(episodes: Sequence[Episode]) -> None:
    for episode in episodes:
        if error := episode.error:
            raise ActorsError(f"task {episode.task_id} failed in the {error.stage} stage: {error.message}")


def _with_cost(seen: Preview, captured: list[Captured], prices: Mapping[str, Price]) -> Preview:
    given = captured[0].settings  # Not the request, whose limit may be a default far above any reply.
    input_tokens = sum(estimate_tokens(dumps(each.request)) for each in captured) // len(captured)
    output_tokens = next((given[name] for name in _OUTPUT_LIMITS if given.get(name)), ASSUMED_OUTPUT_TOKENS)
    set_cost(call := replace(captured[0].call, usage=Usage(input_tokens, output_tokens)), prices)
    cost = seen.episodes * call.cost if call.cost is not None and seen.episodes else None
    return replace(
        seen,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cost=cost,
        cost_is_estimate=call.cost_is_estimate,
    )
