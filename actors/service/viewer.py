"""Hosts the viewer: in the service, behind its key, and for `episodes view`, on loopback with no key."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.types import ASGIApp

from actors.engine.config import RunOptions
from actors.policies.chat import ChatPolicy
from actors.service.auth import Headers
from actors.service.catalogue import SEEDED_TASKS
from actors.service.errors import NotAllowed, ServiceError, quoted
from actors.service.json_response import JsonResponse
from actors.service.middleware import VIEWER
from actors.service.state import ServiceState
from actors.viewer.human import PERSON
from actors.viewer.matches import MatchSetup
from actors.viewer.routes import api_routes, page_response
from actors.viewer.store import RunStore
from protocol.errors import ActorsError
from protocol.interfaces import Environment, Picture, Policy

PoliciesFor = Callable[[Environment], Mapping[str, Policy]]
_LISTED_TASKS = 100


def viewer_routes(state: ServiceState) -> list[BaseRoute]:
    async def page(request: Request) -> Response:
        """The HTML page holds no data, so it needs no key."""
        return page_response(
            "signed-in" if state.cookie_signer.accept(request.scope["headers"]) else "signed-out"
        )

    async def add_slash(_: Request) -> Response:
        return RedirectResponse(f".{VIEWER}/")

    async def sign_in(request: Request) -> Response:
        if not state.keys.accept(request.scope["headers"]):  # A cookie must not be able to renew itself.
            raise ServiceError(401, "signing in takes the key, as X-API-Key")
        signer = state.cookie_signer
        return _with_cookie(request, signer.name, signer.issue(), signer.lifetime_seconds)

    async def sign_out(request: Request) -> Response:
        state.cookie_signer.revoke(request.scope["headers"])
        return _with_cookie(request, state.cookie_signer.name, "", 0)

    def is_signed_in(headers: Headers) -> bool:
        return state.cookie_signer.accept(headers) or state.keys.accept(headers)

    routes = [
        Route("/", page),
        Route("/sign-in", sign_in, methods=["POST"]),
        Route("/sign-out", sign_out, methods=["POST"]),
        *api_routes(RunStore(state.runs.root), CatalogueMatches(state), is_signed_in),
    ]
    return [Route(VIEWER, add_slash), Mount(VIEWER, routes=routes)]


def _with_cookie(request: Request, name: str, value: str, seconds: int) -> Response:
    response, is_secure = JsonResponse({}), request.url.scheme == "https"
    # Without a path, the cookie is scoped to the viewer's, wherever a host app or a proxy has mounted it.
    response.set_cookie(name, value, seconds, path=None, secure=is_secure, httponly=True, samesite="strict")
    return response


def local_viewer(state: ServiceState, policies_for: PoliciesFor) -> ASGIApp:
    """The app of `episodes view`, for a loopback socket. Its Host check prevents DNS rebinding."""

    async def page(_: Request) -> Response:
        return page_response("local")

    async def on_error(_: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            return JsonResponse({"detail": error.detail}, error.status_code)
        return JsonResponse({"detail": str(error)}, error.status if isinstance(error, ServiceError) else 422)

    return Starlette(
        routes=[
            Route("/", page),
            *api_routes(RunStore(state.runs.root), CatalogueMatches(state, policies_for)),
        ],
        middleware=[Middleware(TrustedHostMiddleware, ["127.0.0.1", "localhost"])],
        exception_handlers={ActorsError: on_error, HTTPException: on_error},
    )


class CatalogueMatches:
    """The viewer's `MatchProvider`: it offers the catalogue's environments, within the service's caps.

    `policies_for` gives the policies that may play an environment. By default they are the catalogue's
    policies and models.
    """

    def __init__(self, state: ServiceState, policies_for: PoliciesFor | None = None) -> None:
        self.runtime = state.runtime
        self._state = state
        self._policies_for = policies_for or self._catalogue_policies

    async def pictures(self) -> dict[str, Picture | None]:
        loaded = [await served.load({}) for served in self._state.catalogue.environments.values()]
        return {env.name: env.picture for env in loaded}

    async def menu(self, game: str | None, args: Mapping[str, Any], task: int) -> dict[str, Any]:
        """The first tasks are listed, and as many more as it takes to reach the one numbered `task`."""
        served = self._state.catalogue.environment(game)
        listed = islice(await served.tasks(args), max(_LISTED_TASKS, min(task + 1, SEEDED_TASKS)))
        providers = self._state.catalogue.providers.values()
        return {
            "games": list(self._state.catalogue.environments),
            "game": served.name,
            "choices": served.describe_choices(),
            "tasks": [each.id for each in listed],
            "policies": [name for name in self._policies_for(await served.load(args)) if name != PERSON],
            "notes": [
                f"The provider {each.name} has no model to offer here. "
                f"Start the service with --allow {each.name}.model=NAME to add one."
                for each in providers
                if each.default_model is None
            ],
        }

    async def set_up(self, game: str, args: Mapping[str, Any], task: int, lanes: list[str]) -> MatchSetup:
        served, caps = self._state.catalogue.environment(game), self._state.caps
        env = await served.load(args)
        policies: dict[str, Policy | None] = {**self._policies_for(env), PERSON: None}
        for name in lanes:
            if name not in policies:
                raise NotAllowed(f"there is no policy {quoted(name)} here; choose {', '.join(policies)}")
            if lanes.count(name) > 1:
                raise NotAllowed(f"{name} is listed twice in `lanes`; keep one")
        chosen = {name: policies[name] for name in lanes}
        # The engine chooses the task's seed, so that the task is the same in a match as in a run.
        tasks = await served.tasks(args)
        if task >= len(tasks):
            raise NotAllowed(f"there is no task {task:,} here; choose one from 0 to {len(tasks) - 1:,}")
        options = self._state.budgets.for_one_episode() | RunOptions(max_turns=caps.steps)
        return MatchSetup(env, tasks[task], chosen, options, caps.idle_seconds)

    @contextmanager
    def reserve(self, lanes: int) -> Iterator[None]:
        """A match counts as a run, and each of its lanes as an open environment."""
        with self._state.runs.capacity.slot(), ExitStack() as slots:
            for _ in range(lanes):
                slots.enter_context(self._state.sessions.capacity.slot())
            yield

    def redact(self, text: str) -> str:
        return self._state.keys.redact_text(text)

    def _catalogue_policies(self, env: Environment) -> dict[str, Policy]:
        policies = self._state.catalogue.policies_of(env)
        for provider in self._state.catalogue.providers.values():
            default = [provider.default_model] if provider.default_model else []
            for name in provider.models or default:
                model, title = provider.model(name), f"{provider.name}:{name}"
                policies[title] = ChatPolicy(model)
                policies |= {f"{way} with {title}": make(model) for way, make in env.model_policies.items()}
        return policies
