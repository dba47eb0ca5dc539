"""The chat formats: `sft` rows, from a run or from an environment's targets, and `preference` rows."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from actors.envs.datasets.cells import json_in
from actors.hooks.threads import run_in_thread
from actors.runs.token_rows import why_unfinished
from actors.training.exchanges import Exchange, ExchangeBuilder, RebuildError
from actors.training.filters import (
    INHERITED,
    EpisodeFilter,
    scored_groups,
    warn_of_several_models,
    why_bad_call,
    why_masked,
    why_not_imitated,
)
from actors.training.report import ExportReport
from protocol.chat import Message
from protocol.errors import ConfigError, explain
from protocol.interfaces import Environment
from protocol.records import Episode, Task

Row = dict[str, Any]

WEIGHTS_WARNING = (
    'Some assistant messages are only context, and have "weight": 0. '
    "For a trainer that ignores weights, as TRL does, pass --per-turn."
)


@dataclass(slots=True)
class Conversation:
    """Consecutive turns that share one list of messages."""

    messages: list[Message]
    tools: Any = None
    trainable: list[int] = field(default_factory=list)
    """The indexes of the messages to train on."""

    def rows(self, report: ExportReport, *, per_turn: bool) -> Iterator[Row]:
        """Yields one `messages` row or, with `per_turn`, a prompt and completion for each reply."""
        messages, tools = self.messages, {"tools": self.tools} if self.tools else {}
        if per_turn:
            yield from (
                {"prompt": messages[:at], "completion": [messages[at]], **tools} for at in self.trainable
            )
            return
        replies = {at for at, message in enumerate(messages) if message["role"] == "assistant"}
        if replies != set(self.trainable):
            report.warn(WEIGHTS_WARNING)
            messages = [
                {**message, "weight": int(at in self.trainable)} if at in replies else message
                for at, message in enumerate(messages)
            ]
        yield {"messages": messages, **tools}


def conversations(exchanges: Iterable[Exchange]) -> list[Conversation]:
    """Adds each turn to the conversation that its request extends, or else starts another."""
    found: list[Conversation] = []
    for exchange in exchanges:
        extended = (
            each
            for each in reversed(found)
            if each.messages == exchange.messages[: len(each.messages)] and each.tools == exchange.tools
        )
        if (last := next(extended, None)) is None:
            found.append(last := Conversation([], exchange.tools))
        last.messages = [*exchange.messages, exchange.reply]
        last.trainable.append(len(exchange.messages))
    return found


async def sft_rows(
    episodes: Iterable[Episode],
    builder: ExchangeBuilder,
    episode_filter: EpisodeFilter,
    report: ExportReport,
    *,
    per_turn: bool,
) -> AsyncIterator[Row]:
    """Yields the `sft` rows of the episodes that pass the filter."""
    for episode in episodes:
        if why := why_unfinished(episode) or episode_filter.why_rejected(episode):
            report.leave_out("episode", why)
            continue
        try:
            built = await builder.build(episode)
        except RebuildError as error:
            report.leave_out("episode", str(error))
            continue
        turns = [turn for turn in built if not why_not_imitated(turn.step, turn.call)]
        bad_calls = [why_bad_call(turn.reply, turn.tools) for turn in turns]
        for why in filter(None, [*_why_left_out(episode, built), *bad_calls]):
            report.leave_out("step", why)
        warn_of_several_models(episode, report)
        examples = [turn for turn, why in zip(turns, bad_calls, strict=True) if not why]
        if not examples:
            report.leave_out("episode", "no step to learn from")
        elif episode.success is False:
            report.warn("Episodes that did not succeed are among the examples; --successful leaves them out.")
        for conversation in conversations(examples):
            for row in conversation.rows(report, per_turn=per_turn):
                yield row


def _why_left_out(episode: Episode, exchanges: Sequence[Exchange]) -> Iterator[str | None]:
    """For each traced call, and for each step that has none."""
    traced = [each for each in exchanges if each.call is not None]
    yield from (why_not_imitated(each.step, each.call) for each in traced)
    with_calls = {id(each.step) for each in traced}
    yield from (why_not_imitated(step) for step in episode.steps if id(step) not in with_calls)


async def preference_rows(
    episodes: Iterable[Episode],
    builder: ExchangeBuilder,
    episode_filter: EpisodeFilter,
    report: ExportReport,
) -> AsyncIterator[Row]:
    """Pairs each task's best episode with its worst. Only the best has to pass the filter."""
    for group in scored_groups(episodes, report):
        candidates = []
        for episode, reward in group:
            try:
                candidates.append((reward, episode, await _single_conversation(episode, builder)))
            except RebuildError as error:
                report.leave_out("episode", str(error))
        if len(candidates) < 2:
            report.leave_out("task", "fewer than two usable episodes; play more --samples")
            continue
        (high, best, chosen), (low, _, rejected) = (
            pick(candidates, key=lambda candidate: candidate[0]) for pick in (max, min)
        )
        split = _divergence_index(chosen.messages, rejected.messages)
        if high == low:
            report.leave_out("task", "its rewards are all the same")
        elif why := episode_filter.why_rejected(best):
            report.leave_out("task", f"its best episode: {why}")
        elif split is None or chosen.tools != rejected.tools:
            report.leave_out("task", "its episodes do not part at a reply to the same prompt")
        elif why := next(filter(None, map(why_bad_call, chosen.messages[split:])), None):
            report.leave_out("task", f"its best episode: {why}")  # The message is not what the model wrote.
        else:
            yield {
                "prompt": chosen.messages[:split],
                "chosen": chosen.messages[split:],
                "rejected": rejected.messages[split:],
                **({"tools": chosen.tools} if chosen.tools else {}),
                "task_id": best.task_id,
                "chosen_reward": high,
                "rejected_reward": low,
            }


async def _single_conversation(episode: Episode, builder: ExchangeBuilder) -> Conversation:
    """An episode as one conversation. Raises RebuildError if it cannot be in a preference pair.

    A pair has no loss mask, so every step must be the policy's own.
    """
    for why in map(why_masked, episode.steps):
        if why not in (None, INHERITED):  # Branches share inherited steps, which go in the prompt.
            raise RebuildError(f"a step was {why}")
    found = conversations(await builder.build(episode))
    if len(found) != 1:
        raise RebuildError("the model did not see it as one conversation" if found else "no valid step")
    return found[0]


def _divergence_index(first: Sequence[Message], second: Sequence[Message]) -> int | None:
    """The index at which two conversations first differ, or None unless both have a reply there."""
    for at, (one, other) in enumerate(zip(first, second, strict=False)):
        if _without_ids(one) != _without_ids(other):
            return at if one["role"] == other["role"] == "assistant" else None
    return None


def _without_ids(message: Message) -> Any:
    """A message without its tool call ids, which servers choose at random, for comparison."""
    return (
        message["role"],
        message.get("content"),
        [call["function"] for call in message.get("tool_calls", ())],
    )


async def target_rows(
    env: Environment, max_tasks: int | None, report: ExportReport, *, per_turn: bool
) -> AsyncIterator[Row]:
    """Yields `sft` rows from the environment's `demonstration` of each task. Nothing is played."""
    if env.demonstration is None or env.tasks is None:
        raise ConfigError(
            f"{env.name or 'the environment'} has no targets of its own; "
            "play it with an expert (episodes run), and export that run"
        )
    tools = list(env.prompt.tools) if env.prompt else None
    left = max_tasks or env.default_tasks
    async for task in env.tasks if isinstance(env.tasks, AsyncIterable) else _as_async_iterator(env.tasks):
        try:
            prompt, target = await run_in_thread(env.demonstration, task)
        except Exception as error:
            raise ConfigError(f"task {task.id!r} gave no demonstration: {explain(error)}") from error
        trainable = [
            at
            for at, message in enumerate(target, len(prompt))
            if message["role"] == "assistant" and (message.get("content") or message.get("tool_calls"))
        ]
        if trainable:
            conversation = Conversation([*prompt, *target], tools or _own_tools(task), trainable)
            for row in conversation.rows(report, per_turn=per_turn):
                yield row
        else:
            report.leave_out("task", "no target")
        if left is not None and (left := left - 1) == 0:
            return


def _own_tools(task: Task) -> list[Any] | None:
    """The tools that a row of chat data describes beside its messages, as a list or as JSON text."""
    tools = task.metadata.get("tools")
    tools = json_in(tools) if isinstance(tools, str) else tools
    return tools if isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools) else None


async def _as_async_iterator(tasks: Iterable[Task]) -> AsyncIterator[Task]:
    for task in tasks:
        yield task
