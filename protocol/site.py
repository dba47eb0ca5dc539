"""Where a hook is running. A model client finds its episode here, so users pass nothing along by hand."""

import threading
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from protocol.chat import ModelCall


class Resource(Protocol):
    async def aclose(self) -> None: ...


ResourceT = TypeVar("ResourceT", bound=Resource)


class Shared:
    """What all the runs of one runtime share, such as a connection pool: made on first use, closed once."""

    def __init__(self) -> None:
        self._resources: dict[type, Any] = {}
        self._thread = threading.get_ident()

    @property
    def is_at_hand(self) -> bool:
        """False on a hook's thread, where the hook may have started an event loop of its own."""
        return threading.get_ident() == self._thread

    def get(self, kind: type[ResourceT]) -> ResourceT:
        resource: ResourceT | None = self._resources.get(kind)
        if resource is None:
            resource = self._resources[kind] = kind()
        return resource

    async def aclose(self) -> None:
        while self._resources:
            await self._resources.popitem()[1].aclose()


@dataclass(slots=True)
class Site:
    """One episode of one run, in the stage that has it now."""

    run: str
    episode: str
    shared: Shared
    stage: str = "env"
    calls: list[ModelCall] = field(default_factory=list)
    """Model calls that no record has claimed yet."""

    def take_calls(self) -> list[ModelCall]:
        calls, self.calls = self.calls, []
        return calls


current_site: ContextVar[Site | None] = ContextVar("current_site", default=None)
