"""Rows from JSON Lines, and from JSON that is never held whole."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from actors.envs.datasets.columns import INPUTS
from actors.envs.datasets.text import MAX_ROW, TOO_LONG, BadRow, Rows, read_text

ROW_LISTS = ("data", "rows", "records", "examples", "items", "questions", "prompts", "tasks")

# Unlike orjson it keeps long integers exact, and takes the NaN that pandas and Python write.
_DECODER = json.JSONDecoder(parse_constant=lambda _: None, strict=False)
_SOMETHING = re.compile(r"[^\s\ufeff]")


def read_json_lines(path: Path, encoding: str | None) -> Rows:
    is_first = True
    for number, line in enumerate(read_text(path, encoding), 1):
        if not (line := line.strip()):
            continue
        if is_first and (line == "{" or line[0] == "["):  # It is JSON under the wrong name.
            yield from read_json(path, encoding)
            return
        is_first = False
        try:
            row, end = _DECODER.raw_decode(line)
        except (ValueError, RecursionError) as error:
            raise _not_json(number, error) from None
        if end != len(line):
            raise BadRow(number, f"{line[end:]!r:.40} follows the row; put one JSON value on each line")
        yield number, row


def read_json(path: Path, encoding: str | None) -> Rows:
    """A list of rows, an object with such a list under a usual name, or one row after another."""
    cursor = _Cursor(read_text(path, encoding, by_line=False))
    while first := cursor.peek():
        if first == "[":
            yield from _list(cursor)
        elif first == "{":
            yield from _object(cursor)
        else:
            yield cursor.line, cursor.value()


def _list(cursor: "_Cursor") -> Rows:
    for _ in cursor.members("[]"):
        yield cursor.line, cursor.value()


def _object(cursor: "_Cursor") -> Rows:
    line, fields, rows_under = cursor.line, {}, None
    for _ in cursor.members("{}"):
        name = str(cursor.value())
        cursor.take(":")
        if name.casefold() not in ROW_LISTS or cursor.peek() != "[":
            fields[name] = cursor.value()
        elif rows_under:
            raise BadRow(cursor.line, f"both {rows_under!r} and {name!r} could hold the rows; keep one")
        else:
            rows_under = name
            yield from _list(cursor)
    if not rows_under:
        yield line, fields
    elif prompts := [name for name in fields if name.casefold() in INPUTS]:
        raise BadRow(
            line,
            f"with both {prompts[0]!r} and {rows_under!r}, this could be one row or many; "
            "save the rows as a plain list, or as .jsonl",
        )


class _Cursor:
    """A place in a stream of JSON text."""

    def __init__(self, blocks: Iterator[str]) -> None:
        self.line = 1
        self._blocks = blocks
        self._text = ""
        self._at = 0

    def peek(self) -> str:
        """Skips space, and gives the next character, or nothing at the end."""
        while not (found := _SOMETHING.search(self._text, self._at)):
            self._move(len(self._text))
            if not self._read_more():
                return ""
        self._move(found.start())
        return found[0]

    def take(self, expected: str) -> None:
        if (found := self.peek()) != expected:
            instead = repr(found) if found else "the end of the file"
            raise BadRow(self.line, f"it is not valid JSON (expected {expected!r}, found {instead}); mend it")
        self._at += 1

    def members(self, brackets: str) -> Iterator[None]:
        """Stops before each member of a list or an object, for the caller to read it."""
        self.take(brackets[0])
        while self.peek() != brackets[1]:
            yield
            if self.peek() != brackets[1]:
                self.take(",")
        self.take(brackets[1])

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, error.pos)
                may_go_on = error.msg.startswith("Unterminated") or len(self._text) - error.pos < 16
                if not (may_go_on and self._read_more()):
                    raise _not_json(line, error) from None
            except (ValueError, RecursionError) as error:
                raise _not_json(self.line, error) from None
            else:
                if len(self._text) - end > 2 or not self._read_more():  # A number may go on too.
                    self._move(end)
                    return value

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        if len(self._text) - self._at > MAX_ROW:
            raise BadRow(self.line, TOO_LONG)
        if (block := next(self._blocks, None)) is not None:
            self._text, self._at = self._text[self._at :] + block, 0
        return block is not None


def _not_json(line: int, error: Exception) -> BadRow:
    why = "it nests too deeply" if isinstance(error, RecursionError) else getattr(error, "msg", str(error))
    return BadRow(line, f"it is not valid JSON ({why.removesuffix(' at')}); mend or remove it")
