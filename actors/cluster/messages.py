"""What a driver and a worker say to each other, and the post that carries it."""

import pickle
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import anyio

from actors.engine.budgets import Spent
from actors.engine.tasks import Drawn
from actors.isolation.shipping import ship
from actors.runs.pace import Meter
from actors.threads import Threads
from protocol.records import Episode


class Place(NamedTuple):
    """Which of the run's workers this is."""

    run_id: str
    number: int
    of: int


class Play(NamedTuple):
    drawn: Drawn
    members: list[tuple[int, list[bytes], Episode | None]]
    """Each sample, with the lines of its tape, and its episode if only scoring is left."""


class Cancel(NamedTuple):
    pass


class Ready(NamedTuple):
    problem: str | None


class Journalled(NamedTuple):
    task_id: str
    sample: int
    line: bytes


class Settled(NamedTuple):
    record: bytes
    """As JSON, which is read several times faster than a pickle of frozen dataclasses."""


class Load(NamedTuple):
    meters: dict[str, Meter]
    spent: Spent
    cpu_seconds: float


class Stop(NamedTuple):
    """To a worker: start no more model calls. From one: none of mine is in flight, and none will be."""

    reason: str


class Link(Protocol):
    """A two-way pipe. Both calls block, and raise EOFError or OSError once the other end is gone."""

    def send_bytes(self, content: bytes, /) -> None: ...

    def recv_bytes(self) -> bytes: ...


class Post:
    """Sends in batches: whatever gathers during one send goes in the next.

    It needs no bound of its own, since all that it carries belongs to episodes that hold a slot.
    """

    def __init__(self, link: Link, threads: Threads) -> None:
        self._link, self._threads = link, threads
        self._outgoing: list[Any] = []
        self._has_mail = anyio.Event()

    def send(self, message: Any) -> None:
        self._outgoing.append(message)
        self._has_mail.set()

    async def deliver(self) -> None:
        """Runs until the link breaks."""
        with suppress(EOFError, OSError):
            while True:
                await self._has_mail.wait()
                batch, self._outgoing, self._has_mail = self._outgoing, [], anyio.Event()
                await self._threads.call(self._link.send_bytes, ship(batch))

    async def receive(self) -> list[Any]:
        """The next batch, or an empty one if the link is broken."""
        try:
            batch: list[Any] = pickle.loads(await self._threads.call(self._link.recv_bytes))
        except (EOFError, OSError):
            return []
        return batch
