"""An agent's conversations as text for a judge, cut down to a size that any judge can read."""

from collections.abc import Iterator

from actors.models.replies import field_of, list_at
from actors.runs.conversations import shown_conversations
from protocol.chat import USER, Message, images_in, is_messages, text_of
from protocol.json_data import as_text
from protocol.records import Episode

MAX_MESSAGE = 4_000
MAX_TRANSCRIPT = 48_000
"""In characters. What is longer loses its middle."""


def transcript_text(episode: Episode) -> str:
    """Empty for an episode with no trace. It names no model, since judges favour some."""
    return _shortened("\n\n".join(_paragraphs(episode)), MAX_TRANSCRIPT)


def chat_with_user(episode: Episode) -> str:
    """All that the policy, its tools and a simulated user said. Empty if there was no such user."""
    if not any(call.role == USER for step in episode.steps for call in step.calls):
        return ""
    said = [episode.initial, *(each for step in episode.steps for each in ([step.action], step.observation))]
    messages = (
        message if is_messages([message]) else {"role": "assistant", "content": as_text(message)}
        for each in said
        if isinstance(each, list)
        for message in filter(None, each)
    )
    return _shortened("\n\n".join(map(_message_text, messages)), MAX_TRANSCRIPT)


def _paragraphs(episode: Episode) -> Iterator[str]:
    for number, conversation in enumerate(shown_conversations(episode), 1):
        yield f"[Conversation {number}]"
        for part in conversation.parts:
            yield f"[{part:,} of the messages above]" if isinstance(part, int) else _message_text(part)
    for program in episode.trace.programs if episode.trace else ():
        yield f"[The agent's program {program.how_it_ended}]"


def _message_text(message: Message) -> str:
    content = message.get("content")
    lines = [text_of(content), *["[image]"] * len(images_in(content))]
    for call in list_at(message, "tool_calls"):
        lines.append(
            f"{field_of(call, 'function', 'name')}({as_text(field_of(call, 'function', 'arguments'))})"
        )
    return f"{message['role']}: " + _shortened("\n".join(filter(None, lines)), MAX_MESSAGE)


def _shortened(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    return f"{text[: most // 2]}\n[{len(text) - most:,} characters left out]\n{text[-most // 2 :]}"
