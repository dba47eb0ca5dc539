"""Finding the code in a reply, and joining it to the prompt that it may continue."""

import re
import textwrap
from collections.abc import Sequence

_FENCE = re.compile(
    r"^(?P<indent>[ \t]*)(?P<fence>`{3,}|~{3,})[ \t]*(?P<language>[\w+#-]*)[^`\n]*$", re.MULTILINE
)
_FENCE_AFTER_TEXT = re.compile(r"(?<=[^`\s])[ \t]*(```(?:python3?|py)?[ \t]*)$", re.MULTILINE | re.IGNORECASE)
_PYTHON = ("python", "python3", "py")
_DECLARATION = re.compile(r"(def|class|async def|import|from) |[@#)\]]|\s|$")


def code_in(reply: str, names: Sequence[str]) -> str:
    """The last block that defines one of `names`, or else the longest, or else the whole reply.

    Blocks marked as Python go before unmarked ones. Earlier blocks that only import or define come with it.
    """
    reply = reply.replace("\r\n", "\n")
    blocks = _blocks(reply if reply.count("```") < 2 else _FENCE_AFTER_TEXT.sub(r"\n\1", reply))
    marked = [text for language, text in blocks if language in _PYTHON]
    if not (texts := marked or [text for language, text in blocks if not language]):
        return "" if blocks else reply
    defining = [at for at, text in enumerate(texts) if any(_defines(text, name) for name in names)]
    if not defining:
        return max(reversed(texts), key=len)
    helpers = (text for text in texts[: defining[-1]] if _only_declares(text, names))
    return "\n\n".join([*helpers, texts[defining[-1]]])


def _blocks(reply: str) -> list[tuple[str, str]]:
    """Each block's language and text. The last may be unclosed."""
    blocks, opening = [], None
    for line in _FENCE.finditer(reply):
        if opening is None:
            opening = line
        elif len(line["indent"]) >= len(opening["indent"]) + 4:  # It is in a docstring.
            continue
        elif not line["language"] and line["fence"].startswith(opening["fence"]):
            blocks.append(_block(opening, reply[opening.end() : line.start()]))
            opening = None
    if opening is not None and not blocks and not opening["language"] and opening.start():
        # A reply that goes on from an open block in its prompt only closes it.
        after = reply[opening.end() :]
        return [
            ("", after if re.search(r"(?m)^(def|class|import|from) ", after) else reply[: opening.start()])
        ]
    return [*blocks, _block(opening, reply[opening.end() :])] if opening else blocks


def _block(opening: re.Match[str], text: str) -> tuple[str, str]:
    return opening["language"].lower(), re.sub(rf"(?m)^{opening['indent']}", "", text).strip("\n")


def _defines(code: str, name: str) -> bool:
    return bool(re.search(rf"(?m)^\s*(async def|def|class) +{re.escape(name)}\b|^{re.escape(name)} *=", code))


def _only_declares(code: str, names: Sequence[str]) -> bool:
    is_draft = all(_defines(code, name) for name in names)
    return not is_draft and all(map(_DECLARATION.match, code.split("\n")))


def ways_to_complete(opening: str, code: str, names: Sequence[str]) -> list[list[str]]:
    """The sources to run, in each of the ways that `code` may be meant. The first way that compiles is taken.

    `opening` is a prompt that ends inside a function. It is kept even if the reply repeats the function,
    since it may import names or define another.
    """
    if not opening:
        return [[code], [textwrap.dedent(code)]]
    opening = opening.rstrip() + "\n"
    if any(_defines(code, name) for name in names):
        return [[f"{opening}    pass\n", each] for each in (code, textwrap.dedent(code))]
    # A body may have lost its first line's indentation, as answers are stripped, or may never have had any.
    bodies = [code] if code[:1] in " \t" else [f"    {code}", textwrap.indent(code, "    "), f"\t{code}"]
    return [[opening + body] for body in bodies]
