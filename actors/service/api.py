"""The service's native API: background runs under /v1, and /metrics."""

from dataclasses import asdict
from typing import Annotated

from fastapi import APIRouter, Header, Query
from fastapi.responses import PlainTextResponse, StreamingResponse

from actors.service import metrics
from actors.service.events import run_events
from actors.service.json_response import JsonResponse
from actors.service.run_requests import ResumeRequest, RunRequest
from actors.service.runs import RunView
from actors.service.state import ServiceState

_EVENT_SCHEMA = {
    "type": "object",
    "properties": {"event": {"enum": ["episode", "reset", "step", "dropped", "end"]}},
}
_EVENT_STREAM_RESPONSE = {"content": {"text/event-stream": {"itemSchema": _EVENT_SCHEMA}}}
_NO_BUFFERING = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


def api_routes(state: ServiceState) -> APIRouter:
    router, runs, catalogue = APIRouter(tags=["runs"]), state.runs, state.catalogue

    @router.get("/v1/catalogue")
    async def read_catalogue() -> JsonResponse:
        """The environments, arguments, policies, agents and providers to choose from; caps and prices."""
        envs = {
            name: {
                "args": served.describe_choices(),
                "policies": list(catalogue.policies_of(await served.load({}))),
            }
            for name, served in catalogue.environments.items()
        }
        providers = {
            name: {"models": provider.models, "default_model": provider.default_model}
            for name, provider in catalogue.providers.items()
        }
        prices = {model: asdict(price) for model, price in state.budgets.prices.items()}
        return JsonResponse(
            {
                "envs": envs,
                "agents": list(catalogue.agents),
                "providers": providers,
                "caps": asdict(state.caps),
                "prices": prices,
            }
        )

    @router.post("/v1/runs", status_code=201)
    async def submit_run(request: RunRequest) -> RunView:
        """Starts a run, which continues in the background after the response."""
        return await runs.view(await runs.submit(request))

    @router.get("/v1/runs")
    async def list_runs(
        limit: Annotated[int, Query(ge=1, le=500)] = 50, before: str | None = None
    ) -> list[RunView]:
        """Lists runs, newest first. For the next page, pass the last id as `before`."""
        return await runs.newest(limit, before)

    @router.get("/v1/runs/{run_id}")
    async def read_run(run_id: str) -> RunView:
        """The run's status, and its summary so far."""
        return await runs.view(run_id)

    @router.post("/v1/runs/{run_id}/cancel")
    async def cancel_run(run_id: str) -> RunView:
        """Interrupts the run. Finished episodes are kept."""
        await runs.cancel(run_id)
        return await runs.view(run_id)

    @router.post("/v1/runs/{run_id}/resume")
    async def resume_run(
        run_id: str, retry_failed: bool = False, request: ResumeRequest | None = None
    ) -> RunView:
        """Plays the episodes that the run has not finished."""
        await runs.resume(run_id, retry_failed=retry_failed, budget=request.budget if request else None)
        return await runs.view(run_id)

    @router.get(
        "/v1/runs/{run_id}/events", response_class=StreamingResponse, responses={200: _EVENT_STREAM_RESPONSE}
    )
    async def stream_events(
        run_id: str, steps: bool = False, last_event_id: Annotated[str | None, Header()] = None
    ) -> StreamingResponse:
        """Streams each `episode` after Last-Event-ID, each live `step` if requested, and then `end`."""
        await runs.view(run_id, summary=False)
        events = run_events(runs, run_id, last_event_id, with_steps=steps)
        return StreamingResponse(events, headers=_NO_BUFFERING, media_type="text/event-stream")

    @router.get("/metrics", response_class=PlainTextResponse)
    async def read_metrics() -> PlainTextResponse:
        """Each stage's meters and each cap's use, for Prometheus."""
        await runs.disk.refresh()
        return PlainTextResponse(metrics.exposition(state), media_type=metrics.CONTENT_TYPE)

    return router
