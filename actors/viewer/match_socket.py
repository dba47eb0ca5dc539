"""The WebSocket over which a page starts a match, watches it and moves. The match lasts as long as it does.

A streamed response would hold one of the six connections that a browser allows to a host, and six open
matches would leave none for a move.

The page sends `_Settings`, and then any `_Command`s. It is sent `{"event": ..., "data": ...}` for each of the
events of `Match`, or `refused` if the match may not start or go on.
"""

import hmac
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Annotated, Any

import anyio
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.websockets import WebSocket, WebSocketDisconnect

from actors.viewer.listing import Count, Text
from actors.viewer.matches import Match, MatchProvider
from protocol.errors import ActorsError, ConfigError, InvalidAction, explain
from protocol.json_data import dumps, to_json_data

MAX_LANES = 6
_OPENING_SECONDS = 10
_SIGN_IN_CHECK_SECONDS = 1

IsSignedIn = Callable[[Iterable[tuple[bytes, bytes]]], bool]
"""Whether the headers that opened a socket would still be let in."""


class _Settings(BaseModel):
    """A page's first message."""

    model_config = ConfigDict(extra="forbid")

    token: Text
    game: Text
    args: dict[str, Any] = {}
    task: Count = 0
    seed: Count = 0
    lanes: Annotated[list[Text], Field(min_length=1, max_length=MAX_LANES)]
    pause: Annotated[float, Field(ge=0, le=5)] = 0.5


class _Command(BaseModel):
    """Any later message."""

    model_config = ConfigDict(extra="forbid")

    move: Annotated[str, Field(max_length=65_536)] | None = None
    drop: Text | None = None
    """A lane to go on without."""
    paused: bool | None = None
    stop: bool = False


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    return f"{'.'.join(map(str, problem['loc'])) or 'the message'}: {problem['msg']}"


class MatchSockets:
    def __init__(self, provider: MatchProvider, is_signed_in: IsSignedIn) -> None:
        self._provider, self._is_signed_in = provider, is_signed_in
        self.token = secrets.token_urlsafe(18)
        """What a page must send first. Any site's page can open a WebSocket, but only ours can read this."""

    async def serve(self, websocket: WebSocket) -> None:
        """The socket is closed last, so a page that sees it close knows that the match's capacity is free."""
        await websocket.accept()
        page = _Page(websocket)
        try:
            page.check_origin()
            with anyio.move_on_after(_OPENING_SECONDS) as opening:
                first = await page.receive()
            if not opening.cancelled_caught and first is not None:
                await self._play(page, _Settings.model_validate_json(first))
        except ValidationError as error:
            await page.send("refused", {"message": self._provider.redact(first_problem(error))})
        except ActorsError as error:
            await page.send("refused", {"message": self._provider.redact(str(error))})
        await page.close()

    async def _play(self, page: "_Page", settings: _Settings) -> None:
        if not hmac.compare_digest(settings.token.encode(), self.token.encode()):
            raise ConfigError("this page was not served by this viewer; reload it")
        provider, args = self._provider, to_json_data(settings.args, "args")
        setup = await provider.set_up(settings.game, args, settings.task, settings.lanes)
        match = Match(setup, settings.pause, page.send)
        with provider.reserve(len(settings.lanes)):
            async with match.started(provider.runtime, settings.seed), anyio.create_task_group() as playing:
                playing.start_soon(self._obey, page, match, playing.cancel_scope)
                playing.start_soon(self._end_at_sign_out, page, playing.cancel_scope)
                await match.send_events()
                playing.cancel_scope.cancel()

    async def _end_at_sign_out(self, page: "_Page", playing: anyio.CancelScope) -> None:
        """Models play on without any command, so it is not enough to check each command."""
        while await self._may_go_on(page):  # noqa: ASYNC110 - a cookie also expires, with no event.
            await anyio.sleep(_SIGN_IN_CHECK_SECONDS)
        playing.cancel()

    async def _may_go_on(self, page: "_Page") -> bool:
        if not (is_signed_in := self._is_signed_in(page.headers)):
            await page.send("refused", {"message": "You are signed out, so this match has ended."})
        return is_signed_in

    async def _obey(self, page: "_Page", match: Match, playing: anyio.CancelScope) -> None:
        """Carries out the page's commands. When the page stops or leaves, it cancels `playing`."""
        while (message := await page.receive()) is not None and await self._may_go_on(page):
            try:
                command = _Command.model_validate_json(message)
                if command.stop:
                    break
                if command.drop is not None:
                    match.drop(command.drop)
                if command.paused is not None:
                    match.set_paused(command.paused)
                if command.move is not None:
                    match.human.submit_move(command.move)
            except Exception as error:  # The game's own `read` may raise anything.
                await page.send(
                    "move_refused", {"message": self._provider.redact(_reason(error)), "again": True}
                )
        playing.cancel()


def _reason(error: Exception) -> str:
    if isinstance(error, ValidationError):
        return first_problem(error)
    return str(error) if isinstance(error, ActorsError | InvalidAction) else explain(error)


class _Page:
    """The socket's other end. Once it has left, what is sent to it is dropped."""

    def __init__(self, websocket: WebSocket) -> None:
        self._websocket = websocket
        self.headers = websocket.headers.raw

    def check_origin(self) -> None:
        """Raises ConfigError for another site's page. Only a browser sends an origin, and it always does."""
        headers = self._websocket.headers
        hosts = f"{headers.get('host', '')},{headers.get('x-forwarded-host', '')}".lower().split(",")
        origins = {f"{scheme}://{host.strip()}" for scheme in ("http", "https") for host in hosts}
        if "origin" in headers and headers["origin"].lower() not in origins:
            raise ConfigError(
                "this page is from another address than the viewer's; "
                "a proxy must pass on the Host header, or set X-Forwarded-Host"
            )

    async def receive(self) -> str | bytes | None:
        """None when the page has left."""
        message = await self._websocket.receive()
        return None if message["type"] == "websocket.disconnect" else message.get("text") or b""

    async def send(self, event: str, data: dict[str, Any]) -> None:
        with suppress(WebSocketDisconnect, RuntimeError, OSError):
            await self._websocket.send_text(dumps({"event": event, "data": data}).decode())

    async def close(self) -> None:
        with suppress(WebSocketDisconnect, RuntimeError, OSError):
            await self._websocket.close()
