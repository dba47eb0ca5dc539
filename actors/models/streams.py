"""Reading a streamed reply: from bytes to server-sent events, and from those to an ordinary reply's body."""

import time
from typing import Any, Protocol

from actors.models.replies import parse_body
from protocol.json_data import dumps

_NEWLINE = ord("\n")


class Assembler(Protocol):
    """Collects one dialect's events."""

    body: dict[str, Any] | None
    """The whole reply, or the error that ended it. None until the closing event."""

    def add(self, event: Any) -> bool:
        """Takes an event's data, as JSON or else as text. Returns whether it held output of the model."""


class EventParser:
    """Finds the events in a stream that may be cut at any byte. Lines may be of any length."""

    def __init__(self) -> None:
        self._unfinished = bytearray()
        self._ended_in_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """Returns the data of each event that `chunk` completes."""
        if not chunk:
            return []
        if self._ended_in_cr:
            chunk = chunk.removeprefix(b"\n")
        self._ended_in_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        searched = max(0, len(self._unfinished) - 1)
        self._unfinished += chunk
        if (end := self._unfinished.rfind(b"\n\n", searched)) < 0:
            return []
        blocks = bytes(self._unfinished[:end]).removeprefix(b"\xef\xbb\xbf").split(b"\n\n")
        del self._unfinished[: end + 2]
        # Nearly every event is one line of data.
        events = (
            each[6:] if each[:6] == b"data: " and _NEWLINE not in each else _data(each) for each in blocks
        )
        return [each for each in events if each is not None]


def _data(event: bytes) -> bytes | None:
    lines = [line[5:].removeprefix(b" ") for line in event.split(b"\n") if line.startswith(b"data:")]
    return b"\n".join(lines) if lines else None


class ReplyStream:
    """One streamed reply, as it arrives."""

    def __init__(self, assembler: Assembler) -> None:
        self.time_to_first_token: float | None = None
        self._assembler, self._parser = assembler, EventParser()
        self._began = time.monotonic()

    def feed(self, chunk: bytes) -> bytes | None:
        """Returns the body that an unstreamed reply would have had, once the closing event has come."""
        assembler = self._assembler
        for data in self._parser.feed(chunk):
            if assembler.add(parse_body(data)) and self.time_to_first_token is None:
                self.time_to_first_token = time.monotonic() - self._began
            if assembler.body is not None:
                return dumps(assembler.body)
        return None

    def finish(self) -> bytes | None:
        """For a stream that has ended: some servers leave out the blank line after the closing event."""
        return self.feed(b"\n\n")
