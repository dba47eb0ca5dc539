"""The chat environment that a dataset's tasks are played in."""

from typing import Any

from protocol.chat import Message, is_messages, text_of
from protocol.interfaces import Step
from protocol.json_data import as_text
from protocol.records import Task

LATER_TURNS = "later_turns"
"""The metadata that holds what the user says after each reply, in a task of several turns."""

REFERENCE_REPLY = "reference_reply"
"""The metadata that holds the assistant's message with which a row's chat ends."""


class Question:
    """Shows the task's prompt and any later turns. The scorer grades the last reply."""

    def __init__(self, task: Task, system: str | None) -> None:
        self._messages = initial_messages(task, system)
        later = task.metadata.get(LATER_TURNS)
        self._later_turns = list(later) if isinstance(later, list) else []

    async def reset(self) -> list[Message]:
        return self._messages

    async def step(self, reply: Any) -> Step[list[Message]]:
        if self._later_turns:
            return Step([{"role": "user", "content": as_text(self._later_turns.pop(0))}])
        return Step([], terminated=True)


async def ask(task: Task, system: str | None = None) -> Question:
    """The factory. It is async so that making an environment needs no thread."""
    return Question(task, system)


vars(ask).update(plays_rows=True, played_part=lambda task: [task.input, task.metadata.get(LATER_TURNS)])


def demonstration(task: Task, system: str | None = None) -> tuple[list[Message], list[Message]]:
    """Returns a task's prompt, and its target as the messages that follow. A null target gives none."""
    target = None if task.metadata.get(LATER_TURNS) else task.target  # It answers the last turn.
    reply = task.metadata.get(REFERENCE_REPLY)
    if isinstance(reply, dict) and reply.get("tool_calls") and target == text_of(reply.get("content")):
        target = [reply]  # The target is only this reply's text.
    if not is_messages(target):
        target = [] if target is None else [{"role": "assistant", "content": as_text(target)}]
    return initial_messages(task, system), target


def initial_messages(task: Task, system: str | None) -> list[Message]:
    """Returns the messages that an episode starts with.

    `system` is prepended to the task's own system message, because many chat templates allow only one.
    """
    is_chat = task.input and is_messages(task.input)
    messages = list(task.input) if is_chat else [{"role": "user", "content": as_text(task.input)}]
    if not system:
        return messages
    if messages[0]["role"] == "system":
        system += "\n\n" + text_of(messages.pop(0).get("content"))
    return [{"role": "system", "content": system}, *messages]
