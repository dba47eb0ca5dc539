"""Resuming: finding what earlier legs finished, and what must be done again."""

import hashlib
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from actors.runs.files import EPISODES, SUPERSEDED, parse_episode, read_lines
from actors.runs.images import with_references
from actors.runs.journal import Journal
from actors.runs.spill_dict import SpillDict
from actors.runs.summary_builder import SummaryBuilder
from actors.runs.superseding import count_unfinished, is_half_moved, read_superseded, supersede
from protocol.errors import ConfigError
from protocol.json_data import dumps
from protocol.records import Episode, Task


class ResumeState:
    """What a run directory already holds. It is empty until `read` reads one."""

    def __init__(self) -> None:
        self.task_count = 0
        """How many of the first tasks must be drawn to reach every task that has a record."""
        self._directory = Path()
        self._fingerprints = SpillDict()
        self._done = SpillDict()
        self._replaced = SpillDict()  # For each episode to do again, its latest offset in SUPERSEDED.
        self._to_supersede: set[int] = set()
        self._ends_cleanly = True

    def read(
        self,
        directory: Path,
        journal: Journal,
        totals: SummaryBuilder,
        *,
        retry_failed: bool,
        group_size: int | None,
    ) -> None:
        """Reads the directory into `journal` and `totals`. It blocks, and changes no file.

        `group_size` is given when a group scorer is in use: that must see an incomplete group again, whole.
        """
        self._directory = directory

        def is_final(episode: Episode) -> bool:
            return not episode.is_unfinished and not (episode.error and retry_failed)

        def is_kept(episode: Episode) -> bool:
            if not is_final(episode) or self.is_done(episode.task_id, episode.sample):
                return False
            return not group_size or bool(episode.error) or final_in_group.get(episode.task_id) == group_size

        with closing(SpillDict()) as final_in_group, closing(SpillDict()) as counted:
            for _, line in read_lines(directory / EPISODES) if group_size else ():
                if (episode := parse_episode(line)) and is_final(episode) and not counted.get(_key(episode)):
                    counted[_key(episode)] = 1
                    final_in_group[episode.task_id] = (final_in_group.get(episode.task_id) or 0) + 1
            for offset, line in read_lines(directory / EPISODES):
                self._ends_cleanly = line.endswith(b"\n")
                if (episode := parse_episode(line)) and is_kept(episode):
                    self._note_task(episode)
                    self._done[_key(episode)] = 1
                    totals.add(episode)
                else:
                    self._to_supersede.add(offset)
        journal.load(self.is_done)
        count_unfinished(self._replaced_records(), journal, totals, self.is_done)

    def supersede(self) -> None:
        """Moves the records that are not kept from `episodes.jsonl` to `superseded.jsonl`. It blocks."""
        if self._to_supersede or not self._ends_cleanly or is_half_moved(self._directory):
            supersede(self._directory, self._to_supersede)
        for offset, episode in read_superseded(self._directory):
            if not self.is_done(episode.task_id, episode.sample):
                self._replaced[_key(episode)] = offset

    def check_task(self, task: Task) -> None:
        """Refuses a task that is not the one recorded under its id."""
        recorded = self._fingerprints.get(task.id)
        if recorded is not None and recorded != _fingerprint(task):
            raise ConfigError(
                f"cannot resume {self._directory}: task {task.id!r} has changed since it was recorded; "
                f"restore it, or pay only for what changed with --reuse {self._directory} and a new --out"
            )

    def is_done(self, task_id: str, sample: int) -> bool:
        return self._done.get(f"{sample}:{task_id}") is not None

    def replaced(self, task_id: str, sample: int) -> Episode | None:
        """The latest record of an episode that is to be done again."""
        if (offset := self._replaced.get(f"{sample}:{task_id}")) is None:
            return None
        with (self._directory / SUPERSEDED).open("rb") as file:
            file.seek(offset)
            return parse_episode(file.readline(), self._directory)

    def close(self) -> None:
        for table in (self._fingerprints, self._done, self._replaced):
            table.close()

    def _replaced_records(self) -> Iterator[Episode]:
        """Those that earlier legs replaced, and then those that this one will."""
        for _, episode in read_superseded(self._directory):
            self._note_task(episode)
            yield episode
        for offset, line in read_lines(self._directory / EPISODES) if self._to_supersede else ():
            if offset in self._to_supersede and (to_replace := parse_episode(line)):
                self._note_task(to_replace)
                yield to_replace

    def _note_task(self, episode: Episode) -> None:
        self._fingerprints[episode.task_id] = _fingerprint(episode.task)
        self.task_count = max(self.task_count, episode.task_index + 1)


def _key(episode: Episode) -> str:
    return f"{episode.sample}:{episode.task_id}"


def _fingerprint(task: Task) -> int:
    encoded = with_references(dumps(task))  # A recorded task is read with references to its images.
    return int.from_bytes(hashlib.blake2b(encoded, digest_size=8).digest(), signed=True)
