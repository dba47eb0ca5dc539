"""The contract's routes, apart from those of interactive environments."""

from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Query, Request

from actors.service.guard import NO_KEY
from actors.service.parts import Parts
from actors.service.refusals import NotAllowed, shutting_down
from actors.service.replies import Json
from actors.service.run_requests import Seed
from actors.service.task_app.dialect import VERSION, Dialect
from actors.service.task_app.env_routes import add_env_routes
from actors.service.task_app.responses import respond
from actors.service.task_app.rollout import play
from actors.service.task_app.schemas import RolloutRequest
from actors.service.task_app.sokoban import SokobanDialect

MAX_SEEDS = 256
Seeds = Annotated[list[Seed] | None, Query()]


def task_app_routes(parts: Parts) -> APIRouter:
    router = APIRouter(tags=["task app"])
    dialects = {
        name: (SokobanDialect if offer.is_sokoban else Dialect)(offer, parts.caps)
        for name, offer in parts.catalogue.offers.items()
    }

    def dialect_of(env: str | None) -> Dialect:
        return dialects[parts.catalogue.offer(env).name]

    def health_of(request: Request, when_authorized: dict[str, Any]) -> Json:
        if not parts.keys or parts.rollouts.closed:
            return Json(
                {"status": "unhealthy", "detail": shutting_down().detail if parts.keys else NO_KEY}, 503
            )
        if parts.keys.accept(request.scope["headers"]):
            return Json(when_authorized | {"authorized": True})
        return Json({"status": "healthy", "authorized": False})

    @router.post("/rollout")
    async def rollout(body: RolloutRequest, request: Request) -> Json:
        """Plays one episode. Hanging up cancels it."""
        outcome: Any = shutting_down()
        with parts.rollouts.held():
            async with anyio.create_task_group() as watching:
                watching.start_soon(_cancel_on_disconnect, request, watching.cancel_scope)
                try:
                    outcome = respond(await play(parts, dialect_of(body.env.env_name), body), parts.keys)
                except Exception as error:  # Raised here, it would be wrapped in an exception group.
                    outcome = error
                watching.cancel_scope.cancel()
        if isinstance(outcome, Exception):
            raise outcome
        return Json(outcome)

    @router.get("/")
    @router.head("/", include_in_schema=False)
    async def root() -> Json:
        return Json({"status": "ok", "service": dialect_of(None).name})

    @router.get("/health")
    async def health(request: Request) -> Json:
        return health_of(request, {"status": "healthy"})

    @router.get("/health/rollout")
    async def rollout_health(request: Request) -> Json:
        return health_of(request, {"ok": True})

    @router.post("/done")
    async def done() -> Json:
        return Json({"ok": True, "service": dialect_of(None).name})

    @router.get("/info")
    async def info(env: str | None = None) -> Json:
        overview = dialect_of(env).overview()
        shared = {name: overview[name] for name in ("dataset", "inference", "limits")}
        return Json({"service": {"task": overview["task"], "version": VERSION}, "rubrics": None, **shared})

    @router.get("/task_info")
    async def task_info(
        seed: Seeds = None, seeds: Seeds = None, env: str | None = None, difficulty: str | None = None
    ) -> Json:
        """Describes what a rollout of each seed would play."""
        dialect, asked = dialect_of(env), [*(seed or ()), *(seeds or ())]
        if not asked:
            return Json({"taskset": {"id": dialect.name, "name": dialect.title}})
        if len(asked) > MAX_SEEDS:
            raise NotAllowed(f"ask for at most {MAX_SEEDS} seeds at a time")
        config = {"difficulty": difficulty} if difficulty else {}
        infos = [await dialect.task_info(await dialect.set_up(config, each), each) for each in asked]
        return Json(infos if len(infos) > 1 else infos[0])

    add_env_routes(router, parts.sessions, dialects)
    return router


async def _cancel_on_disconnect(request: Request, scope: anyio.CancelScope) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
