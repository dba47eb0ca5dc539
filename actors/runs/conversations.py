"""An episode's conversations as a reader is shown them: by `episodes show`, the viewer and the judge."""

from dataclasses import dataclass

from actors.runs.summary import plural
from protocol.chat import POLICY, Message
from protocol.records import Episode
from protocol.traces import Conversation, Trace


@dataclass(frozen=True, slots=True)
class ShownConversation:
    title: str
    calls: int
    tools: list[str]
    """The names of those that its last request offered."""
    parts: list[Message | int]
    """Its messages. A number stands for so many in a row that an earlier conversation has shown."""
    reasoning: list[str | None]
    """For each part, the reasoning that led to it."""


def shown_conversations(episode: Episode) -> list[ShownConversation]:
    if (trace := episode.trace) is None:
        return []
    reasoning = {call.id: call.reasoning for step in episode.steps for call in step.calls}
    reasoning |= {call.id: call.reasoning for call in episode.calls}
    shown, seen = [], set[int]()
    for number, conversation in enumerate(trace.conversations(), 1):
        replies = {each.reply: reasoning.get(each.call or 0) for each in conversation.exchanges}
        parts: list[Message | int] = []
        thoughts: list[str | None] = []
        for position, message in zip(conversation.positions, conversation.messages, strict=True):
            is_shown = position not in seen or position in replies
            if not is_shown and parts and isinstance(parts[-1], int):
                parts[-1] += 1
            else:
                parts.append(message if is_shown else 1)
                thoughts.append(replies.get(position))
        seen.update(conversation.positions)
        title, calls = _title(number, conversation), len(conversation.exchanges)
        shown.append(ShownConversation(title, calls, _tool_names(trace, conversation), parts, thoughts))
    return shown


def _title(number: int, conversation: Conversation) -> str:
    first, last = conversation.exchanges[0], conversation.exchanges[-1]
    model = first.model if first.role == POLICY else f"{first.model} as {first.role}"
    unanswered = ", of which the last got no reply" if last.reply is None else ""
    return f"Conversation {number}: {plural(len(conversation.exchanges), 'call')} to {model}{unanswered}"


def _tool_names(trace: Trace, conversation: Conversation) -> list[str]:
    position = conversation.exchanges[-1].tools
    tools = [tool for tool in trace.tools[position] if isinstance(tool, dict)] if position is not None else []
    named = (tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in tools)
    return [str(tool.get("name") or tool.get("type")) for tool in named]
