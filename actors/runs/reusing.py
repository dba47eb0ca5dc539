"""`reuse`: finding the episodes of an earlier run that a new one can take over."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import orjson

from actors.runs.files import EPISODES, parse_episode, run_directory
from actors.runs.images import with_references
from actors.runs.reading import RunReader
from actors.runs.settings import changes, without_secrets
from actors.runs.spill_dict import SpillDict
from protocol.errors import ConfigError
from protocol.interfaces import Score
from protocol.json_data import dumps
from protocol.records import Episode, Lineage, Task

PlayedPart = Callable[[Task], Any]
"""Gives all of a task that an environment's play depends on."""

OTHER_CODE = "other code"
"""In each warning about edited code, which a run that reuses that one repeats."""
_NOT_OF_PLAY = ("scorer", "group_scorer", "samples", "lineage")


class ReusedRun:
    """An index of the earlier run. Making one blocks, and raises ConfigError.

    `settings` and `leg` are the new run's. With `played_part`, a task's id and the rest of it may differ.
    """

    def __init__(
        self, path: Path, settings: Mapping[str, Any], leg: Mapping[str, Any], played_part: PlayedPart | None
    ) -> None:
        self.directory = run_directory(path)
        reader = RunReader(self.directory)
        self.header = header = reader.header
        theirs, ignored = without_secrets(header.settings), [*_NOT_OF_PLAY]
        if (theirs.get("lineage") or {}).get("kind") == "fork":
            raise ConfigError(f"{self.directory} is a fork, whose episodes are branches; reuse its source")
        # A data file's name and arguments decide only its tasks, and those are compared one by one.
        if leg["factory"] and played_part and self._recorded("factory", None) == [leg["factory"]]:
            ignored += ["env", "args"]
        before, after = (
            {name: each[name] for name in each if name not in ignored} for each in (theirs, settings)
        )
        self.changes = list(changes(before, after))
        """The settings of play that differ. If there is one, nothing is taken over."""
        if "lineage" not in theirs and self._recorded("policy_code", leg["policy_code"]) != [
            leg["policy_code"]
        ]:
            self.changes.append(f"the policy is other code, {', '.join(leg['policy_code']) or 'built in'}")
        self.doubts = [*self._doubts(leg)]
        self._is_same = {
            name: not any(changes(theirs.get(name), settings[name])) for name in _NOT_OF_PLAY[:3]
        }
        if self._recorded("scorer_code", leg["scorer_code"]) != [leg["scorer_code"]]:
            self._is_same |= {"scorer": False, "group_scorer": False}
        self._has_group_scorer = settings["group_scorer"] is not None
        self._had_group_scorer = theirs.get("group_scorer") is not None
        self._has_scorer = settings["scorer"] is not None
        self._samples, self._played_part = settings["samples"], played_part
        self._table = SpillDict()
        # Held open, because a resume of that run would replace it.
        self._file = (self.directory / EPISODES).open("rb") if (self.directory / EPISODES).exists() else None
        if not self.changes:
            self._index(reader)

    def _recorded(self, name: str, default: Any) -> list[Any]:
        """The distinct values of that option among its legs. Those of the first release have few options."""
        values = [leg.options.get(name, default) for leg in self.header.legs]
        return [each for at, each in enumerate(values) if each not in values[:at]]

    def _doubts(self, leg: Mapping[str, Any]) -> Iterator[str]:
        if self.changes:
            yield f"Nothing is taken over from {self.directory}, as {'; '.join(self.changes)}."
            return
        if edited := self.header.edited_sources(leg["sources"]):
            yield f"{edited} changed since {self.directory}, whose episodes came from {OTHER_CODE}."
        yield from (warning for warning in self.header.warnings() if OTHER_CODE in warning)
        if isinstance(policy := leg["policy"], dict) and isinstance(
            theirs := self.header.settings["policy"], dict
        ):
            used = [theirs, *filter(lambda each: isinstance(each, dict), self._recorded("policy", None))]
            if policy.get("base_url") not in [each.get("base_url") for each in used]:
                yield f"{self.directory} was played at another address; check that the model is the same."
        if any("<" in place for place in (*leg["policy_code"], *leg["scorer_code"][0])):
            yield "The policy or a scorer is a lambda or a closure, whose variables may have changed unseen."

    def _index(self, reader: RunReader) -> None:
        """Tasks that are alike are numbered in order, so that no two take over the same episodes."""
        table, count = self._table, 0
        for offset, episode in reader.read_on():
            if (key := table.get(f"id {episode.task_id}")) is None:
                # A task that was inserted before a resume has an index that another had in an earlier leg.
                key = table[f"id {episode.task_id}"] = offset
                table[f"at {episode.task_index} {self._occurrence('count', episode.task_index)}"] = key
                table[f"digest {key}"] = self._digest(episode.task)
                count = max(count, episode.task_index + 1)
            if episode.ending is not None:
                table[f"episode {key} {episode.sample}"] = offset
        for index in range(count):
            for number in range(1, (table.get(f"count {index}") or 0) + 1):
                key = table.get(f"at {index} {number}") or 0
                digest = table.get(f"digest {key}") or 0
                table[f"key {digest} {self._occurrence('theirs', digest)}"] = key

    def match(self, task: Task) -> int | None:
        """A key for the earlier run's task that is played as this one is. Call it once for each."""
        digest = self._digest(task)
        return self._table.get(f"key {digest} {self._occurrence('ours', digest)}")

    def episodes(self, key: int, index: int, task: Task) -> dict[int, Episode]:
        """By sample, as episodes of `task`: finished if their lineage is `reuse`, and else to be scored."""
        found = {sample: each for sample in range(self._samples) if (each := self._read(key, sample))}
        is_scored = {sample: self._has_same_score(each, task) for sample, each in found.items()}
        is_whole = len(found) == self._samples and all(is_scored.values()) and self._is_same["samples"]
        is_final = self._is_same["group_scorer"] and (is_whole or not self._has_group_scorer)
        taken = {}
        for sample, episode in found.items():
            keeps = is_final and is_scored[sample]
            own_score = self._own_score(episode) if is_scored[sample] else None
            taken[sample] = replace(
                episode,
                task_index=index,
                task_id=task.id,
                task=task,
                calls=(),
                own_score=episode.own_score if keeps else own_score,
                lineage=Lineage("reuse" if keeps else "rescore", self.header.id, sample, len(episode.steps)),
            )
        return taken

    def close(self) -> None:
        self._table.close()
        if self._file is not None:
            self._file.close()

    def _has_same_score(self, episode: Episode, task: Task) -> bool:
        old, new = ([each.input, each.target, each.metadata] for each in (episode.task, task))
        return self._is_same["scorer"] and episode.error is None and not episode.is_unfinished and old == new

    def _own_score(self, episode: Episode) -> dict[str, Any] | None:
        """The scorer's verdict, for a group scorer that must be called again."""
        if not (self._has_scorer and self._has_group_scorer) or self._had_group_scorer:
            return episode.own_score if self._has_group_scorer else None
        return asdict(Score(episode.reward, episode.success, episode.scores, episode.explanation))

    def _read(self, key: int, sample: int) -> Episode | None:
        if self._file is None or (offset := self._table.get(f"episode {key} {sample}")) is None:
            return None
        self._file.seek(offset)
        return parse_episode(self._file.readline(), self.directory)

    def _digest(self, task: Task) -> int:
        encoded = with_references(dumps(self._played_part(task) if self._played_part else task))
        in_order = orjson.dumps(orjson.loads(encoded), option=orjson.OPT_SORT_KEYS)
        return int.from_bytes(hashlib.blake2b(in_order, digest_size=8).digest(), signed=True)

    def _occurrence(self, kind: str, value: int) -> int:
        self._table[f"{kind} {value}"] = count = (self._table.get(f"{kind} {value}") or 0) + 1
        return count
