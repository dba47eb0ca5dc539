"""What an episode was asked and what it answered."""

from typing import Any

from actors.models.replies import split_reasoning
from protocol.chat import is_messages
from protocol.interfaces import Score
from protocol.plain import as_text
from protocol.records import Episode


def final_answer(episode: Episode) -> str:
    """The last action as text, without reasoning. Empty if play ended on a tool call or an unusable reply."""
    action = episode.steps[-1].action if episode.steps else None
    if is_messages([action]):
        assert action is not None
        action = None if action.get("tool_calls") else text_of(action.get("content"))
    return "" if action is None else split_reasoning(as_text(action))[0].strip()


def was_cut_off(episode: Episode) -> bool:
    calls = episode.steps[-1].calls if episode.steps else ()
    return any(call.stage == "policy" and call.finish_reason == "length" for call in calls)


def text_of(content: Any) -> str:
    """A message's content may be null, or a list of parts of which only some are text."""
    if isinstance(content, list):
        parts = (part for part in content if isinstance(part, dict) and part.get("type") == "text")
        return "".join(as_text(part.get("text", "")) for part in parts)
    return "" if content is None else as_text(content)


async def unscored(episode: Episode) -> Score:
    """For chats that pay nothing themselves: the default, the steps' sum, would call every answer wrong."""
    return Score(None, explanation="no scorer was named (--scorer)")
