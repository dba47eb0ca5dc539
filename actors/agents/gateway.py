"""The loopback server that agents call as if it were their provider. Importing this imports aiohttp's."""

import logging
import socket
from typing import Any

import anyio
from aiohttp import web

from actors.agents.apis import APIS, ServedApi
from actors.agents.apis.requests import Refusal, Request
from actors.agents.session import Call, Session, TurnOver, as_refusal, name_of
from actors.models.dialects import Api
from protocol.chat import POLICY
from protocol.images import estimate_tokens
from protocol.json_data import dumps

MAX_BODY_BYTES = 64 * 2**20
KEEP_ALIVE_SECONDS = 20.0
"""A stream that has waited for so long is begun, and then gets a comment at this interval."""

_ROUTES: dict[str, Api] = {"/chat/completions": "chat", "/responses": "responses", "/messages": "messages"}
_COUNT_TOKENS = "/messages/count_tokens"
_FEATURE_HEADERS = ("Anthropic-Beta", "Openai-Beta")
_NO_RETRY = {"x-should-retry": "false"}
_STREAM_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}


class Gateway:
    """A runtime's resource. Making one binds a port, and `start` begins to answer on it."""

    def __init__(self) -> None:
        self.sessions: dict[str, Session] = {}
        """By their secrets."""
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        self.port: int = self._listener.getsockname()[1]
        self._runner: web.ServerRunner | None = None
        self._starting = anyio.Lock(fast_acquire=True)

    async def start(self) -> None:
        async with self._starting:
            if self._runner is None:
                with anyio.CancelScope(shield=True):
                    logger = logging.getLogger("actors.gateway")
                    server = web.Server(
                        self._handle, handler_cancellation=True, access_log=None, logger=logger
                    )
                    self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
                    await self._runner.setup()
                    await web.SockSite(self._runner, self._listener, backlog=4096).start()

    async def aclose(self) -> None:
        with self._listener:
            if self._runner is not None:
                await self._runner.cleanup()

    async def _handle(self, http: web.BaseRequest) -> web.StreamResponse:
        # Only the end counts, so one base URL serves the SDKs that add /v1 and those that do not.
        path = http.path.rstrip("/")
        api = next((api for route, api in _ROUTES.items() if path.endswith(route)), None)
        served = APIS[api or ("messages" if "anthropic-version" in http.headers else "chat")]
        try:
            session = self._session_of(http)
            if http.method == "GET" and "/models/" in f"{path}/":
                return _json(_models(session, path.partition("/models")[2].lstrip("/")))
            if http.method != "POST":  # Programs try routes that they can do without, such as a WebSocket.
                raise _no_route(http)
            try:
                return await _post(http, session, api)
            except Refusal as refusal:
                raise session.refuse(refusal) from None
        except (Refusal, TurnOver) as error:
            return _error(served, error)

    def _session_of(self, http: web.BaseRequest) -> Session:
        bearer = http.headers.get("Authorization", "").rpartition(" ")[2]
        for secret in (bearer, http.headers.get("x-api-key"), http.headers.get("api-key")):
            if secret and (session := self.sessions.get(secret)):
                return session
        raise Refusal(
            "this key is wrong, or its episode is over; use context.api_key, or in a program OPENAI_API_KEY",
            401,
            "invalid_api_key",
        )


async def _post(http: web.BaseRequest, session: Session, api: Api | None) -> web.StreamResponse:
    if http.path.endswith(_COUNT_TOKENS):
        return _json({"input_tokens": estimate_tokens(dumps(await _read_body(http, session)))})
    if api is None:
        raise _no_route(http)
    body = await _read_body(http, session)
    request = session.read(api, body)
    request.headers = {name: http.headers[name] for name in _FEATURE_HEADERS if name in http.headers}
    call = session.submit(request, is_retry=http.headers.get("x-stainless-retry-count", "0") != "0")
    try:
        stream = await _wait(http, call, is_streamed=bool(body.get("stream")))
    except BaseException:
        call.has_client = False
        raise
    if call.body:
        session.stored.add(api, body, call.body)
    return await _answer(request, call, stream)


def _no_route(http: web.BaseRequest) -> Refusal:
    routes = ", ".join(f"/v1{route}" for route in _ROUTES)
    return Refusal(f"{http.method} {http.path:.100} is not served; only {routes} are", 404, "not_found")


async def _read_body(http: web.BaseRequest, session: Session) -> dict[str, Any]:
    too_large = Refusal(
        f"a request may be {MAX_BODY_BYTES >> 20} MiB at most; send less", 413, "request_too_large"
    )
    if (http.content_length or 0) > MAX_BODY_BYTES:
        raise too_large
    if http.headers.get("Expect", "").lower() == "100-continue":
        await http.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    chunks, size = [], 0
    try:
        while chunk := await http.content.readany():
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_BODY_BYTES:
                raise too_large
    except web.RequestPayloadError:
        raise Refusal("the request's body cannot be decoded; send it uncompressed") from None
    return session.bodies.parse(session.scrub(b"".join(chunks)))


async def _wait(http: web.BaseRequest, call: Call, *, is_streamed: bool) -> web.StreamResponse | None:
    """Waits for the call to end. Returns the stream, if one had to be begun to keep its client waiting."""
    if not is_streamed:
        await call.done.wait()
        return None
    stream = None
    while True:
        with anyio.move_on_after(KEEP_ALIVE_SECONDS):
            await call.done.wait()
            return stream
        if stream is None:
            await (stream := web.StreamResponse(headers=_STREAM_HEADERS)).prepare(http)
        await stream.write(b": waiting\n\n")


async def _answer(request: Request, call: Call, stream: web.StreamResponse | None) -> web.StreamResponse:
    """A stream is sent once its reply is whole and journalled, so the agent never acts on half of one."""
    served = APIS[request.api]
    if isinstance(call.outcome, Exception):
        if stream is None:
            return _error(served, call.outcome)
        frames = _frame(served.error_event(as_refusal(call.outcome)))
    elif request.body.get("stream"):
        frames = b"".join(map(_frame, served.events(call.body, request)))
    else:
        return _json(call.body)
    if stream is None:
        return web.Response(body=frames, headers=_STREAM_HEADERS)
    await stream.write_eof(frames)
    return stream


def _frame(event: Any) -> bytes:
    if isinstance(event, str):
        return b"data: %b\n\n" % event.encode()
    name = b"event: %b\n" % event["type"].encode() if "type" in event and "choices" not in event else b""
    return b"%bdata: %b\n\n" % (name, dumps(event))


def _models(session: Session, name: str) -> dict[str, Any]:
    """In a form that both OpenAI's and Anthropic's SDK read. Any one name exists, as any is answered."""

    def entry(name: str) -> dict[str, Any]:
        for_openai = {"object": "model", "created": 0, "owned_by": "episode-actors"}
        for_anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
        return {"id": name, **for_openai, **for_anthropic}

    names = [name_of(model) if role == POLICY else role for role, model in session.models.items()]
    return entry(name) if name else {"object": "list", "data": [*map(entry, names)], "has_more": False}


def _error(served: ServedApi, error: Exception) -> web.Response:
    refusal = error if isinstance(error, Refusal) else as_refusal(error)
    return _json(served.error(refusal), refusal.status, _NO_RETRY)


def _json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=dumps(body), status=status, headers=headers, content_type="application/json")
