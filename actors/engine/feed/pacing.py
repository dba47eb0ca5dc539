"""When a feed admits a group, and when it hands a batch over. Nothing here waits or plays."""

from collections.abc import Collection
from dataclasses import dataclass, field

import anyio

from actors.runs.token_rows import TokenRow
from protocol.records import Episode

STALE_SHARE = 0.03
"""The share of sampled tokens that may be lost as stale, to spare the trainer a wait for slow groups."""


@dataclass(slots=True, eq=False)
class OpenGroup:
    """A group from its admission until it is handed over or dropped."""

    index: int
    scope: anyio.CancelScope | None = None
    episodes: list[Episode] = field(default_factory=list)
    rows: list[TokenRow] = field(default_factory=list)
    """It is ready for the trainer once it has some."""
    oldest_version: int | None = None
    """None until its first call is sent."""
    tokens: int = 0
    """How many it has sampled so far."""


class Pacer:
    """Learns the trainer's batch, which is the groups that it takes at one version, and its stride."""

    def __init__(self, max_staleness: int, version: int) -> None:
        self.version = version
        self._max_staleness = max_staleness
        self._last_batch = self._largest_take = self._taken = self._wanted = 0
        self._sampled_tokens = self._stale_tokens = 0
        self._stride = 1
        """By how much the version rose between the last two batches."""
        self._batch_version = version

    def staleness(self, group: OpenGroup) -> int:
        return 0 if group.oldest_version is None else self.version - group.oldest_version

    def is_stale(self, group: OpenGroup) -> bool:
        return self.staleness(group) > self._max_staleness

    def has_room(self, open_groups: int) -> bool:
        """Whether the trainer would reach one more group before that is too old."""
        since = self.version - self._batch_version
        until_next = max(0, self._stride - since) if since else 0
        batches = (self._max_staleness - until_next) // self._stride + 1
        # The second bound is for a caller that goes on taking and never updates.
        most = min(self._batch * batches - self._taken, max(self._last_batch, self._largest_take) * batches)
        return open_groups < most

    def want(self, count: int) -> None:
        if count and self.version > self._batch_version:
            self._stride, self._batch_version = self.version - self._batch_version, self.version
        self._wanted, self._largest_take = count, max(self._largest_take, count)

    def choose(self, groups: Collection[OpenGroup]) -> list[OpenGroup] | None:
        """The oldest groups that are ready, or None if the trainer is to wait."""
        by_age = sorted(groups, key=lambda group: (-self.staleness(group), group.index))
        ready = [group for group in by_age if group.rows][: self._wanted]
        if len(ready) < self._wanted or self._had_better_wait(ready, by_age):
            return None
        self._taken += len(ready)
        return ready

    def count_sampled(self, tokens: int) -> None:
        self._sampled_tokens += tokens

    def count_stale(self, tokens: int) -> None:
        self._stale_tokens += tokens

    def advance(self, version: int) -> None:
        self.version, self._last_batch, self._taken = version, self._taken or self._last_batch, 0
        if self._wanted:  # A take that began before the update gets its batch at this version.
            self.want(self._wanted)

    @property
    def _batch(self) -> int:
        return max(self._last_batch, self._taken + self._wanted)

    def _had_better_wait(self, chosen: list[OpenGroup], by_age: list[OpenGroup]) -> bool:
        """Whether older groups are still in play, and going on without them would lose too many tokens."""
        taken, batch = set(chosen), self._batch
        left = [group for group in by_age if group not in taken]
        if not left or self.staleness(left[0]) <= self.staleness(chosen[-1]):
            return False
        ahead, lost = self._taken + len(chosen), 0
        for group in left:
            if self.staleness(group) + ahead // batch * self._stride > self._max_staleness:
                lost += group.tokens
            else:
                ahead += 1
        return lost > 0 and self._stale_tokens + lost > STALE_SHARE * self._sampled_tokens
