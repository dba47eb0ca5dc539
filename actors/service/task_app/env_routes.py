"""The contract's interactive environments. Its clients expect 400, not 422, for a bad value."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated

from fastapi import APIRouter, Path
from pydantic import TypeAdapter, ValidationError

from actors.engine.interactive import EpisodeOver
from actors.service.refusals import NotAllowed, Refusal
from actors.service.replies import Json
from actors.service.run_requests import Seed
from actors.service.sessions import Sessions
from actors.service.task_app.dialect import Dialect
from actors.service.task_app.schemas import Initialize, StepRequest, Terminate
from protocol.errors import InvalidAction, explain

EnvName = Annotated[str, Path(examples=["sokoban"])]
_SEED: TypeAdapter[int] = TypeAdapter(Seed)


def add_env_routes(router: APIRouter, sessions: Sessions, dialects: Mapping[str, Dialect]) -> None:
    def dialect_of(name: str) -> Dialect:
        if (dialect := dialects.get(name.casefold())) is None:
            raise Refusal(404, f"there is no such environment here; choose {', '.join(dialects)}")
        return dialect

    @router.post("/env/{name}/initialize")
    async def initialize(name: EnvName, body: Initialize | None = None) -> Json:
        """Starts an environment that only the holder of its `env_id` can step."""
        dialect, body = dialect_of(name), body or Initialize()
        try:
            seed = _SEED.validate_python(0 if body.seed is None else body.seed)
        except ValidationError:
            raise Refusal(400, "seed must be a whole number of at most 64 bits") from None
        with _as_refusals():
            setup = await dialect.set_up(body.config or {}, seed)
            env_id, session = await sessions.open(
                dialect.name, setup.env.factory, setup.task, setup.max_turns
            )
        return Json({"env_id": env_id, "observation": dialect.observation(session.observation)})

    @router.post("/env/{name}/step")
    async def step(name: EnvName, body: StepRequest) -> Json:
        """Plays the `action` of the first tool call, or else `action`."""
        dialect = dialect_of(name)
        if not body.env_id:
            raise Refusal(400, "env_id is required; initialize gives one")
        if (session := sessions.get(dialect.name, body.env_id)) is None:
            raise Refusal(404, "no environment has this env_id; it may have been idle for too long")
        if (action := body.tool_calls[0].args.get("action") if body.tool_calls else body.action) is None:
            raise Refusal(400, "an action is required, as `action` or in the first tool call's `args`")
        with _as_refusals():
            return Json(dialect.step_reply(await session.step(dialect.action(action))))

    @router.post("/env/{name}/terminate")
    async def terminate(name: EnvName, body: Terminate | None = None) -> Json:
        dialect = dialect_of(name)
        if body is None or not body.env_id:
            raise Refusal(400, "env_id is required; initialize gives one")
        if (session := sessions.get(dialect.name, body.env_id)) is None:
            return Json({"ok": True, "observation": {"terminated": True}})
        await session.close()
        ended = {"terminated": True, "message": "Environment terminated."}
        return Json({"ok": True, "observation": dialect.observation(session.observation) | ended})


@contextmanager
def _as_refusals() -> Iterator[None]:
    try:
        yield
    except (NotAllowed, InvalidAction) as error:
        raise Refusal(400, str(error)) from None
    except EpisodeOver as error:
        raise Refusal(409, str(error)) from None
    except Refusal:
        raise
    except Exception as error:
        raise Refusal(500, f"the environment failed and was closed: {explain(error)}") from error
