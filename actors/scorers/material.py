"""What a judge is shown of an episode, besides its answer."""

from collections.abc import Iterator
from typing import Any

from actors.runs.images import REFERENCE
from protocol.chat import Content, as_content, images_in, is_messages, is_text_part, text_of
from protocol.images import image_url_of
from protocol.json_data import dumps
from protocol.records import Episode

MAX_LATER_IMAGES = 20
"""The most images from after the opening prompt. Providers refuse a request that has very many."""


def question_text(episode: Episode) -> object:
    if episode.initial and is_messages(episode.initial):
        return "\n\n".join(
            f"{message['role']}: {text_of(message.get('content'))}" for message in episode.initial
        )
    return episode.initial


def material_with_images(episode: Episode) -> dict[str, Content]:
    """The sections that hold images. `question` and `reference` replace their text."""
    question, reference = _content_of(episode.initial), as_content(episode.task.target)
    seen = {image_url_of(part) for part in images_in(question)}
    later = []
    for label, value in _later_values(episode):
        for part in images_in(_content_of(value)):
            if (url := image_url_of(part)) not in seen:
                seen.add(url)
                later.append((_text(f"{label}:"), part))
    shown = [part for pair in later[-MAX_LATER_IMAGES:] for part in pair]
    if left_out := len(later[:-MAX_LATER_IMAGES]):
        shown.insert(0, _text(f"[{left_out:,} earlier images left out]\n"))
    sections: dict[str, Content] = {"question": question, "images": shown, "reference": reference}
    return {name: content for name, content in sections.items() if images_in(content)}


def lost_image(episode: Episode) -> str | None:
    """The name of an image that could not be read back from the episode's run directory, if there is one."""
    found = REFERENCE.search(dumps([episode.initial, episode.task.target, *_later_values(episode)]))
    return found[1].decode() if found else None


def joined(pieces: list[Content]) -> Content:
    """One message's content, in which no two parts in a row are text. With no image, it is plain text."""
    parts: list[dict[str, Any]] = []
    for piece in pieces:
        for part in [_text(piece)] if isinstance(piece, str) else piece:
            if is_text_part(part) and parts and is_text_part(parts[-1]):
                parts[-1] = _text(text_of([parts[-1], part]))
            else:
                parts.append(part)
    return parts if images_in(parts) else text_of(parts)


def _later_values(episode: Episode) -> Iterator[tuple[str, Any]]:
    # A game's `show` may draw an image that is in the prompt, and in no observation.
    for number, step in enumerate(episode.steps, 1):
        yield f"Shown before step {number}", step.prompt
        yield f"The result of step {number}", step.observation
    if episode.trace is not None:
        yield "In the transcript", episode.trace.messages


def _content_of(value: Any) -> Content:
    if not (value and is_messages(value)):
        return as_content(value)
    pieces: list[Content] = []
    for index, message in enumerate(value):
        content = message.get("content")
        pieces.append("\n\n" * bool(index) + f"{message['role']}: ")
        parts: list[Any] = content if isinstance(content, list) else [text_of(content)]
        for part in parts:
            pieces.append([part] if image_url_of(part) else text_of([part]))
    return joined(pieces)


def _text(text: str) -> dict[str, Any]:
    return {"type": "text", "text": text}
