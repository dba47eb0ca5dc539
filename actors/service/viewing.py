"""The viewer's two hosts: the service, where it is behind the key, and `episodes view`, which has none."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from actors.service.games import OfferedGames, Players
from actors.service.guard import VIEWER
from actors.service.parts import Parts
from actors.service.refusals import Refusal
from actors.service.replies import Json
from actors.service.sign_in import COOKIE, LIFETIME_SECONDS
from actors.viewer.library import Library
from actors.viewer.routes import api_routes, page_response
from protocol.errors import ActorsError


def viewer_routes(parts: Parts) -> list[BaseRoute]:
    async def page(request: Request) -> Response:
        """It holds no data, so it needs no key."""
        return page_response("signed-in" if parts.tickets.accept(request.scope["headers"]) else "signed-out")

    async def add_slash(_: Request) -> Response:
        return RedirectResponse(f".{VIEWER}/")

    async def sign_in(request: Request) -> Response:
        if not parts.keys.accept(request.scope["headers"]):  # Or a ticket could renew itself for ever.
            raise Refusal(401, "signing in takes the key, as X-API-Key")
        return _with_cookie(request, parts.tickets.issue(), LIFETIME_SECONDS)

    async def sign_out(request: Request) -> Response:
        return _with_cookie(request, "", 0)

    routes = [
        Route("/", page),
        Route("/sign-in", sign_in, methods=["POST"]),
        Route("/sign-out", sign_out, methods=["POST"]),
        *api_routes(Library(parts.runs.root), OfferedGames(parts)),
    ]
    return [Route(VIEWER, add_slash), Mount(VIEWER, routes=routes)]


def _with_cookie(request: Request, ticket: str, seconds: int) -> Response:
    response, is_secure = Json({}), request.url.scheme == "https"
    # With no path of its own, a cookie gets the viewer's, wherever a host or a proxy has put that.
    response.set_cookie(
        COOKIE, ticket, seconds, path=None, secure=is_secure, httponly=True, samesite="strict"
    )
    return response


def local_viewer(parts: Parts, players: Players) -> ASGIApp:
    """For a loopback socket. The Host check keeps out a site that points its own name at this machine."""

    async def page(_: Request) -> Response:
        return page_response("local")

    async def refuse(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return Json({"detail": error.detail}, error.status_code)
        return Json({"detail": str(error)}, error.status if isinstance(error, Refusal) else 422)

    def bounded(app: ASGIApp) -> ASGIApp:
        async def check(scope: Scope, receive: Receive, send: Send) -> None:
            length, limit = dict(scope.get("headers", ())).get(b"content-length", b""), parts.caps.body_bytes
            if scope.get("method") == "POST" and not (length.isdigit() and float(length) <= limit):
                too_large = Json({"detail": f"a body needs a Content-Length of up to {limit:,} bytes"}, 413)
                await too_large(scope, receive, send)
            else:
                await app(scope, receive, send)

        return check

    return Starlette(
        routes=[Route("/", page), *api_routes(Library(parts.runs.root), OfferedGames(parts, players))],
        middleware=[Middleware(TrustedHostMiddleware, ["127.0.0.1", "localhost"]), Middleware(bounded)],
        exception_handlers={ActorsError: refuse, HTTPException: refuse},
    )
