"""An episode in a few short texts, which are the columns of a list."""

import re
from dataclasses import dataclass
from typing import Any

from actors.scorers.answers import final_answer
from actors.viewer.outcomes import explanation_of
from protocol.chat import images_in, is_messages, is_text_part, text_of
from protocol.json_data import as_text
from protocol.records import Episode

_LONGEST = 220
_LONGEST_ANSWER = 130
_LONGEST_FIELD = 80
_MAX_FIELDS = 100
_FIRST_CHOICE = "\nA. "
_IMAGE = re.compile(r"image:[0-9a-f]{64}\.\w+|data:image/[\w+]+;base64,[\w+/=]*")


@dataclass(frozen=True, slots=True)
class Preview:
    """An empty text means that the episode has nothing for that column."""

    input: str
    answer: str
    target: str
    explanation: str
    metadata: dict[str, str]

    @classmethod
    def of(cls, episode: Episode) -> "Preview":
        task = episode.task
        fields = list(task.metadata.items())[:_MAX_FIELDS]
        return cls(
            input=_input_of(episode),
            answer=_end(_line(answer_of(episode)), _LONGEST_ANSWER),
            target=_both_ends(_line(task.target)),
            explanation=_both_ends(_line(explanation_of(episode))),
            metadata={name: _both_ends(_line(value), _LONGEST_FIELD) for name, value in fields},
        )


def answer_of(episode: Episode) -> str:
    """The answer as the scorers see it. A game of several moves has none, as its last move says little."""
    is_game = len(episode.steps) > 1 and not is_messages(episode.initial)
    return "" if is_game else final_answer(episode)


def _input_of(episode: Episode) -> str:
    """A question's choices come last, and would crowd out the question if both ends were kept."""
    task = episode.task
    text = _plain(episode.initial if task.input is None else task.input)
    question, found, _ = text.rpartition(_FIRST_CHOICE)
    if not (found and "choices" in task.metadata):
        return _both_ends(_line(text))
    if len(asked := _line(question)) > _LONGEST:
        return _both_ends(asked)
    whole = _line(text)
    return whole if len(whole) <= _LONGEST else f"{whole[:_LONGEST]} …"


def _line(value: Any) -> str:
    return " ".join(_IMAGE.sub("[image]", _plain(value)).split())


def _plain(value: Any) -> str:
    if value is None:
        return ""
    if value and is_messages(value):
        asked = [message for message in value if message["role"] == "user"] or value
        return _plain(asked[-1].get("content", asked[-1]))
    if isinstance(value, list) and (images_in(value) or any(map(is_text_part, value))):
        return "[image] " * len(images_in(value)) + text_of(value)
    if isinstance(value, dict):
        return "; ".join(f"{name}: {as_text(item)}" for name, item in value.items())
    return as_text(value)


def _both_ends(text: str, most: int = _LONGEST) -> str:
    """A question is asked, and a test's result is given, at the end, so the middle is what is left out."""
    if len(text) <= most:
        return text
    start = text[: most // 3]
    return f"{start.rpartition(' ')[0] or start} {_end(text, most - len(start))}"


def _end(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    end = text[-most:]
    return f"… {end.partition(' ')[2] or end}"
