"""Rebuilding what a model is sent from an episode's record, which holds each message once."""

from collections.abc import Sequence

from protocol.chat import Message, is_messages
from protocol.interfaces import Turn
from protocol.plain import as_text
from protocol.records import StepRecord


def answer_to(reply: Message | None, text: str) -> list[Message]:
    """`text` as the messages that may follow `reply`. Servers insist that every tool call gets a result."""
    calls = reply.get("tool_calls") if reply else None
    if not calls:
        return [{"role": "user", "content": text}]
    return [
        {"role": "tool", "tool_call_id": call["id"], "content": text if call is calls[-1] else "See below."}
        for call in calls
    ]


def recent(history: Sequence[StepRecord], window: int | None) -> Sequence[StepRecord]:
    return history if window is None else history[max(0, len(history) - window) :]


def game_messages(system: str, steps: Sequence[StepRecord], new: list[Message]) -> list[Message]:
    """Each of a game's prompts shows the whole state, so the conversation may start at any step."""
    messages: list[Message] = []
    for step in steps:
        if step.prompt and step.reply:
            messages += (message for message in step.prompt if message["role"] != "system")
            messages.append(step.reply)
    messages = _without_orphans(messages + new)
    return [{"role": "system", "content": system}, *messages] if system else messages


def chat_messages(turn: Turn, window: int | None) -> list[Message]:
    """A chat's opening states its task, so a window keeps it. With no history, only its system part stays."""
    exchanges = recent(turn.history, 1 if window == 0 else window)
    if window == 0 and exchanges and exchanges[0].invalid is None:
        system = [message for message in turn.initial if message["role"] in ("system", "developer")]
        return system + _without_orphans(turn.observation)
    messages = list(turn.initial)
    for step in exchanges:
        if step.invalid is None:
            messages.append(step.action)
            messages += step.observation or ()
        elif is_messages([reply := step.reply or step.proposed]):
            messages += [reply, *answer_to(reply, complaint(step.invalid))]
    return messages


def complaint(why: str) -> str:
    return f"Your last reply could not be used: {why.rstrip('.')}. Try again."


def _without_orphans(messages: list[Message]) -> list[Message]:
    """Tool results whose call was cut from the history become what a user says."""
    count = next(
        (index for index, message in enumerate(messages) if message["role"] != "tool"), len(messages)
    )
    if not count:
        return messages
    text = "\n\n".join(as_text(message["content"]) for message in messages[:count])
    return [{"role": "user", "content": text}, *messages[count:]]
