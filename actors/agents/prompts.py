"""A chat as the one text that an agent is given."""

from collections.abc import Callable, Sequence
from itertools import chain

from protocol.chat import Message, text_of
from protocol.images import image_url_of
from protocol.json_data import as_text


def as_prompt(messages: Sequence[Message], name_image: Callable[[str], str] = lambda url: "[image]") -> str:
    """The whole chat, since an agent may remember nothing from its last turn.

    An opening of system text and one question is joined as it is. A longer chat has its speakers named.
    """
    texts = [_text(message, name_image) for message in messages]
    if all(message["role"] in ("system", "developer") for message in messages[:-1]):
        return "\n\n".join(texts)
    parts = [("\n\n", f"{each['role']}: ", text) for each, text in zip(messages, texts, strict=True)]
    return "".join([*chain.from_iterable(parts)][1:])  # So that a long text is copied only once.


def _text(message: Message, name_image: Callable[[str], str]) -> str:
    content = message.get("content")
    if isinstance(content, str) and "tool_calls" not in message:
        return content
    parts = content if isinstance(content, list) else [text_of(content)]
    lines = [name_image(url) if (url := image_url_of(part)) else text_of([part]) for part in parts]
    lines += (as_text(call.get("function")) for call in message.get("tool_calls") or ())
    return "\n".join(filter(None, lines))
