"""The journal: every answered model call of each unfinished episode, so that none is paid for twice.

A line is `[task_id, sample, kind, ...]`, with one of these kinds:

- `reply`: the turn, a digest of the request, the reply, and which of the turn's identical requests it was.
- `spent`: calls that count towards the episode's cost, but cannot be replayed.
- `discard`: the positions, among the episode's lines, of replies that will not be replayed after all.
- `played`: the unscored record, and the calls that are in none of its steps. It replaces the earlier lines.
- `forget`: the episode's earlier lines are void.
"""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import orjson

from actors.runs.files import JOURNAL, adapter, read_lines
from actors.runs.images import with_images, with_references
from protocol.chat import ModelCall, Reply, TokenChain
from protocol.json_data import dumps
from protocol.records import Episode

SLACK_BYTES = 4 * 2**20
"""The file is rewritten once it is this much larger than twice what unfinished episodes need."""

WriteLine = Callable[[bytes, int], None]
"""Takes a line, and by how many bytes it changes what its episode needs of the file."""


def calls_not_in(calls: Iterable[ModelCall], others: Iterable[ModelCall]) -> list[ModelCall]:
    """Those of `calls` that are not the same payment as one of `others`."""
    unmatched, missing = Counter(map(_identity, others)), []
    for call in calls:
        if unmatched[identity := _identity(call)]:
            unmatched[identity] -= 1
        else:
            missing.append(call)
    return missing


def _identity(call: ModelCall) -> Hashable:
    """Calls that version 0.1 recorded have no id."""
    return call.id or dumps([call.model, call.stage, call.usage, call.attempts])


def step_calls(episode: Episode) -> list[ModelCall]:
    """The calls that the episode paid for in its steps."""
    calls = list(episode.model_calls())
    return calls[: len(calls) - len(episode.calls)]


@dataclass(frozen=True, slots=True)
class _Entry:
    turn: int
    digest: int
    occurrence: int
    reply: Reply


class EpisodeJournal:
    """One episode's lines. It serves a retry from memory, and a resume from what the journal read back."""

    __slots__ = ("_chain", "_head", "_unreplayed", "_write_line", "lines", "size")

    def __init__(self, task_id: str, sample: int, write_line: WriteLine | None = None) -> None:
        self.lines: list[bytes] = []
        self.size = 0
        self._head = orjson.dumps([task_id, sample])[:-1]
        self._write_line = write_line
        self._chain = TokenChain()
        self._unreplayed: dict[int, _Entry] = {}

    def append(self, turn: int, digest: int, occurrence: int, reply: Reply) -> None:
        call = self._chain.shortened(reply.call, is_kept=False)
        parts = (reply.message, reply.tool_calls or None, call, reply.problem)
        content = dumps(parts if reply.body is None else (*parts, reply.body))
        self._add(b',"reply",%d,%d,%b,%d]\n' % (turn, digest, content, occurrence))

    def append_spent(self, calls: Iterable[ModelCall]) -> None:
        if costs := [call.without_tokens() for call in calls]:
            self._add(b',"spent",%b]\n' % dumps(costs))

    def append_played(self, episode: Episode, *, has_all_calls: bool = False) -> None:
        """Replaces the episode's lines with its record. `has_all_calls` skips the search for other calls."""
        others = [] if has_all_calls else calls_not_in(self.calls(), step_calls(episode))
        tail = b',"played",%b,%b]\n' % (dumps(episode), dumps([call.without_tokens() for call in others]))
        self.lines, self._chain, self._unreplayed = [], TokenChain(), {}
        self._add(tail, replacing=self.size)

    def clear(self) -> None:
        if self.lines and self._write_line is not None:
            self._write_line(self._head + b',"forget"]\n', -self.size)
        self.lines, self.size, self._chain, self._unreplayed = [], 0, TokenChain(), {}

    def played(self) -> Episode | None:
        if not self.lines or not self.lines[0].startswith(b',"played"', len(self._head)):
            return None
        episode: Episode = adapter(Episode).validate_python(orjson.loads(self.lines[0])[3])
        return episode

    def rewind(self, turn: int = 0) -> None:
        """Makes the replies from `turn` on available to `lookup`."""
        entries = ((line, entry) for line, entry in self._parse()[0].items() if entry.turn >= turn)
        self._unreplayed = dict(sorted(entries, key=lambda item: item[1].turn))

    def lookup(self, turn: int, digest: int, occurrence: int) -> Reply | None:
        """The journalled reply to a request. Within a turn, different requests match in any order."""
        for line, entry in self._unreplayed.items():
            if entry.turn > turn:
                break
            if (entry.turn, entry.digest, entry.occurrence) == (turn, digest, occurrence):
                call = entry.reply.call
                call.journal = "replayed"
                if call.prompt_token_ids is not None:  # Only now, as each list holds its whole history.
                    call.prompt_token_ids = list(call.prompt_token_ids)
                return self._unreplayed.pop(line).reply
        return None

    def first_unreplayed_turn(self) -> int | None:
        return next(iter(self._unreplayed.values())).turn if self._unreplayed else None

    def discard_unreplayed(self) -> None:
        """Gives up on the replies that were not requested again. Their calls still count."""
        lines, self._unreplayed = list(self._unreplayed), {}
        self._add(b',"discard",%b]\n' % dumps(lines))

    def calls(self) -> list[ModelCall]:
        """Every call that the episode has paid for so far."""
        (entries, spent), played = self._parse(), self.played()
        return [
            *(step_calls(played) if played else ()),
            *spent,
            *(each.reply.call.without_tokens() for each in entries.values()),
        ]

    def restore(self, line: bytes) -> None:
        """Takes a line that was written earlier or elsewhere."""
        if line.startswith((b',"played"', b',"forget"'), len(self._head)):
            self.lines, self.size = [], 0
        if not line.startswith(b',"forget"', len(self._head)):
            self.lines.append(line)
            self.size += len(line)

    def copy_line(self, line: bytes) -> None:
        """Takes a line from a worker's copy of this journal, and writes it."""
        before = self.size
        self.restore(line)
        if self._write_line is not None:
            self._write_line(line, self.size - before)

    def _parse(self) -> tuple[dict[int, _Entry], list[ModelCall]]:
        """The replies by their line, and the calls that only count. It also rebuilds the token chain."""
        entries: dict[int, _Entry] = {}
        spent: list[ModelCall] = []
        self._chain, seen = TokenChain(), Counter[tuple[int, int]]()
        for line, (_, _, kind, *rest) in enumerate(map(orjson.loads, self.lines)):
            if kind == "reply":
                turn, digest, content, *later = rest  # Version 0.1 wrote no occurrence.
                occurrence = later[0] if later else seen[turn, digest]
                entries[line] = _Entry(turn, digest, occurrence, self._reply(*content))
                seen[turn, digest] += 1
            elif kind == "discard":
                spent += (entries.pop(discarded).reply.call.without_tokens() for discarded in rest[0])
            elif kind == "spent" or rest[1:]:
                spent += map(adapter(ModelCall).validate_python, rest[-1])
        return entries, spent

    def _reply(
        self,
        message: dict[str, object],
        tool_calls: object,
        call: object,
        problem: object,
        body: object = None,
    ) -> Reply:
        fields = {"message": message, "text": message["content"], "problem": problem, "body": body}
        reply: Reply = adapter(Reply).validate_python(
            {**fields, "tool_calls": tool_calls or (), "call": call}
        )
        if reply.call.prompt_token_ids is not None:
            reply.call.prompt_token_ids = self._chain.whole_prompt(reply.call)
            reply.call.prompt_prefix = reply.call.prompt_skips = 0
        return reply

    def _add(self, tail: bytes, replacing: int = 0) -> None:
        line = self._head + tail
        self.lines.append(line)
        self.size += len(line) - replacing
        if self._write_line is not None:
            self._write_line(line, len(line) - replacing)


class Journal:
    """The file that holds the journals of a run's episodes.

    A line is written on the loop, before its reply is used. That costs a few microseconds, and it is the
    only way that a kill can lose no reply that had arrived. After a failed write, `on_error` is called, and
    the lines are kept in memory alone until `rewrite` succeeds.
    """

    def __init__(self, directory: Path, on_error: Callable[[OSError], None] = lambda error: None) -> None:
        self.has_failed = False
        self._directory, self._path = directory, directory / JOURNAL
        self._on_error = on_error
        self._episodes: dict[tuple[str, int], EpisodeJournal] = {}
        self._descriptor: int | None = None
        self._written = self._needed = 0

    def load(self, is_done: Callable[[str, int], bool]) -> None:
        """Reads the file; blocks. It stops at a damaged line, since lines build on those before them."""
        for _, line in read_lines(self._path):
            try:
                task_id, sample, *_ = orjson.loads(line)
                if not is_done(task_id, sample):
                    self.of_episode(task_id, sample).restore(
                        with_images(line, self._directory).rstrip() + b"\n"
                    )
            except (ValueError, TypeError):
                break
        for key, journal in list(self._episodes.items()):
            try:
                journal.played()
                journal.rewind()
            except (ValueError, TypeError, LookupError):
                del self._episodes[key]
        self._needed = sum(journal.size for journal in self._episodes.values())

    @contextmanager
    def rewriting(self) -> Iterator[None]:
        """Starts the file afresh with the lines that are still needed, unless the block raises."""
        draft = self._path.with_name(f".{JOURNAL}.new")
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        try:
            self._write(descriptor, b"".join(line for each in self._episodes.values() for line in each.lines))
            yield
            draft.replace(self._path)
        except BaseException:
            os.close(descriptor)
            draft.unlink(missing_ok=True)
            raise
        self.close()
        self._descriptor, self._written, self.has_failed = descriptor, self._needed, False

    def rewrite(self) -> None:
        with self.rewriting():
            pass

    def of_episode(self, task_id: str, sample: int) -> EpisodeJournal:
        if (journal := self._episodes.get((task_id, sample))) is None:
            journal = self._episodes[task_id, sample] = EpisodeJournal(task_id, sample, self._write_line)
        return journal

    def unfinished(self) -> Iterator[tuple[str, int, list[ModelCall]]]:
        return ((*key, journal.calls()) for key, journal in self._episodes.items() if journal.lines)

    def forget_if_counted(self, episode: Episode, counted: list[ModelCall]) -> None:
        """Drops an episode's lines if they hold a call that the totals have `counted` for good.

        A finished episode's lines stay in the file until its next rewrite. If that episode is done again,
        replaying them would count their calls a second time.
        """
        journal = self._episodes.get((episode.task_id, episode.sample))
        if journal is not None and len(calls_not_in(counted, journal.calls())) < len(counted):
            journal.clear()

    def recorded(self, episode: Episode) -> None:
        """The episode's line is on disk, so its journal is needed only if a resume will continue it."""
        key = episode.task_id, episode.sample
        if episode.is_unfinished or (journal := self._episodes.pop(key, None)) is None:
            return
        self._needed -= journal.size
        if self._descriptor is not None and self._written > 2 * self._needed + SLACK_BYTES:
            with suppress(OSError):  # If the rewrite fails, the old file is still good.
                self.rewrite()

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def delete_if_empty(self) -> None:
        if not any(journal.lines for journal in self._episodes.values()):
            self._path.unlink(missing_ok=True)

    def _write_line(self, line: bytes, growth: int) -> None:
        self._needed += growth
        if self._descriptor is not None:
            self._written += len(line)
            try:
                self._write(self._descriptor, line)
            except OSError as error:
                self.close()
                self.has_failed = True
                self._on_error(error)

    def _write(self, descriptor: int, lines: bytes) -> None:
        _write_all(descriptor, with_references(lines, self._directory))


def _write_all(descriptor: int, content: bytes) -> None:
    while content:
        content = content[os.write(descriptor, content) :]
