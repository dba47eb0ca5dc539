"""Finding what an earlier leg finished, and clearing the way for what must be done again."""

import hashlib
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from actors.runs.files import EPISODES, SUPERSEDED, parse_episode, read_lines, sync
from actors.runs.ledger import Ledger
from actors.runs.reading import superseded_plays
from actors.runs.tally import Tally
from protocol.errors import ConfigError
from protocol.plain import dumps
from protocol.records import Episode, Task

_DONE = -1


class Progress:
    """What a run directory already holds. It is empty until `load` reads one."""

    def __init__(self) -> None:
        self._directory = Path()
        self._tasks = Ledger()
        self._episodes = Ledger()  # _DONE, or the offset in SUPERSEDED of a play that only needs scoring.

    def load(self, directory: Path, tally: Tally, *, retry_failed: bool, group_size: int | None) -> None:
        """Blocks. Afterwards `episodes.jsonl` holds only whole records that stand, and `tally` has them.

        `group_size` is given when a group scorer is in use: it must see a mended group whole.
        """
        self._directory = directory

        def stands(episode: Episode) -> bool:
            return not episode.is_unfinished and not (episode.error and retry_failed)

        set_aside = set()
        ends_cleanly = True
        with closing(Ledger()) as standing:
            if group_size:
                for _, line in read_lines(directory / EPISODES):
                    if (episode := parse_episode(line)) and stands(episode):
                        standing[episode.task_id] = (standing.get(episode.task_id) or 0) + 1
            for offset, line in read_lines(directory / EPISODES):
                ends_cleanly = line.endswith(b"\n")
                episode = parse_episode(line)
                if (
                    episode is None
                    or not stands(episode)
                    or self.is_done(episode.task_id, episode.sample)
                    or (
                        group_size and not episode.error and (standing.get(episode.task_id) or 0) < group_size
                    )
                ):
                    set_aside.add(offset)
                else:
                    self._note(episode, _DONE)
                    tally.add(episode)

        if set_aside or not ends_cleanly:
            _move_lines(directory, set_aside)
        for offset, episode in superseded_plays(directory, tally):
            if not self.is_done(episode.task_id, episode.sample):
                self._note(episode, offset)

    def check(self, task: Task) -> None:
        """Refuses a task that is not the one recorded under its id."""
        recorded = self._tasks.get(task.id)
        if recorded is not None and recorded != _fingerprint(task):
            raise ConfigError(
                f"cannot resume {self._directory}: task {task.id!r} has changed since it was recorded; "
                "restore it, or start a new run directory"
            )

    def is_done(self, task_id: str, sample: int) -> bool:
        return self._episodes.get(f"{sample}:{task_id}") == _DONE

    def played(self, task_id: str, sample: int) -> Episode | None:
        """An episode that was played to its end but has no score that stands."""
        offset = self._episodes.get(f"{sample}:{task_id}")
        if offset is None or offset == _DONE:
            return None
        with (self._directory / SUPERSEDED).open("rb") as file:
            file.seek(offset)
            episode = parse_episode(file.readline())
        return episode and replace(episode, calls=())

    def close(self) -> None:
        self._tasks.close()
        self._episodes.close()

    def _note(self, episode: Episode, state: int) -> None:
        self._episodes[f"{episode.sample}:{episode.task_id}"] = state
        self._tasks[episode.task_id] = _fingerprint(episode.task)


def _fingerprint(task: Task) -> int:
    return int.from_bytes(hashlib.blake2b(dumps(task), digest_size=8).digest(), signed=True)


def _move_lines(directory: Path, offsets: set[int]) -> None:
    """A kill at any point leaves each line in at least one of the two files."""
    draft = directory / f".{EPISODES}.new"
    with draft.open("wb") as kept, (directory / SUPERSEDED).open("ab") as superseded:
        if superseded.tell():
            superseded.write(b"\n")  # Its last line may be torn too, and blank lines are skipped.
        for offset, line in read_lines(directory / EPISODES):
            (superseded if offset in offsets else kept).write(line.rstrip(b"\r\n") + b"\n")
        sync(superseded)
        sync(kept)
    draft.replace(directory / EPISODES)
