"""Both directions against the real library, which runs in a process and a venv of its own."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from actors import ChatModel, ChatPolicy, Limits, load_environment, open_run, run_episodes
from tests.real.conftest import CACHE
from tests.service.support import KEY, serve_command
from tests.standin import completion, stand_in

pytestmark = [pytest.mark.heavy, pytest.mark.anyio]
QUIET = {"FASTMCP_CHECK_FOR_UPDATES": "off", "GRADIO_ANALYTICS_ENABLED": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
BEARER = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def peer():
    if not (python := CACHE / "openenv" / "bin" / "python").exists():
        pytest.fail("openenv is not installed; run these tests with `make test-all`")
    command = [python, "-I", Path(__file__).with_name("openenv_peer.py")]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=QUIET
    ) as process:

        def ask(name, **arguments):
            print(json.dumps([name, arguments]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield ask
        process.kill()


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("service")
    with serve_command("--cap", "environments=32", cwd=folder, ENVIRONMENT_API_KEY=KEY) as process:
        yield process.url
        process.terminate()
        assert len(process.stdout.readlines()) == 1  # That it stops: no key, and no traceback.


async def bet(turn):
    return {"stake": turn.rng.randint(1, 9)}


def assert_as_stepped_directly(peer, episodes, count):
    games = [(episode.task.seed, [step.action for step in episode.steps]) for episode in episodes]
    direct = peer("step_directly", games=games)
    assert len(direct) == count
    assert [[[step.info["reward"], step.terminated] for step in e.steps] for e in episodes] == direct
    given = [[reward for reward, _ in steps if reward is not None] for steps in direct]
    assert [episode.reward for episode in episodes] == [sum(each) if each else None for each in given]
    return {reward for steps in direct for reward, _ in steps}


@pytest.mark.parametrize(("concurrency", "capacity"), [(1, None), (32, 32), (32, None)])
async def test_rewards_from_its_server_equal_stepping_directly(peer, concurrency, capacity):
    env = await load_environment(f"openenv:{peer('serve', capacity=capacity)}")
    result = await run_episodes(env=env, policy=bet, max_tasks=64, limits=Limits(episodes=concurrency, env=4))
    assert {None, 0} < assert_as_stepped_directly(peer, list(result.episodes), 64)


@pytest.mark.parametrize("flags", [["--workers", "2"], ["--isolate", "env", "--concurrency", "1"]])
def test_the_command_plays_from_other_processes(peer, tmp_path, flags):
    (tmp_path / "mine.py").write_text("def policy(turn): return {'stake': 2}")
    words = ["run", f"openenv:{peer('serve')}", "--policy", "mine.py", "-n", "6", "--out", "out", *flags]
    subprocess.run([sys.executable, "-m", "actors", *words], cwd=tmp_path, check=True, timeout=100)
    assert_as_stepped_directly(peer, list(open_run(tmp_path / "out").episodes), 6)


async def test_a_model_is_told_why_its_server_rejected_an_action(peer):
    env = await load_environment(f"openenv:{peer('serve')}")
    replies = (completion(tool="act", arguments={"stake": stake}) for stake in ("all", 1))
    async with stand_in(*replies) as model:
        result = await run_episodes(
            env=env, policy=ChatPolicy(ChatModel("m", base_url=model.url)), max_tasks=1
        )
    assert list(model.bodies[0]["tools"][0]["function"]["parameters"]["properties"]) == ["stake"]
    assert "stake: Input should be a valid integer" in model.bodies[1]["messages"][-1]["content"]
    assert [episode.stop for episode in result.episodes] == ["terminated"]


async def test_a_server_of_tools_lists_them_and_answers_a_call(peer):
    async def add(turn):
        return {"tool_name": turn.observation["tools"][0]["name"], "arguments": {"a": 20, "b": 22}}

    env = await load_environment(f"openenv:{peer('serve', game='calculator')}")
    [episode] = (await run_episodes(env=env, policy=add, max_tasks=1, max_turns=1)).episodes
    assert episode.error is None
    assert episode.steps[0].observation["result"]["data"] == 42


@pytest.mark.parametrize("at_once", [1, 32])
async def test_rewards_to_its_client_equal_stepping_directly(peer, service, at_once):
    keywords = {"difficulty": "ultra_easy", "max_steps": 12}
    env = await load_environment("sokoban", keywords)
    games, direct = [], []
    for seed, task in zip(range(32), env.tasks, strict=False):
        game = await env.factory(replace(task, seed=seed))
        await game.reset()
        actions, steps = [], []
        while not (steps and steps[-1][1]):
            moves = [("up", "left", "down", "right")[(seed + len(steps) * n) % 4] for n in (1, 3)]
            step = await game.step(moves)
            actions.append({"actions": moves})
            steps.append([step.reward, step.terminated or step.truncated])
        games.append((seed, actions))
        direct.append(steps)
    url = f"{service}/openenv/sokoban"
    assert peer("drive", url=url, headers=BEARER, games=games, at_once=at_once, keywords=keywords) == direct
    assert len({reward for steps in direct for reward, _ in steps}) > 1


def test_its_client_meets_the_key_and_the_cap(peer, service):
    def drive(headers, count):
        return peer(
            "drive", url=service, headers=headers, games=[(0, [])] * count, at_once=count, keywords={}
        )

    assert "403" in drive(None, 1)
    assert "CAPACITY_REACHED" in drive(BEARER, 33)
