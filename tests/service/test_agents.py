"""The service offers the agents that its operator configured, and no others."""

import pytest

from actors import Agent, ConfigError, Environment
from actors.envs.datasets.chat import ask
from tests.agents.support import PROGRAM, chatter, model_at, tasks
from tests.providers import Says, provider
from tests.service.support import all_events, serving
from tests.service.test_runs import submit

pytestmark = pytest.mark.anyio
ENVS = {"questions": Environment(factory=ask, tasks=tasks(2))}
MODEL = {"provider": "mine", "name": "chosen"}


@pytest.mark.parametrize(
    ("request_", "model"),
    [
        ({"agent": "Function", "model": MODEL}, "chosen"),
        ({"agent": "program", "model": MODEL}, "chosen"),
        ({"agent": "made", "model": MODEL}, "chosen"),
        ({"agent": "made"}, "m"),
    ],
)
async def test_a_run_names_an_agent_and_its_model(request_, model):
    async with provider(Says("Yes.")) as server:
        agents = {"function": chatter, "program": [*PROGRAM, "chat", "{prompt}", "3"]}
        agents["made"] = Agent(chatter, model=model_at(server))
        async with serving(ENVS, agents=agents, providers={"mine": server.url}) as client:
            assert (await client.get("/v1/catalogue")).json()["agents"] == list(agents)
            summary = (await all_events(client, await submit(client, **request_)))[-1]["data"]["summary"]
    assert (summary["scored"], summary["spend"]["calls"]) == (2, 6)
    assert {body["model"] for body in server.bodies} == {model}


@pytest.mark.parametrize(
    ("request_", "problem"),
    [
        ({"agent": "codex", "model": MODEL}, "the agents are: function"),
        ({"agent": "touch made", "model": MODEL}, "there is no agent"),
        ({"agent": "function"}, "give a `model`"),
        ({"agent": "function", "model": MODEL | {"history": 1}}, "in its own way"),
    ],
)
async def test_a_request_cannot_name_a_program_of_its_own(request_, problem):
    providers = {"mine": "http://127.0.0.1:9/v1"}  # It is never called.
    async with serving(ENVS, agents={"function": chatter}, providers=providers) as client:
        reply = await client.post("/v1/runs", json=request_)
    assert reply.status_code == 422
    assert problem in reply.text


async def test_an_agent_that_cannot_run_fails_the_start():
    with pytest.raises(ConfigError, match="there is no program"):
        async with serving(ENVS, agents={"lost": "no-such-agent {prompt}"}):
            pass
