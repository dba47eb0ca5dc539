"""Reading a collection of levels, in XSB or Boxoban form, as people save them."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from actors.envs.sokoban.board import Board
from actors.envs.sokoban.titles import find_titles
from actors.envs.sokoban.xsb import LevelError, read_level
from protocol.errors import ConfigError

MAX_FILE_BYTES = 4 * 2**20

# A UTF-32 mark begins like a UTF-16 one, so it is tried first.
_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
    ((codecs.BOM_UTF8,), "utf-8-sig"),
)
# Joining files leaves byte-order marks inside, and DOS editors end a file with Ctrl-Z.
_INVISIBLE = dict.fromkeys(map(ord, "\N{ZERO WIDTH NO-BREAK SPACE}\N{ZERO WIDTH SPACE}\x1a"))
_LINE_BREAK = re.compile(r"\r{0,2}\n|[\r\N{LINE SEPARATOR}\N{NEXT LINE}]")

_HASH_COMMENT = re.compile(r"#(#{0,2} +)?[^\W_][^#]*")
_STARTS_WITH_WALL = re.compile(r"[-_\s]*#")
_RUN_LENGTH_ROW = re.compile(r"[-_#@+$*. \d|()]*#[-_|)]*")
_COMMENT_END = re.compile(r"comment[-_ ]?end:?", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Level:
    title: str | None
    board: Board


@dataclass(slots=True)
class _Drawing:
    """The rows of one level, and the lines of text between it and the next."""

    line: int
    rows: list[str] = field(default_factory=list)
    text_after: list[str] = field(default_factory=list)


def read_collection(path: Path) -> list[Level]:
    """Every level of a file. One that cannot be played refuses the file, naming the line and the cause."""
    text = _decode(_read_bytes(path)).translate(_INVISIBLE)
    if "\0" in text:
        raise ConfigError(f"{path} is not a text file; unpack it, or save the levels as plain text")
    if text.lstrip().startswith(("<?xml", "<SokobanLevels")):
        raise ConfigError(f"{path} is XML, which is not read; export the levels as XSB text")
    heading: list[str] = []
    boards, texts = [], [heading]
    for drawing in _drawings(_LINE_BREAK.split(text), heading):
        try:
            boards.append(read_level("\n".join(drawing.rows)))
        except LevelError as error:
            raise ConfigError(f"{path}, line {drawing.line + error.row}: {error}") from None
        texts.append(drawing.text_after)
    if not boards:
        raise ConfigError(f"{path} holds no levels; draw each in XSB, as rows such as #@$.#")
    return [Level(title, board) for title, board in zip(find_titles(texts), boards, strict=True)]


def _read_bytes(path: Path) -> bytes:
    try:
        if path.is_dir():
            raise ConfigError(f"{path} is a directory; name one level file in it")
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise ConfigError(f"there is no level file at {path.absolute()}; check the path") from None
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; check the path and its access") from None
    if len(data) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over the {MAX_FILE_BYTES >> 20} MiB limit for a level file; split it")
    return data


def _decode(data: bytes) -> str:
    """Levels are ASCII, so a wrong guess at the encoding can spoil a title but never a level."""
    for marks, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(marks):
            return data.decode(encoding, "replace")
    if b"\0#\0#\0" in data:
        little_endian = data[1::2].count(0) > data[::2].count(0)
        return data.decode("utf-16-le" if little_endian else "utf-16-be", "replace")
    try:
        return data.decode("utf-8")
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def _drawings(lines: list[str], heading: list[str]) -> Iterator[_Drawing]:
    """Each run of rows. The text before the first goes into `heading`."""
    drawing = None
    for number, line in _outside_comment_blocks(lines):
        row = line.partition(";")[0]
        if not _is_row(row):
            (drawing.text_after if drawing else heading).append(line.strip())
            continue
        if drawing is None or drawing.text_after:
            if drawing:
                yield drawing
            drawing = _Drawing(number)
        drawing.rows.append(row)
    if drawing:
        yield drawing


def _outside_comment_blocks(lines: list[str]) -> Iterator[tuple[int, str]]:
    """Numbered lines, less the insides of `Comment:` ... `Comment-End:`, where authors draw diagrams."""
    undecided: list[tuple[int, str]] = []
    for number, line in enumerate(lines, 1):
        if line.strip().lower() == "comment:":
            yield from undecided  # The one before was an empty field and opened no block.
            undecided = [(number, line)]
        elif not undecided:
            yield number, line
        elif _COMMENT_END.fullmatch(line.strip()):
            yield undecided[0]
            undecided = []
        else:
            undecided.append((number, line))
    yield from undecided


def _is_row(line: str) -> bool:
    """Whether a line was meant as a row. A damaged one counts: as text it would split or drop its level."""
    line = line.strip()
    if "#" not in line or line.startswith("//"):
        return False
    if _HASH_COMMENT.fullmatch(line) and "$" not in line:
        return False
    if _STARTS_WITH_WALL.match(line) or _RUN_LENGTH_ROW.fullmatch(line):
        return True
    return sum(map(line.count, "#@+$*.")) > sum(map(str.isalnum, line))
