"""How any part of the service says no, without knowing the web framework."""

from typing import Any

from protocol.errors import ActorsError

RETRY_SOON = {"Retry-After": "1"}


class Refusal(ActorsError):
    """Becomes the reply `{"detail": detail}` with this status."""

    def __init__(self, status: int, detail: Any, headers: dict[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.headers = headers


class NotAllowed(Refusal):
    """The request names something that the operator did not offer, or asks for more than a cap."""

    def __init__(self, detail: str) -> None:
        super().__init__(422, detail)


def quoted(name: str) -> str:
    """A caller's word for a message: whole or not at all, since a key that was cut could not be hidden."""
    return repr(name) if len(name) <= 80 else "[too long to repeat]"


def shutting_down() -> Refusal:
    return Refusal(503, "the service is shutting down; try again when it is back", RETRY_SOON)
