"""Finding each level's title in the text around it. Collections agree on no one place for it."""

import re
from itertools import groupby, takewhile

MAX_TITLE_LENGTH = 80

_TITLE_FIELD = re.compile(r"title\s*:(.*)", re.IGNORECASE)
_ANY_FIELD = re.compile(r"[A-Za-z][A-Za-z -]{0,30}:")
_NUMBERED = re.compile(r"\d+$|(level|maze|puzzle)\W{0,3}\d", re.IGNORECASE)


def find_titles(texts: list[list[str]]) -> list[str | None]:
    """One title or None for each level, from the stripped lines before, between and after the levels."""
    after = texts[1:]
    titles_follow = bool(_title_fields(after[-1])) or any(
        "" in text and _title_fields(list(takewhile(bool, text))) for text in after
    )
    titles = []
    for index, before in enumerate(texts[:-1]):
        fields = _title_fields(after[index])[:1] if titles_follow else _title_fields(before)[-1:]
        title = fields[0] if fields else _caption(before, follows_a_level=index > 0)
        titles.append(title if title and len(title) <= MAX_TITLE_LENGTH and title.isprintable() else None)
    return titles


def _title_fields(text: list[str]) -> list[str]:
    return [_bare(field[1]) for line in text if (field := _TITLE_FIELD.match(_bare(line)))]


def _caption(text: list[str], *, follows_a_level: bool) -> str | None:
    """From the last paragraph before a level: its line with a level number, or else its last line."""
    if follows_a_level and "" in text:
        text = text[text.index("") :]  # What touches the level above is about that level.
    paragraphs = [list(lines) for filled, lines in groupby(text, bool) if filled]
    lines = [_bare(line) for line in paragraphs[-1]] if paragraphs else []
    numbered = [line for line in lines if _NUMBERED.match(line)]
    worded = [line for line in lines if any(map(str.isalnum, line)) and not _ANY_FIELD.match(line)]
    candidates = numbered or worded
    return candidates[-1] if candidates else None


def _bare(line: str) -> str:
    """Without comment marks, enclosing quotes or uneven spacing."""
    words = " ".join(line.lstrip(";#/ ").split())
    return words[1:-1] if words[:1] in ("'", '"') and words.endswith(words[0]) else words
