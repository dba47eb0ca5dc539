"""Uses one release of synth-ai against a server, in a process of its own, and prints what came of it."""

import asyncio
import json
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import httpx

ENV = {"env_name": "sokoban", "seed": 3, "config": {"max_steps": 6}}


async def older(url, key):
    from synth_ai.task.client import TaskAppClient
    from synth_ai.task.contracts import RolloutRequest
    from synth_ai.task.validators import validate_rollout_response_for_rl, validate_task_app_endpoint

    valid, _ = await validate_task_app_endpoint(url, key)
    seen = {"endpoints valid": valid, "lengths": {}, "rl issues": []}
    async with TaskAppClient(url, key, retries=1) as client:
        seen["authorized"] = (await client.health())["authorized"]
        seen["task"] = (await client.info())["service"]["task"]["id"]
        seen["seeds"] = [info.task_metadata["seed"] for info in await client.task_info([0, 1])]
        for provider in ("scripted", "groq", "openai"):
            policy = {"config": {"actions": [1, 3]} if provider == "scripted" else {"provider": provider}}
            response = await client.rollout(
                RolloutRequest(run_id="1", env=ENV, policy=policy, ops=[], mode="rl")
            )
            seen["lengths"][provider] = response.trajectories[0].length
            seen["rl issues"] += validate_rollout_response_for_rl(response.model_dump(), warn_only=True)
        game = {"env_id": (await client.env.initialize("sokoban", {"seed": 1}))["env_id"]}
        seen["stepped"] = (await client.env.step("sokoban", game | {"action": 1}))["observation"][
            "last_action"
        ]
        seen["terminated"] = (await client.env.terminate("sokoban", game))["observation"]["terminated"]
    return seen


async def newer(url, key):
    # The file alone: importing its package would need the rest of the SDK's dependencies.
    path = Path(find_spec("synth_ai").origin).parent / "sdk" / "task" / "contracts.py"
    models = runpy.run_path(str(path), run_name="contracts")
    request = models["RolloutRequest"](
        trace_correlation_id="c-1", env=ENV, policy={"config": {"provider": "groq"}}
    )
    async with httpx.AsyncClient(base_url=url, headers={"X-API-Key": key}) as client:
        reply = await client.post("/rollout", json=request.model_dump(mode="json"))
        info = models["TaskInfo"].model_validate((await client.get("/task_info?seed=0")).json())
    response = models["RolloutResponse"].model_validate(reply.json())
    return {
        "id": response.trace_correlation_id,
        "reward": round(response.metrics.outcome_reward, 6),
        "events": len(response.metrics.event_rewards),
        "task": info.task.id,
    }


if __name__ == "__main__":
    version, *server = sys.argv[1:]
    print(json.dumps(asyncio.run({"0.2.14": older, "0.4.12": newer}[version](*server))))
