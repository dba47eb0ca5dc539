"""The journal: each model reply of each unfinished episode, so that none is paid for twice.

A line is `[task_id, sample, kind, ...]`, where the kind is `reply` (then the turn, a digest of the request
and the reply), `played` (then the record, unscored) or `forget` (the episode's earlier lines are void).
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import orjson

from actors.runs.files import JOURNAL, adapter, read_lines
from protocol.chat import ModelCall, Reply, TokenChain
from protocol.plain import dumps
from protocol.records import Episode

SLACK_BYTES = 4 * 2**20
"""The file is rewritten once it is this much larger than twice what unfinished episodes need."""


@dataclass(frozen=True, slots=True)
class _Entry:
    turn: int
    digest: int
    reply: Reply


class Tape:
    """One episode's lines. It serves a retry from memory, and a resume from what the journal read back."""

    __slots__ = ("_append", "_chain", "_head", "_unheard", "lines", "size")

    def __init__(self, task_id: str, sample: int, append: Callable[[bytes, int], None] | None = None) -> None:
        self.lines: list[bytes] = []
        self.size = 0
        self._head = orjson.dumps([task_id, sample])[:-1]
        self._append = append
        self._chain = TokenChain()
        self._unheard: dict[int, _Entry] = {}

    def keep(self, turn: int, digest: int, reply: Reply) -> None:
        reply.call.journal = "kept"
        call = reply.call if reply.call.prompt_token_ids is None else self._chain.shortened(reply.call)
        tool_calls = reply.tool_calls or None
        self._add(
            b',"reply",%d,%d,%b]\n' % (turn, digest, dumps((reply.message, tool_calls, call, reply.problem)))
        )

    def keep_played(self, episode: Episode) -> None:
        """The record takes the place of the replies that made it."""
        self.lines, self._chain = [], TokenChain()
        self._add(b',"played",%b]\n' % dumps(episode), replacing=self.size)

    def forget(self) -> None:
        if self.lines and self._append is not None:
            self._append(self._head + b',"forget"]\n', -self.size)
        self.lines, self.size, self._chain, self._unheard = [], 0, TokenChain(), {}

    def played(self) -> Episode | None:
        first = orjson.loads(self.lines[0]) if self.lines else None
        return adapter(Episode).validate_python(first[3]) if first and first[2] == "played" else None

    def rewind(self, turn: int = 0) -> None:
        """Offers the replies from `turn` on to `recall`."""
        entries = ((index, entry) for index, entry in enumerate(self._entries()) if entry.turn >= turn)
        self._unheard = dict(sorted(entries, key=lambda item: item[1].turn))

    def recall(self, turn: int, digest: int) -> Reply | None:
        """Within a turn, requests are matched in any order, since a hook may make several at once."""
        for index, entry in self._unheard.items():
            if entry.turn > turn:
                break
            if (entry.turn, entry.digest) == (turn, digest):
                entry.reply.call.journal = "replayed"
                return self._unheard.pop(index).reply
        return None

    def first_unheard_turn(self) -> int | None:
        return next(iter(self._unheard.values())).turn if self._unheard else None

    def write_off(self) -> list[ModelCall]:
        """Drops the replies that were not asked for again, and returns their calls, which were paid for."""
        unheard, played = self._unheard, self.played()
        standing = [entry for index, entry in enumerate(self._entries()) if index not in unheard]
        self.forget()
        if played is not None:
            self.keep_played(played)
        for entry in standing:
            self.keep(entry.turn, entry.digest, entry.reply)
        return [replace(entry.reply.call.without_tokens(), journal=None) for entry in unheard.values()]

    def calls(self) -> list[ModelCall]:
        """All that the episode has paid for so far."""
        played = self.played()
        return [*(played.model_calls() if played else ()), *(entry.reply.call for entry in self._entries())]

    def restore(self, line: bytes) -> None:
        """Takes a line that was written earlier or elsewhere."""
        if not line.startswith(b',"reply"', len(self._head)):
            self.lines, self.size = [], 0
        if not line.startswith(b',"forget"', len(self._head)):
            self.lines.append(line)
            self.size += len(line)

    def copy_line(self, line: bytes) -> None:
        """Takes a line from a worker's copy of this tape, and writes it."""
        before = self.size
        self.restore(line)
        if self._append is not None:
            self._append(line, self.size - before)

    def _entries(self) -> list[_Entry]:
        """Also brings the chain of token ids up to the last line, ready for the next."""
        entries, self._chain = [], TokenChain()
        for _, _, kind, *rest in map(orjson.loads, self.lines):
            if kind == "reply":
                turn, digest, (message, tool_calls, call, problem) = rest
                fields = {"message": message, "text": message["content"], "problem": problem}
                reply = adapter(Reply).validate_python(
                    {**fields, "tool_calls": tool_calls or (), "call": call}
                )
                if reply.call.prompt_token_ids is not None:
                    reply.call.prompt_token_ids = self._chain.whole_prompt(reply.call)
                    reply.call.prompt_prefix = 0
                entries.append(_Entry(turn, digest, reply))
        return entries

    def _add(self, tail: bytes, replacing: int = 0) -> None:
        line = self._head + tail
        self.lines.append(line)
        self.size += len(line) - replacing
        if self._append is not None:
            self._append(line, len(line) - replacing)


class Journal:
    """The file behind a run's tapes.

    A line is written on the loop, before its reply is used. That costs a few microseconds, and it is the
    only way that a kill can lose no reply that had arrived.
    """

    def __init__(self, directory: Path, on_error: Callable[[OSError], None]) -> None:
        self._path = directory / JOURNAL
        self._on_error = on_error
        self._tapes: dict[tuple[str, int], Tape] = {}
        self._descriptor: int | None = None
        self._written = self._needed = 0

    def load(self, is_done: Callable[[str, int], bool]) -> None:
        """Blocks. A damaged line ends the reading, since lines build on those before them."""
        for _, line in read_lines(self._path):
            try:
                task_id, sample, *_ = orjson.loads(line)
                if not is_done(task_id, sample):
                    self.tape(task_id, sample).restore(line.rstrip() + b"\n")
            except (ValueError, TypeError):
                break
        for key, tape in list(self._tapes.items()):
            try:
                tape.played()
                tape.rewind()
            except (ValueError, TypeError, LookupError):
                del self._tapes[key]
        self._needed = sum(tape.size for tape in self._tapes.values())

    def open(self) -> None:
        """Starts the file afresh, with the lines that are still needed."""
        draft = self._path.with_name(f".{JOURNAL}.new")
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            _write_all(descriptor, b"".join(line for tape in self._tapes.values() for line in tape.lines))
            draft.replace(self._path)
        except OSError:
            os.close(descriptor)
            draft.unlink(missing_ok=True)
            raise
        self.close()
        self._descriptor, self._written = descriptor, self._needed

    def tape(self, task_id: str, sample: int) -> Tape:
        if (tape := self._tapes.get((task_id, sample))) is None:
            tape = self._tapes[task_id, sample] = Tape(task_id, sample, self._append)
        return tape

    def unfinished(self) -> Iterator[tuple[str, int, list[ModelCall]]]:
        return ((*key, tape.calls()) for key, tape in self._tapes.items() if tape.lines)

    def recorded(self, episode: Episode) -> None:
        """The episode's line is on disk, so its tape is needed only if a resume will take it up again."""
        key = episode.task_id, episode.sample
        if episode.is_unfinished or (tape := self._tapes.pop(key, None)) is None:
            return
        if episode.error:  # Or --retry-failed would find these replies, and count them a second time.
            tape.forget()
        self._needed -= tape.size
        if self._descriptor is not None and self._written > 2 * self._needed + SLACK_BYTES:
            with suppress(OSError):  # The old file serves on, as when descriptors have run out.
                self.open()

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def delete_if_spent(self) -> None:
        if not any(tape.lines for tape in self._tapes.values()):
            self._path.unlink(missing_ok=True)

    def _append(self, line: bytes, growth: int) -> None:
        self._needed += growth
        if self._descriptor is not None:
            self._written += len(line)
            try:
                _write_all(self._descriptor, line)
            except OSError as error:
                self.close()
                self._on_error(error)


def _write_all(descriptor: int, content: bytes) -> None:
    while content:
        content = content[os.write(descriptor, content) :]
