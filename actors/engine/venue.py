"""Where a run's groups are played: on its own runtime, or by workers."""

from collections.abc import Callable, Coroutine
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import Any, Protocol

from actors.engine.crew import Crew
from actors.engine.group import Group, Member
from actors.engine.tasks import Drawn
from protocol.records import Episode

Settle = Callable[[Episode], None]


class Venue(Protocol):
    async def prepare(self) -> None:
        """Raises ConfigError if it will not be able to play."""

    def serving(self) -> AbstractAsyncContextManager[object]:
        """The block within which it plays."""

    def play(self, drawn: Drawn, members: list[Member]) -> Coroutine[Any, Any, None]:
        """Settles each member exactly once, even if it is cancelled."""

    async def aclose(self) -> None: ...


class Here:
    def __init__(self, crew: Crew, settle: Settle) -> None:
        self._crew, self._settle = crew, settle
        self._prepared: list[Any] = []

    async def prepare(self) -> None:
        plan = self._crew.plan
        for hook in (plan.env.factory, plan.scorer, plan.group_scorer):
            if prepare := getattr(hook, "prepare_run", None):
                self._prepared.append(hook)
                await prepare(self._crew.stages.shared)

    def serving(self) -> AbstractAsyncContextManager[object]:
        return nullcontext()

    def play(self, drawn: Drawn, members: list[Member]) -> Coroutine[Any, Any, None]:
        return Group(self._crew, drawn, self._settle).play(members)

    async def aclose(self) -> None:
        for hook in self._prepared:
            if finish := getattr(hook, "finish_run", None):
                await finish(self._crew.stages.shared)
