"""`Feed`, which turns an endless run's episodes into groups for a trainer."""

import logging
import math
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio.lowlevel

from actors.engine.config import RunOptions
from actors.engine.feed.pacing import OpenGroup
from actors.engine.feed.state import FeedState, Position
from actors.engine.run import Run
from actors.runs.feeds import VersionStats
from actors.runs.summary import Summary
from actors.runs.token_rows import (
    NoTokensError,
    TokenRow,
    UntrainablePolicyError,
    baseline_of,
    reread_tokens,
    rows_of,
    sampled_tokens,
    trained_tokens,
)
from protocol.errors import ConfigError, RunStopped, explain, require_count
from protocol.logs import WATCH_LOG, log
from protocol.records import Episode

_REFUSED_OPTIONS = {
    "resume": "pass state= to go on from a checkpoint",
    "retry_failed": "a failed group is replaced by the next",
    "reuse": "earlier episodes came from other weights",
    "journal": "a feed keeps none, as its replies would be from earlier weights",
    "enough_groups": "take as many groups as you need",
    "workers": "a feed plays in this process, where it can hold calls during an update",
}
_FOR_EQUAL_REWARDS = "check the scorer, or choose tasks that the model sometimes solves"
_RECENT = 50
_NEARLY_ALL = 0.9
_SMALLEST_DIRECTORY = 2**16


@dataclass(frozen=True, slots=True)
class Group:
    """The samples of one task, as a feed hands them over."""

    episodes: Sequence[Episode]
    """All of them in order, any failed ones included."""
    rows: Sequence[TokenRow]
    """The rows of those that have a reward."""
    staleness: int
    """The feed's version when it was handed over, less the oldest that sampled any of it."""


@dataclass(frozen=True, slots=True)
class FeedSettings:
    """The arguments of `Runtime.feed` that are not a run's. Making one raises ConfigError."""

    max_staleness: int
    keep_equal: bool
    tolerance: float
    max_dropped: int
    max_bytes: int
    state: Mapping[str, Any] | None

    def __post_init__(self) -> None:
        require_count("max_staleness", self.max_staleness, least=0)
        require_count("max_dropped", self.max_dropped, least=1)
        require_count("max_bytes", self.max_bytes, least=_SMALLEST_DIRECTORY)
        if not isinstance(self.tolerance, int | float) or not 0 <= self.tolerance < math.inf:
            raise ConfigError(f"tolerance must be a number from 0 up, not {self.tolerance!r}")

    def new_state(self, options: RunOptions) -> FeedState:
        for name, why in _REFUSED_OPTIONS.items():
            if options.get(name):
                raise ConfigError(f"{name}= does not apply to a feed; {why}")
        if options.get("samples") in (None, 1) and not self.keep_equal:
            raise ConfigError(
                "a group of one has no baseline, so it is dropped; pass samples=8, say, or keep_equal=True"
            )
        return FeedState(
            self.max_staleness, self.max_bytes, None if self.state is None else Position.read(self.state)
        )


class Feed:
    """What `Runtime.feed` gives: an endless stream of groups, and the means to change weights in flight.

    Play begins with the first `take`, which tells the feed how large a batch is.
    """

    def __init__(self, run: Run, state: FeedState, settings: FeedSettings) -> None:
        self._run, self._state, self._settings, self._pacer = run, state, settings, state.pacer
        self._history = state.history
        self._recent = deque[str | None](maxlen=_RECENT)
        """For each of the latest groups, why it was dropped."""
        self._dropped_in_a_row = 0
        self._warned: set[str] = set()
        self._stopped: RunStopped | None = None
        self._is_taking = False

    @property
    def version(self) -> int:
        """The current version of the weights. It starts at 0, or where `state` was saved."""
        return self._pacer.version

    @property
    def stats(self) -> Sequence[VersionStats]:
        """Each version's figures since the feed was opened, up to 10,000. The last is the current one's."""
        return list(self._history)

    @property
    def summary(self) -> Summary:
        """The summary of every episode since the feed was opened, dropped ones included."""
        return self._run.summary()

    @property
    def path(self) -> Path | None:
        """The run directory, if the feed has one."""
        return self._run.config.out

    async def take(self, count: int) -> list[Group]:
        """Waits for `count` groups and returns them, oldest first. If it is cancelled, it takes none.

        It also waits for a slow group that would otherwise go stale, unless few tokens would be lost.

        Args:
            count: How many groups.

        Raises:
            ConfigError: Another `take` or an update is under way.
            RunStopped: The feed has stopped: a budget is spent, an error was fatal, or `max_dropped` groups
                in a row were dropped.
        """
        require_count("the number of groups", count, least=1)
        await anyio.lowlevel.checkpoint()
        if self._is_taking or self._state.is_updating:
            raise ConfigError(
                "take() cannot begin during another take() or inside updating(); await that first"
            )
        chosen: list[OpenGroup] = []

        def is_ready() -> bool:
            if not self._state.is_updating:  # Until that ends, it is not known which groups are too old.
                chosen.extend(self._pacer.choose(self._state.groups.values()) or ())
            return bool(chosen or self._stopped)

        self._is_taking = True
        self._pacer.want(count)
        self._state.notify()
        try:
            await self._state.until(is_ready)
        finally:
            self._is_taking = False
            self._pacer.want(0)
        if not chosen:
            raise self._stopped or RunStopped()
        return [self._hand_over(group) for group in chosen]

    @asynccontextmanager
    async def updating(self, version: int, *, drain: bool = False) -> AsyncIterator[None]:
        """Holds new calls to the policy's model for an `async with` block, in which you change the weights.

        Later calls are stamped with `version`, and groups that are now too old are dropped. If the block
        raises, the version stays as it was. Other runs on the runtime are not held.

        Args:
            version: The new weights' number, which is above the current one.
            drain: Whether to wait first until no request is in flight. Without it, pause your server in the
                block. A reply that spans the update then counts as old, unless the server says otherwise.

        Raises:
            ConfigError: `version` is not above the current one, or another update is under way.
        """
        require_count("the new version", version, least=self.version + 1)
        state = self._state
        if state.is_updating:
            raise ConfigError("the weights are being updated already; leave that block first")
        state.is_updating = True
        try:
            if drain:
                await state.until(lambda: not state.requests)
            yield
            self._run.note_version(self._history[-1])
            self._pacer.advance(version)
            self._history.append(VersionStats(version, time.time()))
            for group in [group for group in state.groups.values() if self._pacer.is_stale(group)]:
                self._pacer.count_stale(group.tokens)
                self._drop(group, "stale", "too old")
        finally:
            state.is_updating = False
            state.notify()

    def state(self) -> dict[str, Any]:
        """Returns JSON data to save with your checkpoint, and to pass as `state` when you restart from that.

        Groups that were handed over or dropped count as done. Those that were waiting or in play are played
        anew after a restart, with the weights that you load. So are the latest, if they all failed.
        """
        return self._state.position()

    async def gather(self) -> None:
        """Internal: the feed's own task, which takes each episode from the run until that ends."""
        try:
            while True:
                self._add(await self._run.next_episode())
        except RunStopped as stopped:
            self._stopped = stopped
        except StopAsyncIteration:
            pass
        except Exception as error:  # A bug here must not take the runtime's other runs with it.
            self._run.stop(f"the feed failed: {explain(error)}", error)
            self._stopped = RunStopped(f"the feed failed: {explain(error)}")
        finally:
            self._stopped = self._stopped or RunStopped("the feed is closed")
            self._state.notify()

    def _add(self, episode: Episode) -> None:
        # A group that the run's end cut short stays open, so that a restart plays it again.
        if (group := self._state.groups.get(episode.task_index)) is None or episode.is_unfinished:
            return
        group.episodes.append(episode)
        if len(group.episodes) == self._run.config.samples:
            group.episodes.sort(key=lambda each: each.sample)
            self._finish(group)
            self._state.notify()

    def _finish(self, group: OpenGroup) -> None:
        stats, settings = self._history[-1], self._settings
        rewards = [each.reward for each in group.episodes if each.reward is not None]
        for reward in rewards:
            stats.episodes += 1
            stats.reward = _mean_with(stats.reward, reward, stats.episodes)
        if len(rewards) > 1 or (rewards and settings.keep_equal):
            self._state.failed_in_a_row.clear()
        else:
            self._state.failed_in_a_row.append(group.index)
        if len(rewards) > 1 and max(rewards) - min(rewards) <= settings.tolerance and not settings.keep_equal:
            self._drop(group, "equal", f"equal rewards of {rewards[0]:g}")
            return
        rows, baseline, cause = list[TokenRow](), baseline_of(group.episodes), ""
        for episode in group.episodes:
            try:
                rows += rows_of(episode, baseline)
            except UntrainablePolicyError as error:
                self._run.stop(f"the feed's episodes cannot be trained on: {error}")
                return
            except NoTokensError as error:
                cause = str(error)
        if not rows or (baseline is None and not settings.keep_equal):
            self._drop(group, "failed", f"too few usable episodes ({cause})")
            return
        group.rows, self._dropped_in_a_row = rows, 0
        self._recent.append(None)

    def _drop(self, group: OpenGroup, reason: str, cause: str) -> None:
        stats = self._history[-1]
        del self._state.groups[group.index]
        if group.scope is not None:
            group.scope.cancel()
        _count(stats.dropped, reason, 1)
        _count(stats.dropped_tokens, reason, group.tokens)
        self._recent.append(cause)
        self._dropped_in_a_row += reason != "stale"
        causes = Counter(filter(None, self._recent))
        commonest = causes.most_common(1)[0][0]
        if self._dropped_in_a_row >= self._settings.max_dropped:
            remedy = _FOR_EQUAL_REWARDS if reason == "equal" else "mend that, and restart from feed.state()"
            self._run.stop(
                f"{self._dropped_in_a_row:,} groups in a row were dropped (max_dropped), "
                f"mostly for {commonest}; {remedy}"
            )
        elif causes.total() >= _NEARLY_ALL * _RECENT:
            self._warn(
                "nearly_all_groups_dropped", dropped=causes.total(), of=len(self._recent), mostly=commonest
            )
            self._recent.clear()

    def _hand_over(self, group: OpenGroup) -> Group:
        stats, staleness = self._history[-1], self._pacer.staleness(group)
        del self._state.groups[group.index]
        stats.groups += 1
        stats.staleness = _mean_with(stats.staleness, staleness, stats.groups)
        stats.max_staleness = max(stats.max_staleness or 0, staleness)
        trained, reread = sum(map(trained_tokens, group.rows)), sum(map(reread_tokens, group.rows))
        of_failed = sum(sampled_tokens(episode) for episode in group.episodes if episode.reward is None)
        stats.tokens += trained
        stats.reread_tokens += reread
        _count(stats.dropped_tokens, "failed", of_failed)
        _count(stats.dropped_tokens, "masked", group.tokens - trained - of_failed)
        if reread:
            total = sum(len(row.input_ids) for row in group.rows)
            self._warn_once("episodes_take_several_rows", reread_tokens=reread, of_a_groups=total)
        if any(math.isnan(sum(row.logprobs)) for row in group.rows):
            self._warn_once("logprobs_missing", consequence="they are NaN in the rows")
        return Group(group.episodes, group.rows, staleness)

    def _warn(self, event: str, **fields: Any) -> None:
        log(logging.WARNING, event, None, logger=WATCH_LOG, run=self._run.context.id, **fields)

    def _warn_once(self, event: str, **fields: Any) -> None:
        if event not in self._warned:
            self._warned.add(event)
            self._warn(event, **fields)


def _mean_with(mean: float | None, value: float, count: int) -> float:
    return float(value) if mean is None else mean + (value - mean) / count


def _count(counts: dict[str, int], reason: str, amount: int) -> None:
    if amount > 0:
        counts[reason] = counts.get(reason, 0) + amount
