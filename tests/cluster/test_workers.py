import os
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

import anyio
import pytest

from actors import (
    Budget,
    ChatModel,
    ChatPolicy,
    ConfigError,
    FatalError,
    Judge,
    Limits,
    RunStopped,
    Runtime,
    Step,
    Task,
    Workers,
    load_environment,
    open_run,
    run_episodes,
)
from tests.faults.test_isolation import is_running
from tests.standin import completion, stand_in
from tests.toys import Gate, Parrot, Talk, essence, lines, one, tasks, walk

pytestmark = pytest.mark.anyio
TWO = Workers(2)


class Traced(Talk):
    """Says which process played each step. A task's `metadata` may tell it where to kill that process."""

    async def step(self, reply):
        if self.turn == self.task.metadata.get("dies_at"):
            once = self.task.metadata.get("once")
            if once is None or not os.access(once, os.F_OK):
                once and os.mkdir(once)  # noqa: PTH102
                os._exit(1)
        step = await super().step(reply)
        return Step(step.observation, 1, step.terminated, info={"pid": os.getpid()})


def pids(episodes):
    return {step.info["pid"] for episode in episodes for step in episode.steps}


async def test_workers_give_the_same_episodes_directory_and_resume(tmp_path):
    options = {"env": await load_environment("sokoban", {"max_steps": 12}), "policy": "random", "samples": 2}
    here = await run_episodes(max_tasks=20, **options)
    await run_episodes(max_tasks=8, out=tmp_path, **options)
    there = await run_episodes(max_tasks=20, out=tmp_path, resume=True, workers=TWO, **options)
    assert list(map(essence, there.episodes)) == list(map(essence, here.episodes))
    assert there.summary.reward == here.summary.reward
    assert there.summary.pace.stages["policy"].calls == sum(len(e.steps) for e in here.episodes[16:])


async def test_groups_stay_whole_and_the_policy_limit_is_shared():
    seen = []
    result = await run_episodes(
        tasks(12),
        env=Traced,
        policy=ChatPolicy(Parrot()),
        samples=3,
        group_scorer=lambda episodes: [len(pids(episodes))] * len(episodes),
        limits=Limits(policy=5),
        on_step=seen.append,
        workers=TWO,
    )
    assert [episode.reward for episode in result.episodes] == [1] * 36
    assert len(pids(result.episodes) - {os.getpid()}) == 2
    assert (result.summary.pace.stages["policy"].limit, len(seen)) == (5, 36 * 3)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_endpoints_ceiling_holds_for_the_whole_run():
    gate = Gate()

    async def answer(body):
        await gate.hold()
        return completion("fine")

    async with stand_in(answer) as server, Runtime() as runtime:
        policy = ChatPolicy(ChatModel("m", base_url=server.url, max_in_flight=5))
        async with runtime.stream(tasks(40), env=Talk, policy=policy, workers=TWO) as run:
            await gate.holding(5)
            # Until both workers have sent all they will. Their load comes in reports, with no event to await.
            while run.summary.pace.stages["policy"].active < 40:  # noqa: ASYNC110
                await anyio.sleep(0.05)
            gate.open()
            assert [episode.reward async for episode in run] == [2] * 40
    assert gate.peak == 5


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_judge_works_on_a_worker():
    async with stand_in(completion("It is hard to say.")) as server:
        model = ChatModel("m", base_url=server.url)
        result = await run_episodes(
            [Task("a", 1, target="7")],
            env=Talk,
            policy=ChatPolicy(model),
            scorer=Judge(model),
            workers=Workers(1),
        )
    assert [call.stage for call in result.episodes[0].model_calls()] == ["policy", "scorer"]


async def test_a_lost_workers_groups_are_redone_elsewhere_and_recorded_once(tmp_path):
    source = tasks(10, 4)
    source[3] = Task("3", 4, metadata={"dies_at": 2, "once": str(tmp_path / "died")})
    model = Parrot(lambda _: anyio.sleep(0.02))  # Time for earlier turns' replies to reach the driver.
    out = tmp_path / "run"
    result = await run_episodes(source, env=Traced, policy=ChatPolicy(model), samples=2, out=out, workers=TWO)
    assert (tmp_path / "died").exists()
    assert Counter((line["task_id"], line["reward"]) for line in lines(out)) == {
        (str(n), 4): 2 for n in range(10)
    }
    assert result.summary.spend.replayed_calls > 0
    assert not (out / "journal.jsonl").exists()


async def test_a_group_that_kills_every_worker_fails_alone():
    source = [Task("poison", 2, metadata={"dies_at": 0}), *tasks(3, 9)]
    result = await run_episodes(source, env=Traced, policy=ChatPolicy(Parrot()), workers=Workers(1))
    assert [episode.reward for episode in result.episodes] == [None, 9, 9, 9]
    assert result.episodes[0].error.type == "WorkerLost"


async def test_leaving_a_run_cancels_its_workers_episodes_and_a_resume_goes_on_from_the_turn(tmp_path):
    async def stall(messages):
        if messages[-1]["content"].endswith(".2"):
            await anyio.sleep_forever()

    options = {"tasks": tasks(4, 3), "env": Traced, "out": tmp_path, "resume": True, "workers": TWO}
    steps, all_stalled = [], anyio.Event()

    def on_step(live):
        steps.append(live)
        if len(steps) == 12:
            all_stalled.set()

    async with (
        Runtime() as runtime,
        runtime.stream(policy=ChatPolicy(Parrot(stall)), on_step=on_step, **options),
    ):
        await all_stalled.wait()
    cancelled = list(open_run(tmp_path).episodes)
    assert [(episode.stop, len(episode.steps)) for episode in cancelled] == [("cancelled", 2)] * 4
    assert not any(is_running(pid) for pid in pids(cancelled))

    summary = (await run_episodes(policy=ChatPolicy(Parrot()), **options)).summary
    assert (summary.scored, summary.spend.replayed_calls, summary.spend.input_tokens) == (4, 8, 120)


async def test_a_fatal_error_or_a_spent_budget_stops_every_worker():
    async def refused(turn):
        raise FatalError("the key is wrong")

    with pytest.raises(RunStopped, match="the key is wrong"):
        await run_episodes(tasks(999), env=walk, policy=refused, workers=TWO)
    with pytest.raises(RunStopped, match="token budget is spent"):
        await run_episodes(
            tasks(999), env=Talk, policy=ChatPolicy(Parrot()), budget=Budget(tokens=99), workers=TWO
        )


async def test_a_budget_awaits_every_workers_calls_and_a_spent_one_starts_none(tmp_path):
    model = Parrot(lambda messages: anyio.sleep(0.02 * (1 + int(messages[0]["content"][0]))))
    options = {"env": Talk, "budget": Budget(tokens=120), "out": tmp_path, "resume": True, "workers": TWO}
    spends = []
    for _ in range(2):
        with pytest.raises(RunStopped, match="token budget is spent") as stopped:
            await run_episodes(tasks(8, 999), policy=ChatPolicy(model), **options)
        spends.append(stopped.value.result.summary.spend)
    assert [spend.calls_without_usage for spend in spends] == [0, 0]
    assert spends[1].calls <= spends[0].calls


async def test_a_worker_that_falls_silent_is_replaced(tmp_path):
    async def policy(turn):
        with suppress(FileExistsError):
            (tmp_path / "froze").mkdir()
            threading.Event().wait()
        return 1

    limits = Limits(env_timeout=1, policy_timeout=1, scorer_timeout=1, close_timeout=1)
    result = await run_episodes(tasks(2), env=walk, policy=policy, limits=limits, workers=Workers(1))
    assert result.summary.scored == 2


async def test_what_workers_cannot_do_is_refused_before_any_work(tmp_path):
    lock, options = threading.Lock(), {"env": walk, "workers": TWO, "out": tmp_path / "run"}
    with pytest.raises(ConfigError, match=r"cannot be sent to workers.*lock"):
        await run_episodes(tasks(1), policy=lambda turn: lock.locked(), **options)
    with pytest.raises(ConfigError, match=r"cannot share Limits\.policy=1"):
        await run_episodes(tasks(1), policy=one, limits=Limits(policy=1), **options)
    assert not (tmp_path / "run").exists()


def test_an_environment_file_runs_on_workers_from_the_command_line(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "countdown.py"
    command = [sys.executable, "-m", "actors", "run", example, "--workers", "2", "--out", tmp_path]
    subprocess.run(command, check=True, capture_output=True)
    assert open_run(tmp_path).summary.success.mean == 1
