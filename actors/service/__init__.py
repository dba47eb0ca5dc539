"""The HTTP service. Importing this package does not import FastAPI.

- `app` builds the ASGI app around one `state.ServiceState`.
- `middleware` and `auth` check every request, and `errors` holds the ways to reject one.
- `catalogue` holds what a request may name, and `caps` how much it may ask for.
- `budgets` limits what runs and rollouts spend, and `disk` what runs store.
- `runs` and `sessions` hold what outlives a request.
- The routes are in `api` (/v1 and /metrics), `task_app`, `openenv` and `viewer`.
"""

import os
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from actors.engine.runtime import Runtime
from actors.runs.prices import Price
from protocol.errors import missing_extra
from protocol.interfaces import EnvFactory, Environment, Policy

if TYPE_CHECKING:
    from actors.service.app import Service


def create_service(
    runtime: Runtime,
    envs: Sequence[str] | Mapping[str, str | Environment | EnvFactory] = ("sokoban",),
    *,
    args: Mapping[str, Mapping[str, Any]] | None = None,
    allow: Mapping[str, Mapping[str, Collection[Any]]] | None = None,
    policies: Mapping[str, Policy] | None = None,
    providers: Mapping[str, str | Mapping[str, Any] | None] | None = None,
    keys: Sequence[str] | None = None,
    runs: str | os.PathLike[str] = "runs",
    cors_origins: Sequence[str] = (),
    caps: Mapping[str, float] | None = None,
    prices: Mapping[str, Price] | None = None,
    agents: Mapping[str, Any] | None = None,
) -> "Service":
    """Creates an ASGI app that serves rollouts, background runs and interactive environments on `runtime`.

    Mount the app in FastAPI or Starlette, and enter it with `async with`, inside the runtime's own block.
    Entering it loads the environments. Leaving it waits up to the cap `drain_seconds` for work in progress,
    and interrupts the rest. It needs the `serve` extra.

    Args:
        runtime: The runtime that plays every request. Your own code can use it at the same time.
        envs: The environments to serve: references that `load_environment` takes, or a mapping from a name to
            a reference, an `Environment` or an environment class. The first is a request's default.
        args: Fixed arguments for each environment, as in `{"sokoban": {"difficulty": "hard"}}`.
        allow: The values that a request may choose for an environment's arguments or a provider's `model`, as
            in `{"sokoban": {"max_actions": range(1, 9)}, "mine": {"model": ["small"]}}`.
        policies: Policies that a request may name, in addition to each environment's own.
        providers: The model endpoints that a request may name. Each value is a base URL, a mapping of
            `ChatModel` keywords, or None for the usual URL of a built-in provider such as `openai`.
        keys: The API keys that the service accepts. By default those in `ENVIRONMENT_API_KEY` and
            `ENVIRONMENT_API_KEY_ALIASES`. With none, every route that needs a key answers 503.
        runs: The directory in which background runs are recorded.
        cors_origins: The origins whose pages may call the service. By default CORS is off.
        caps: Limits to change from their defaults. The counts are `requests`, `rollouts`, `runs`,
            `environments`, `body_bytes`, `steps`, `run_episodes`, `reply_tokens` and `disk_bytes`. The times
            are `rollout_seconds`, `idle_seconds` and `drain_seconds`. The ceilings on budgets, which are
            unset by default, are `run_tokens`, `run_cost`, `run_seconds`, `episode_tokens`, `episode_cost`
            and `episode_seconds`.
        prices: Each model's `Price` by its name, with `"*"` for any other model. A budget or a ceiling of
            cost needs them, and a request cannot give its own.
        agents: Agents that a run may name, to play on its `model`. Each value is a function, a command or a
            preset as `Agent` takes them, or an `Agent`, whose own model plays if the request gives none.

    Returns:
        The ASGI app, which is also an async context manager. It answers 503 until it is entered.

    Raises:
        ConfigError: A setting is invalid, or the `serve` extra is not installed. Entering the app raises it
            too, if an environment cannot be loaded or the runtime is not open.

    Example:
        ```python
        from contextlib import asynccontextmanager

        from fastapi import FastAPI

        from actors import Runtime, create_service

        runtime = Runtime()
        service = create_service(runtime, ["sokoban"], keys=["choose-a-long-key"])


        @asynccontextmanager
        async def lifespan(app):
            async with runtime, service:
                yield


        app = FastAPI(lifespan=lifespan)
        app.mount("/episodes", service)
        ```
    """
    try:
        from actors.service.app import Service
    except ModuleNotFoundError as error:
        if error.name not in ("fastapi", "starlette"):
            raise
        raise missing_extra("serving", "serve", error) from None
    from actors.service.auth import ApiKeys
    from actors.service.caps import Caps
    from actors.service.catalogue import Catalogue
    from actors.service.state import ServiceState

    limits = Caps.of(caps or {})
    catalogue = Catalogue(
        envs, args or {}, allow or {}, policies or {}, providers or {}, limits, agents or {}
    )
    return Service(ServiceState(runtime, ApiKeys(keys), catalogue, limits, runs, prices), cors_origins)
