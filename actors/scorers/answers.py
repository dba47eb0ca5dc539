"""Extracting an episode's final answer from its record."""

from actors.models.replies import split_reasoning
from protocol.chat import is_messages, text_of
from protocol.interfaces import Score
from protocol.json_data import as_text
from protocol.records import Episode


def final_answer(episode: Episode) -> str:
    """Returns an episode's answer as text, as the built-in scorers see it.

    Args:
        episode: The episode that a scorer was given.

    Returns:
        The last action as text, without any reasoning. It is empty if the episode ended on a tool call or an
        unusable reply.

    Example:
        ```python
        from actors import final_answer


        def is_brief(episode):
            return len(final_answer(episode)) < 200
        ```
    """
    action = episode.steps[-1].action if episode.steps else None
    if is_messages([action]):
        assert action is not None
        action = None if action.get("tool_calls") else text_of(action.get("content"))
    return "" if action is None else split_reasoning(as_text(action))[0].strip()


def was_cut_off(episode: Episode) -> bool:
    """Whether the policy's last reply reached its token limit."""
    calls = episode.steps[-1].calls if episode.steps else ()
    return [call.finish_reason for call in calls if call.is_policys][-1:] == ["length"]


async def unscored(episode: Episode) -> Score:
    """The default scorer of chats with no step rewards. Summing those would score every answer as wrong."""
    return Score(None, explanation="no scorer was named (--scorer)")
