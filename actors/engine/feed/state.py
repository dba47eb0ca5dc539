"""What a feed shares with its run: which groups are open, and whether the policy's calls may be sent."""

import secrets
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import anyio

from actors.engine.feed.epochs import Epochs
from actors.engine.feed.pacing import OpenGroup, Pacer
from actors.engine.tasks import IndexedTask
from actors.runs.feeds import VersionStats
from protocol.chat import ModelCall
from protocol.errors import ConfigError

_KEPT_VERSIONS = 10_000


@dataclass(frozen=True, slots=True)
class Position:
    """How far a feed has come, as its `state` saves it."""

    version: int = 0
    drawn: int = 0
    open: frozenset[int] = frozenset()
    """The tasks that were drawn, and neither handed over nor dropped."""
    order: str | None = None
    """The digest of the tasks' order."""
    feed: str = ""
    """The feed's id, which lasts across restarts and is in its directory's settings."""

    @classmethod
    def read(cls, state: Mapping[str, Any]) -> "Position":
        try:
            numbers = state["version"], state["drawn"], *state["open"]
            position = cls(numbers[0], numbers[1], frozenset(numbers[2:]), state["order"], state["feed"])
            if all(type(each) is int and each >= 0 for each in numbers) and isinstance(position.feed, str):
                return position
        except (KeyError, TypeError):
            pass
        raise ConfigError(f"state must be what feed.state() returned, not {state!r:.80}")

    def is_to_play(self, index: int) -> bool:
        return index >= self.drawn or index in self.open


class FeedState:
    """Admission draws through it, each model call of the policy passes it, and the `Feed` steers it."""

    def __init__(self, max_staleness: int, max_bytes: int, start: Position | None) -> None:
        self.max_bytes, self.start = max_bytes, start
        self.id = start.feed if start else secrets.token_hex(6)
        self.pacer = Pacer(max_staleness, start.version if start else 0)
        self.history = deque([VersionStats(self.pacer.version, time.time())], maxlen=_KEPT_VERSIONS)
        self.groups: dict[int, OpenGroup] = {}
        self.is_updating = False
        self.requests = 0
        """Those to the policy's model that are in flight."""
        self.failed_in_a_row: list[int] = []
        """The latest groups, if they all failed. That may be an outage, so a restart plays them again."""
        self._models: set[str] = set()
        self._order = ""
        self._drawn = start.drawn if start else 0
        self._not_drawn_again = set(start.open if start else ())
        self._changed: anyio.Event | None = None
        self._epochs: Epochs

    async def load(self, epochs: Epochs) -> None:
        self._epochs, self._order = epochs, await epochs.load()
        if self.start is not None and self.start.order != self._order:
            raise ConfigError(
                "the tasks, their weights, the seed or samples= differ from when this state was saved; "
                "restore them, or start afresh without state="
            )

    async def draw(self) -> AsyncGenerator[IndexedTask]:
        """Yields the next task whenever there is room for its group."""
        async with aclosing(self._epochs.draw()) as tasks:
            async for task in tasks:
                if self.start is None or self.start.is_to_play(task.index):
                    await self.until(lambda: self.pacer.has_room(len(self.groups)))
                    self.groups[task.index] = OpenGroup(task.index)
                    self._not_drawn_again.discard(task.index)
                    self._drawn = max(self._drawn, task.index + 1)
                    yield task

    async def play(self, index: int, play: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Plays a group in a scope of its own, so that it can be cancelled once it is stale."""
        with anyio.CancelScope() as self.groups[index].scope:
            await play()

    def position(self) -> dict[str, Any]:
        still_open = sorted(self._not_drawn_again.union(self.groups, self.failed_in_a_row))
        place = {"version": self.pacer.version, "drawn": self._drawn, "open": still_open}
        return place | {"order": self._order, "feed": self.id}

    def uses_weights(self, call: ModelCall) -> bool:
        """Whether an update concerns `call`. A judge or a simulated user may share the policy's model."""
        if call.is_policys:
            self._models.add(call.model)
        return call.model in self._models

    def begin_request(self, index: int, call: ModelCall) -> None:
        self.requests += 1
        if call.is_policys and (group := self.groups.get(index)) is not None and group.oldest_version is None:
            group.oldest_version = self.pacer.version

    def end_request(self) -> None:
        self.requests -= 1
        if self.is_updating and not self.requests:
            self.notify()

    def count_tokens(self, index: int, tokens: int) -> None:
        self.pacer.count_sampled(tokens)
        if (group := self.groups.get(index)) is not None:
            group.tokens += tokens

    async def until(self, condition: Callable[[], object]) -> None:
        """Waits until `condition` holds, which it asks again at each `notify`."""
        while not condition():
            self._changed = self._changed or anyio.Event()
            await self._changed.wait()

    def notify(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None
