"""An episode's context as it is seen from a hook's own thread or process."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from protocol.chat import ModelCall, Reply
from protocol.context import EpisodeContext, Exchanged, Trouble
from protocol.sandboxes import SandboxOptions


@dataclass(slots=True, kw_only=True)
class RemoteContext(EpisodeContext):
    """Forwards each step of a model call to the episode's real context, on the runtime's event loop.

    So a call from anywhere is journalled, budgeted and recorded by the same code. Only the request itself is
    sent from here.
    """

    invoke: Callable[..., Any]
    """Takes a method's name and arguments, and blocks until the real context has answered."""

    def open_call(self, call: ModelCall, digest: int | None) -> Reply | None:
        replayed: Reply | None = self.invoke("open_call", call, digest)
        return replayed

    async def may_send(self, call_id: int) -> bool:
        return bool(self.invoke("may_send", call_id))

    def call_waits(self, call_id: int, was_sent: bool) -> None:
        self.invoke("call_waits", call_id, was_sent)

    def close_call(self, call: ModelCall, reply: Reply | None) -> None:
        self.invoke("close_call", call, reply)

    def weights_version(self) -> int | None:
        version: int | None = self.invoke("weights_version")
        return version

    def begin_wait(self, waiter: int, trouble: Trouble) -> bool:
        return bool(self.invoke("begin_wait", waiter, trouble))

    def end_wait(self, waiter: int) -> None:
        self.invoke("end_wait", waiter)

    def add_exchange(self, exchanged: Exchanged) -> None:
        self.invoke("add_exchange", exchanged)

    def sandbox_options(self) -> SandboxOptions:
        options: SandboxOptions = self.invoke("sandbox_options")
        return options

    def add_note(self, note: str) -> None:
        self.invoke("add_note", note)
