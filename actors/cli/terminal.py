"""Writing to a terminal. Users' and models' text stays text: never markup, never an escape sequence."""

import re
import sys
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from protocol.plain import dumps

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LABEL_STYLES = {"warning": "bold yellow", "failed": "bold red", "passed": "green", "skipped": "yellow"}


class Exit(IntEnum):
    OK = 0
    FAILED = 1
    USAGE = 2
    STOPPED = 3
    INTERRUPTED = 130


def inert(text: str) -> str:
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))


def say(text: str = "", *, to_stderr: bool = False) -> None:
    stream = sys.stderr if to_stderr else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(inert(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def complain(text: str) -> None:
    say(f"error: {text}", to_stderr=True)


def print_json(value: Any) -> None:
    sys.stdout.buffer.write(dumps(value) + b"\n")


def print_rows(rows: Iterable[tuple[str, str]]) -> None:
    """Labelled lines: wrapped and coloured on a terminal, and one to a line when piped."""
    rows = list(rows)
    if not sys.stdout.isatty():
        width = max(len(label) for label, _ in rows)
        for label, text in rows:
            say(f"{label:<{width}}  {text}".rstrip())
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in rows:
        table.add_row(
            Text(inert(label), _LABEL_STYLES.get(label.partition(" ")[0], "bold")), Text(inert(text))
        )
    Console().print(table)
