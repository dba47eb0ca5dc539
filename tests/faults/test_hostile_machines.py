"""Real limits of the operating system, met by the real command."""

import asyncio
import json
import os
import resource
import subprocess
import sys

import pytest
from aiohttp import web

from actors import ChatModel, ChatPolicy, ConfigError, Step, open_run, run_episodes
from actors.models import transport
from tests.standin import completion, stand_in
from tests.toys import Talk, Walk, lines, one, tasks

EPISODES = [sys.executable, "-m", "actors", "run"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


def limited(kind, limit):
    return lambda: resource.setrlimit(kind, (limit, limit))


def test_a_disk_that_fills_stops_the_run_and_a_resume_completes_it(tmp_path):
    command = [*EPISODES, "sokoban", "-n", "60", "--concurrency", "4", "--out", tmp_path, "--resume"]
    full = subprocess.run(
        command, capture_output=True, text=True, preexec_fn=limited(resource.RLIMIT_FSIZE, 30_000)
    )
    assert full.returncode == 3
    assert f"cannot write to {tmp_path}: File too large" in full.stderr
    assert "Traceback" not in full.stderr
    kept = list(open_run(tmp_path).episodes)
    assert 0 < len(kept) < 60

    subprocess.run(command, capture_output=True, check=True)
    whole = list(open_run(tmp_path).episodes)
    assert len(whole) == len(lines(tmp_path)) == 60
    assert all(episode in whole for episode in kept if episode.stop != "cancelled")


@pytest.mark.anyio
async def test_a_directory_that_cannot_be_written_is_refused_before_any_work(tmp_path):
    tmp_path.chmod(0o555)
    out = "/proc/self/run" if os.geteuid() == 0 else tmp_path / "run"  # Modes do not bind root.
    with pytest.raises(ConfigError, match=r"cannot write to .*; name another directory"):
        await run_episodes(tasks(1), env=Walk, policy=pytest.fail, out=out)


@pytest.mark.anyio
async def test_too_few_file_descriptors_slow_a_run_and_lose_nothing(tmp_path):
    async def slowly(body):
        await asyncio.sleep(0.05)  # So that connections pile up.
        return completion('{"actions": ["up"]}')

    async with stand_in(slowly) as server:
        command = [*EPISODES, "sokoban", "-a", "max_steps=2", "-n", "100", "--concurrency", "100", "--json"]
        command += ["--model", "m", "--base-url", server.url, "--out", tmp_path]
        limit = limited(resource.RLIMIT_NOFILE, 48)
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, preexec_fn=limit)
    summary = json.loads(done.stdout)
    assert (done.returncode, summary["scored"], len(server.bodies)) == (0, 100, 200)
    assert any("ulimit -n" in note for note in summary["notes"])


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("make", "message"),
    [(lambda: "x" * 100 * 2**20, "100 MiB as JSON and the limit is 16 MiB"), (object, "cannot be recorded")],
    ids=["100 MB", "unserialisable"],
)
async def test_an_observation_that_cannot_be_kept_costs_only_its_episode(tmp_path, make, message):
    class Spills(Walk):
        async def step(self, action):
            return Step(make()) if self.task.id == "1" and self.left == 1 else await super().step(action)

    result = await run_episodes(tasks(3), env=Spills, policy=one, out=tmp_path)
    assert [(episode.reward, len(episode.steps)) for episode in result.episodes] == [
        (2, 2),
        (None, 1),
        (2, 2),
    ]
    assert message in result.episodes[1].error.message


@pytest.mark.anyio
@pytest.mark.parametrize(("pause", "message"), [(0, "passed the limit"), (0.02, "no reply within 0.5 s")])
async def test_an_endless_reply_costs_only_its_episode(monkeypatch, pause, message):
    monkeypatch.setattr(transport, "MAX_REPLY_BYTES", 2**20)

    async def endless():
        for _ in range(10_000):
            yield b" " * 2**12
            await asyncio.sleep(pause)

    def answer(body):
        return web.Response(body=endless()) if body["messages"][0]["content"] == "1.0" else completion("fine")

    async with stand_in(answer) as server:
        model = ChatModel("m", base_url=server.url, retries=0, timeout=0.5 if pause else 60)
        result = await run_episodes(tasks(3, 1), env=Talk, policy=ChatPolicy(model))
    assert [episode.reward for episode in result.episodes] == [1, None, 1]
    assert message in result.episodes[1].error.message
