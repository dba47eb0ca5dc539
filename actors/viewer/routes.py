"""The viewer's routes. The host app must authenticate, and handle ActorsError."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import anyio.to_thread
from pydantic import BaseModel, ConfigDict, Json, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import BaseRoute, Route, WebSocketRoute

from actors.viewer.comparisons import ComparisonQuery, comparison_view, pair_view
from actors.viewer.episode_views import episode_view, find_episode, transcript_view
from actors.viewer.feed import feed_view
from actors.viewer.index import FileReplaced
from actors.viewer.listing import Count, Query, Text, tasks_in_group
from actors.viewer.match_socket import MAX_LANES, IsSignedIn, MatchSockets, first_problem
from actors.viewer.matches import MatchProvider
from actors.viewer.page import Mode, content_security_policy, render
from actors.viewer.run_views import breakdown_view, run_view, runs_view
from actors.viewer.store import NotFound, RunStore
from actors.viewer.suites import suite_view
from protocol.errors import ConfigError, ContractError
from protocol.json_data import dumps, to_json_data

_TRIES = 4
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
}


class _Params(BaseModel):
    model_config = ConfigDict(extra="forbid")


class _PageParams(_Params):
    page: Count = 0


class _EpisodeParams(Query):
    task: str
    sample: Count = 0


class _TranscriptParams(_Params):
    run: Text
    task: str
    sample: Count = 0
    start: Count = 0


class _PairParams(ComparisonQuery):
    task: str


class _SuiteParams(_Params):
    suite: Text


class _MenuParams(_Params):
    game: Text | None = None
    args: Json[dict[str, Any]] = {}
    task: Count = 0


ParamsT = TypeVar("ParamsT", bound=BaseModel)


def page_response(mode: Mode) -> Response:
    policy = f"{content_security_policy(mode)}; frame-ancestors 'none'"
    return HTMLResponse(render(mode), headers=_HEADERS | {"Content-Security-Policy": policy})


def api_routes(
    store: RunStore, provider: MatchProvider, is_signed_in: IsSignedIn = lambda headers: True
) -> list[BaseRoute]:
    sockets = MatchSockets(provider, is_signed_in)

    def run(query: Query) -> Any:
        among = tasks_in_group(store, query)
        with store.index(query.run) as index:
            return run_view(index, query, among) | {"title": store.title(query.run)}

    async def episode(params: _EpisodeParams) -> Any:
        pictures = await provider.pictures()

        def read(query: _EpisodeParams) -> Any:
            among = tasks_in_group(store, query)
            with store.index(query.run) as index:
                view = episode_view(index, query.task, query.sample, pictures, query, among)
            return view | {"title": store.title(query.run)}

        return await _on_a_thread(read, params)

    def transcript(params: _TranscriptParams) -> Any:
        with store.index(params.run) as index:
            found = find_episode(index, params.task, params.sample)
        # Formatting may be slow, and the run's other pages need the index meanwhile.
        return transcript_view(found, params.start)

    async def menu(params: _MenuParams) -> Any:
        offered = await provider.menu(params.game, to_json_data(params.args, "args"), params.task)
        return offered | {"max_lanes": MAX_LANES, "token": sockets.token}

    return [
        _reading("runs", _PageParams, lambda params: runs_view(store, params.page)),
        _reading("run", Query, run),
        _reading("breakdown", Query, lambda query: breakdown_view(store, query.run, query.by)),
        _reading("feed", Query, lambda query: feed_view(store.directory(query.run))),
        _route("episode", _EpisodeParams, episode),
        _reading("transcript", _TranscriptParams, transcript),
        _reading("comparison", ComparisonQuery, lambda query: comparison_view(store, query)),
        _reading("pair", _PairParams, lambda params: pair_view(store, params, params.task)),
        _reading("suite", _SuiteParams, lambda params: suite_view(store, params.suite)),
        _route("menu", _MenuParams, menu),
        WebSocketRoute("/api/match", sockets.serve),
    ]


def _reading(view: str, params_type: type[ParamsT], read: Callable[[ParamsT], Any]) -> Route:
    """A route whose handler blocks."""
    return _route(view, params_type, partial(_on_a_thread, read))


async def _on_a_thread(read: Callable[[ParamsT], Any], params: ParamsT) -> Any:
    """Reads again if the run's records were replaced meanwhile, as a training feed's often are."""
    for _ in range(_TRIES - 1):
        with suppress(FileReplaced):
            return await anyio.to_thread.run_sync(read, params)
    return await anyio.to_thread.run_sync(read, params)


def _route(view: str, params_type: type[ParamsT], handler: Callable[[ParamsT], Awaitable[Any]]) -> Route:
    """A route that validates its query as `params_type`, and maps the handler's errors to HTTP."""

    async def endpoint(request: Request) -> Response:
        try:
            params = params_type.model_validate(dict(request.query_params))
        except ValidationError as error:
            raise ConfigError(first_problem(error)) from None
        try:
            result = await handler(params)
        except NotFound as error:
            raise HTTPException(404, str(error)) from None
        except ContractError as error:
            raise ConfigError(str(error)) from None
        except OSError as error:
            raise HTTPException(409, f"the run cannot be read: {error.strerror}") from None
        return Response(dumps(result), headers=_HEADERS, media_type="application/json")

    return Route(f"/api/{view}", endpoint, methods=["GET"])
