"""Where a hook is running. A model client finds its episode here, so users pass nothing along by hand."""

import threading
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from protocol.chat import ModelCall, Reply

Ask = Callable[[ModelCall], Awaitable[Reply]]


class Resource(Protocol):
    async def aclose(self) -> None: ...


ResourceT = TypeVar("ResourceT", bound=Resource)


class Shared:
    """What all the runs of one runtime share, such as a connection pool: made on first use, closed once."""

    def __init__(self, *, lends: bool = True) -> None:
        self._resources: dict[type, Any] = {}
        self._thread = threading.get_ident() if lends else None

    @property
    def is_at_hand(self) -> bool:
        """False on a hook's thread or in its process, where it may have started an event loop of its own."""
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
    notes: list[str] = field(default_factory=list)
    """Remarks for the episode's record."""
    kept: object = None
    """Whatever the environment needs to stay alive until the episode is recorded, and no longer."""
    endpoints: dict[object, Any] = field(default_factory=dict)
    """For each model with several endpoints, the one that has this episode's prompt in its cache."""

    async def call_model(self, request: Mapping[str, Any], call: ModelCall, ask: Ask) -> Reply:
        """The engine's own sites also journal the call and hold it to the run's budget."""
        call.stage = self.stage
        self.calls.append(call)
        return await ask(call)

    def adopt(self, calls: list[ModelCall]) -> None:
        """Takes on calls that were made for this episode in another process."""
        for call in calls:
            call.stage = self.stage
        self.calls += calls

    def take_calls(self) -> list[ModelCall]:
        calls, self.calls = self.calls, []
        return calls

    def take_notes(self) -> list[str]:
        notes, self.notes = self.notes, []
        return notes


current_site: ContextVar[Site | None] = ContextVar("current_site", default=None)


def call_model(model: str, request: Mapping[str, Any], ask: Ask) -> Awaitable[Reply]:
    """Every model client's calls go through here. `request` is all that decides the reply."""
    site, call = current_site.get(), ModelCall(model)
    return ask(call) if site is None else site.call_model(request, call, ask)
