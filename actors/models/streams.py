"""Reading a streamed reply: from bytes to server-sent events, and from those to an ordinary reply's body."""

import time
from typing import Any, Protocol

from protocol.json_data import dumps


class Assembler(Protocol):
    """Collects one dialect's events."""

    body: dict[str, Any] | None
    """The whole reply, or the error that ended it. None until the closing event."""

    def add(self, data: bytes) -> bool:
        """Takes an event's data. Returns whether it held output of the model."""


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
        whole = bytes(self._unfinished[:end]).removeprefix(b"\xef\xbb\xbf")
        del self._unfinished[: end + 2]
        first, *others = whole.split(b"\n\ndata: ")
        if first.startswith(b"data: ") and whole.count(b"\n") == 2 * len(others):  # Each is one line of data.
            return [first[6:], *others]
        return [data for data in map(_data, whole.split(b"\n\n")) if data is not None]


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
            if assembler.add(data) and self.time_to_first_token is None:
                self.time_to_first_token = time.monotonic() - self._began
            if assembler.body is not None:
                return dumps(assembler.body)
        return None

    def finish(self) -> bytes | None:
        """For a stream that has ended: some servers leave out the blank line after the closing event."""
        return self.feed(b"\n\n")
