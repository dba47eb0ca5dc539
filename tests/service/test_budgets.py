import json

import httpx
import pytest

from actors import ConfigError, Environment, Price, Runtime, create_service
from tests.service.support import KEY, all_events, playing, rollout, serve_command, serving, walks
from tests.service.test_runs import holding_from, submit
from tests.standin import completion, stand_in
from tests.toys import Gate, Talk, tasks

pytestmark = pytest.mark.anyio
MODEL = {"provider": "mine", "name": "m"}
PRICES = {"m": Price(1e6, 1e6)}  # Each of the stand-in's replies is 12 tokens, and so costs 12.


def talking(model, **settings):
    """Serves one task of ten turns, so that one model call is made at a time."""
    talk = Environment(factory=Talk, tasks=tasks(1, 10))
    return serving(
        {"talk": talk}, providers={"mine": model.url}, allow={"mine": {"model": ["m"]}}, **settings
    )


async def ended(client, run_id):
    return (await all_events(client, run_id))[-1]["data"]


async def resume(client, run_id, **body):
    return await client.post(f"/v1/runs/{run_id}/resume", json=body or None)


@pytest.mark.parametrize("part", ["tokens", "cost"])
@pytest.mark.parametrize(
    ("asked", "ceiling", "calls"), [(36, None, 3), (None, 48, 4), (24, 48, 2), (48, 48, 4)]
)
async def test_a_run_stops_at_its_own_budget_or_else_at_the_ceiling(part, asked, ceiling, calls):
    caps = {f"run_{part}": ceiling} if ceiling else {}
    async with stand_in(completion("hi")) as model, talking(model, caps=caps, prices=PRICES) as client:
        run = await ended(client, await submit(client, model=MODEL, budget={part: asked}))
    assert (run["status"], len(model.bodies)) == ("stopped", calls)
    assert "budget is spent" in run["stopped_because"]


@pytest.mark.parametrize("part", ["tokens", "cost"])
@pytest.mark.parametrize(("asked", "ceiling", "calls"), [(36, None, 3), (None, 48, 4), (24, 48, 2)])
async def test_an_episode_is_truncated_at_its_own_budget_or_else_at_the_ceiling(part, asked, ceiling, calls):
    caps = {f"episode_{part}": ceiling} if ceiling else {}
    async with stand_in(completion("hi")) as model, talking(model, caps=caps, prices=PRICES) as client:
        run_id = await submit(client, model=MODEL, episode_budget={part: asked})
        episode, end = (event["data"] for event in await all_events(client, run_id))
    assert (end["status"], episode["reward"], len(model.bodies)) == ("complete", calls, calls)


@pytest.mark.parametrize(("cap", "status"), [("run_seconds", "stopped"), ("episode_seconds", "complete")])
async def test_a_ceiling_of_time_ends_what_would_never_end(cap, status):
    async with serving(walks(1, play=holding_from(Gate(), 0)), caps={cap: 0.05}) as client:
        assert (await ended(client, await submit(client)))["status"] == status


@pytest.mark.parametrize("part", ["tokens", "cost", "seconds"])
@pytest.mark.parametrize(("field", "scope"), [("budget", "run"), ("episode_budget", "episode")])
async def test_a_budget_over_a_ceiling_is_refused_by_the_ceilings_name(field, scope, part, tmp_path):
    async with serving(walks(), caps={f"{scope}_{part}": 1_000}, prices=PRICES) as client:
        reply = await client.post("/v1/runs", json={field: {part: 1_001}})
    assert reply.status_code == 422
    assert f"{field}.{part} is 1,001" in reply.json()["detail"]
    assert f"allows 1,000 (its cap `{scope}_{part}`)" in reply.json()["detail"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("request_", "why"),
    [
        ({"budget": {"cost": 1}}, "this service has none"),
        ({"episode_budget": {"cost": 1}}, "this service has none"),
        ({"prices": {"*": [0, 0]}}, "extra_forbidden"),
        ({"budget": {"token": 1}}, "extra_forbidden"),
        ({"budget": {"tokens": 0}}, "greater than"),
        ({"budget": {"tokens": True}}, "integer"),
        ({"budget": {"seconds": "inf"}}, "number"),
    ],
)
async def test_a_bad_budget_starts_nothing(request_, why, tmp_path):
    async with serving(walks()) as client:
        reply = await client.post("/v1/runs", json=request_)
    assert (reply.status_code, list(tmp_path.iterdir())) == (422, [])
    assert why in reply.text


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"caps": {"run_cost": 5}}, "needs prices"),
        ({"caps": {"episode_tokens": 1.5}}, "whole number"),
        ({"caps": {"run_seconds": float("inf")}}, "finite number"),
        ({"caps": {"episode_cost": 0}, "prices": PRICES}, "above 0"),
        ({"prices": {"*": (1, 2)}}, "its Price"),
    ],
)
def test_a_ceiling_that_cannot_be_kept_is_refused_at_start_up(settings, why):
    with pytest.raises(ConfigError, match=why):
        create_service(Runtime(), **settings)


async def test_resumes_may_raise_a_budget_but_never_pass_the_ceiling(tmp_path):
    async with stand_in(completion("hi")) as model:
        async with talking(model, caps={"run_tokens": 60}) as client:
            run_id = await submit(client, model=MODEL, budget={"tokens": 24})
            await ended(client, run_id)
            for body, calls in [
                ({}, 2),
                ({"budget": {"tokens": 48}}, 4),
                ({}, 4),
                ({"budget": {}}, 5),
                ({}, 5),
            ]:
                assert (await resume(client, run_id, **body)).status_code == 200
                assert ((await ended(client, run_id))["status"], len(model.bodies)) == ("stopped", calls)

            before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
            assert "`run_tokens`" in (await resume(client, run_id, budget={"tokens": 61})).json()["detail"]
            assert (await resume(client, run_id, episode_budget={"tokens": 1})).status_code == 422
            assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before
        async with talking(model) as client:
            await resume(client, run_id)
            assert ((await ended(client, run_id))["status"], len(model.bodies)) == ("complete", 10)


@pytest.mark.parametrize(
    ("first", "then", "status"), [(48, None, 200), (48, 96, 200), (48, 36, 422), (None, 96, 422)]
)
async def test_a_resume_keeps_the_episode_budget_unless_a_ceiling_now_forbids_it(first, then, status):
    async with stand_in(completion("hi")) as model:
        async with talking(model, caps={"episode_tokens": first} if first else {}) as client:
            run_id = await submit(client, model=MODEL, budget={"tokens": 12})
            await ended(client, run_id)
        async with talking(model, caps={"episode_tokens": then} if then else {}) as client:
            reply = await resume(client, run_id, budget={})
            await ended(client, run_id)
    assert (reply.status_code, len(model.bodies)) == (status, 4 if status == 200 else 1)
    assert status == 200 or "`episode_tokens`" in reply.json()["detail"]


async def test_a_request_that_was_saved_without_budgets_resumes(tmp_path):
    async with serving(walks()) as client:
        run_id = await submit(client)
        await ended(client, run_id)
        (tmp_path / "runs" / run_id / "request.json").write_text('{"env": "walk", "tasks": 3}')
        assert (await resume(client, run_id)).status_code == 200


@pytest.mark.parametrize(
    ("caps", "calls", "ending"),
    [
        ({"episode_tokens": 24}, 2, "token_budget"),
        ({"run_tokens": 36, "episode_tokens": 48}, 3, "token_budget"),
        ({"run_cost": 48, "episode_cost": 12}, 1, "cost_budget"),
    ],
)
async def test_a_rollout_is_truncated_at_the_lowest_ceiling(caps, calls, ending):
    async with stand_in(completion("hi")) as model, talking(model, caps=caps, prices=PRICES) as client:
        body = (await client.post("/rollout", json=rollout(provider="mine"))).json()
    assert (len(model.bodies), body["metrics"]["details"]["ending"], body["aborted"]) == (
        calls,
        ending,
        False,
    )
    assert body["trajectories"][0]["steps"][-1]["truncated"]


async def test_a_match_in_the_viewer_is_held_to_the_ceilings():
    async with (
        stand_in(completion("hi")) as model,
        talking(model, caps={"run_tokens": 24}, on_a_socket=True) as client,
        playing(client, "mine:m", game="talk") as match,
    ):
        assert (await match.until("done"))[-1]["data"]["ending"] == "token_budget"
    assert len(model.bodies) == 2


async def test_a_model_without_a_price_is_never_called_under_a_ceiling_of_cost():
    settings = {"caps": {"run_cost": 5}, "prices": {"other": Price(1, 1)}}
    async with stand_in(completion("hi")) as model, talking(model, **settings) as client:
        assert "needs a price" in (await ended(client, await submit(client, model=MODEL)))["stopped_because"]
        assert "needs a price" in (await client.post("/rollout", json=rollout(provider="mine"))).text
    assert model.bodies == []


async def test_a_rollout_cannot_escape_a_ceiling_through_a_model_that_reports_no_usage():
    uncounted = completion("hi") | {"usage": None}
    async with stand_in(uncounted) as model, talking(model, caps={"run_tokens": 500}) as client:
        reply = await client.post("/rollout", json=rollout(provider="mine"))
    assert (reply.status_code, len(model.bodies)) == (502, 1)
    assert "no token usage" in reply.json()["detail"]


def test_the_command_takes_prices_and_ceilings(tmp_path):
    flags = "--price m=0.15,0.6 --cap run_cost=2.5 --cap run_tokens=1e6 --cap disk_bytes=5e9"
    with serve_command(*flags.split(), cwd=tmp_path, ENVIRONMENT_API_KEY=KEY) as server:
        reply = httpx.get(f"{server.url}/v1/catalogue", headers={"X-API-Key": KEY}, trust_env=False)
    caps, prices = (json.loads(reply.text)[part] for part in ("caps", "prices"))
    assert prices == {"m": {"input": 0.15, "output": 0.6, "cached": None, "cache_write": None}}
    assert (caps["run_cost"], caps["run_tokens"], caps["disk_bytes"]) == (2.5, 10**6, 5 * 10**9)
