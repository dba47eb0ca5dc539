"""Rebuilding what a model is sent from an episode's record, which holds each message once."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from protocol.chat import Content, Message, as_content, images_in, is_messages, text_of
from protocol.growing import Sealed
from protocol.interfaces import Turn
from protocol.json_data import as_text, copy_json
from protocol.records import StepRecord


def is_chat_turn(turn: Turn) -> bool:
    """Whether the action is the reply itself. In a game it is read from the reply."""
    return (
        (turn.prompt is None or bool(turn.prompt.tools)) and bool(turn.initial) and is_messages(turn.initial)
    )


def answer_to(reply: Message | None, content: Content) -> list[Message]:
    """`content` as the messages that may follow `reply`. Servers insist on a result for each tool call."""
    calls = reply.get("tool_calls") if reply else None
    if not calls:
        return [{"role": "user", "content": content}]
    return [
        {
            "role": "tool",
            "tool_call_id": call["id"],
            "content": content if call is calls[-1] else "See below.",
        }
        for call in calls
    ]


def after_text(text: str, content: Content) -> Content:
    return text + content if isinstance(content, str) else [{"type": "text", "text": text}, *content]


def recent(history: Sequence[StepRecord], window: int | None) -> Sequence[StepRecord]:
    return history if window is None else history[max(0, len(history) - window) :]


def game_messages(system: str, steps: Sequence[StepRecord], new: list[Message]) -> list[Message]:
    """The conversation may start at any step, so a window suits games whose prompts show the whole state."""
    messages: list[Message] = []
    for step in steps:
        if step.prompt and step.reply:
            messages += (message for message in step.prompt if message["role"] != "system")
            messages.append(step.reply)
    messages = _without_orphans(messages + new)
    return [{"role": "system", "content": system}, *messages] if system else messages


def inherited_steps_text(turn: Turn, show: Callable[[Any], Any], window: int | None) -> str:
    """At a fork's first turn, the inherited steps that no model was asked for, and so left no messages.

    They are described in a user message, because an action is not in the form that a reply must have.
    """
    history, first = turn.history, len(turn.history)
    while (
        first
        and history[first - 1].inherited
        and not (history[first - 1].prompt and history[first - 1].reply)
    ):
        first -= 1
    if window is not None:
        first = max(first, len(history) - window)
    if first == len(history):
        return ""
    seen = next(
        (step.observation for step in reversed(history[:first]) if step.invalid is None), turn.initial
    )
    parts = []
    for step in history[first:]:
        if step.invalid is None:
            text = text_of(as_content(seen))
            with suppress(Exception):  # `show` may need the live object, of which only the JSON is left.
                text = text_of(as_content(show(copy_json(seen))))
            parts.append(f"{text}\n\nPlayed for you: {as_text(step.action)}\n\n")
            seen = step.observation
    return "".join(parts)


def chat_messages(turn: Turn, window: int | None) -> list[Message]:
    """A chat's opening states its task, so a window keeps it. With no history, only its system part stays."""
    history, played = turn.history, len(turn.history)
    if window is None:  # Added to, not built again, or a long episode would take quadratic time.
        known, messages = turn.memory.get(chat_messages) or (0, list(turn.initial))
        for step in history[known:]:
            messages += _exchange(step)
        turn.memory[chat_messages] = played, messages
        return Sealed(messages) if type(history) is Sealed else list(messages)
    # Failed tries at this turn lie outside the window, or they would push out what is to be answered.
    while played and history[played - 1].invalid is not None:
        played -= 1
    if window == 0 and played:
        system = [message for message in turn.initial if message["role"] in ("system", "developer")]
        messages = system + _without_orphans(_exchange(history[played - 1])[1:])
    else:
        messages = list(turn.initial)
    for step in (*recent(history[:played], window), *history[played:]):
        messages += _exchange(step)
    return messages


def invalid_reply_text(why: str) -> str:
    return f"Your last reply could not be used: {why.rstrip('.')}. Try again."


def _exchange(step: StepRecord) -> list[Message]:
    """What the model said in one step of a chat, then what it was told."""
    if step.invalid is not None:
        reply = step.reply or step.proposed
        return [reply, *answer_to(reply, invalid_reply_text(step.invalid))] if is_messages([reply]) else []
    told = step.observation
    # Another policy may have played it, with bare text.
    said = (
        step.action if is_messages([step.action]) else {"role": "assistant", "content": as_text(step.action)}
    )
    if told is None or is_messages(told):
        return [said, *(told or ())]
    return [said, *answer_to(said, as_content(told))]


def _without_orphans(messages: list[Message]) -> list[Message]:
    """Tool results whose call was cut from the history become what a user says."""
    count = next(
        (index for index, message in enumerate(messages) if message["role"] != "tool"), len(messages)
    )
    if not count:
        return messages
    results = [message["content"] for message in messages[:count]]
    images = [image for result in results for image in images_in(result)]
    text = "\n\n".join(map(text_of if images else as_text, results))
    content = after_text(text, images) if images and text.strip() else images or text
    return [{"role": "user", "content": content}, *messages[count:]]
