"""Rows of chat messages: examples to imitate, and pairs to prefer between."""

from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from actors.training.exchanges import Exchange, Exchanges, NotRebuilt
from actors.training.report import ExportReport
from actors.training.selection import INHERITED, Wanted, scored_groups, why_broken, why_masked, why_no_example
from protocol.chat import Message
from protocol.records import Episode

Row = dict[str, Any]

HAS_WEIGHTS = (
    'Some assistant messages are only context, and have "weight": 0. '
    "For a trainer that ignores weights, as TRL does, pass --per-turn."
)


@dataclass(slots=True)
class Conversation:
    messages: list[Message]
    tools: Any = None
    learnt: list[int] = field(default_factory=list)
    """The positions of the messages to learn."""

    def rows(self, report: ExportReport, *, per_turn: bool) -> Iterator[Row]:
        messages, tools = self.messages, {"tools": self.tools} if self.tools else {}
        if per_turn:
            yield from (
                {"prompt": messages[:at], "completion": [messages[at]], **tools} for at in self.learnt
            )
            return
        replies = {at for at, message in enumerate(messages) if message["role"] == "assistant"}
        if replies != set(self.learnt):
            report.warn(HAS_WEIGHTS)
            messages = [
                {**message, "weight": int(at in self.learnt)} if at in replies else message
                for at, message in enumerate(messages)
            ]
        yield {"messages": messages, **tools}


def conversations(exchanges: Iterable[Exchange]) -> list[Conversation]:
    """Turns share a conversation only while each request begins with all that went before."""
    found: list[Conversation] = []
    for exchange in exchanges:
        last = found[-1] if found else None
        if (
            not last
            or last.tools != exchange.tools
            or last.messages != exchange.messages[: len(last.messages)]
        ):
            found.append(last := Conversation([], exchange.tools))
        last.messages = [*exchange.messages, exchange.reply]
        last.learnt.append(len(exchange.messages))
    return found


async def sft_rows(
    episodes: Iterable[Episode], exchanges: Exchanges, wanted: Wanted, report: ExportReport, *, per_turn: bool
) -> AsyncIterator[Row]:
    for episode in episodes:
        if why := why_broken(episode) or wanted.objection(episode):
            report.leave_out("episode", why)
            continue
        try:
            examples = [turn for turn in await exchanges.of(episode) if not why_no_example(turn.step)]
        except NotRebuilt as error:
            report.leave_out("episode", str(error))
            continue
        for why in filter(None, map(why_no_example, episode.steps)):
            report.leave_out("step", why)
        if not examples:
            report.leave_out("episode", "no step to learn from")
        elif episode.success is False:
            report.warn("Episodes that did not succeed are among the examples; --successful leaves them out.")
        for conversation in conversations(examples):
            for row in conversation.rows(report, per_turn=per_turn):
                yield row


async def preference_rows(
    episodes: Iterable[Episode], exchanges: Exchanges, wanted: Wanted, report: ExportReport
) -> AsyncIterator[Row]:
    """For each task, its best episode against its worst. Only the best has to pass the filter."""
    for group in scored_groups(episodes, report):
        plays = []
        for episode, reward in group:
            try:
                plays.append((reward, episode, await _whole(episode, exchanges)))
            except NotRebuilt as error:
                report.leave_out("episode", str(error))
        if len(plays) < 2:
            report.leave_out("task", "fewer than two usable episodes; play more --samples")
            continue
        (high, best, chosen), (low, _, rejected) = (
            pick(plays, key=lambda play: play[0]) for pick in (max, min)
        )
        fork = _parting(chosen.messages, rejected.messages)
        if high == low:
            report.leave_out("task", "its rewards are all the same")
        elif why := wanted.objection(best):
            report.leave_out("task", f"its best episode: {why}")
        elif fork is None or chosen.tools != rejected.tools:
            report.leave_out("task", "its episodes do not part at a reply to the same prompt")
        else:
            yield {
                "prompt": chosen.messages[:fork],
                "chosen": chosen.messages[fork:],
                "rejected": rejected.messages[fork:],
                **({"tools": chosen.tools} if chosen.tools else {}),
                "task_id": best.task_id,
                "chosen_reward": high,
                "rejected_reward": low,
            }


async def _whole(episode: Episode, exchanges: Exchanges) -> Conversation:
    """A pair has no mask, so all of an episode must be the policy's own, in one conversation."""
    for why in map(why_masked, episode.steps):
        if why not in (None, INHERITED):  # Branches share what they inherited, so that is in the prompt.
            raise NotRebuilt(f"a step was {why}")
    found = conversations(await exchanges.of(episode))
    if len(found) != 1:
        raise NotRebuilt("the model did not see it as one conversation" if found else "no valid step")
    return found[0]


def _parting(first: Sequence[Message], second: Sequence[Message]) -> int | None:
    """Where two conversations first differ, if that is in a reply."""
    for at, (one, other) in enumerate(zip(first, second, strict=False)):
        if _without_ids(one) != _without_ids(other):
            return at if one["role"] == other["role"] == "assistant" else None
    return None


def _without_ids(message: Message) -> Any:
    """Servers number tool calls at random, which is no difference in what was said."""
    return (
        message["role"],
        message.get("content"),
        [call["function"] for call in message.get("tool_calls", ())],
    )
