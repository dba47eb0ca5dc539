"""The server's side of the three model APIs. `actors.models.dialects` has the client's side."""

from collections.abc import Iterator
from typing import Any, Protocol

from actors.agents.apis import chat, messages, responses
from actors.agents.apis.requests import Refusal, Request
from actors.models.dialects import Api
from protocol.chat import Message, Reply


class ServedApi(Protocol):
    """One API. Each of the three modules implements it."""

    def read_request(self, body: dict[str, Any]) -> Request:
        """Raises `Refusal` for what no model could be asked."""

    def write_reply(self, reply: Reply, request: Request) -> dict[str, Any]:
        """The body for a reply that came in another API."""

    def read_back(self, body: dict[str, Any]) -> Message:
        """A reply's message, as `read_request` will give it when the agent sends it back as history."""

    def events(self, body: dict[str, Any], request: Request) -> Iterator[Any]:
        """A whole reply as the data of server-sent events."""

    def error(self, refusal: Refusal) -> dict[str, Any]:
        """The body of an HTTP error."""

    def error_event(self, refusal: Refusal) -> dict[str, Any]:
        """The same for a stream that has begun."""


APIS: dict[Api, ServedApi] = {"chat": chat, "responses": responses, "messages": messages}
