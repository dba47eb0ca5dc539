import anyio
import pytest

from actors import Step, Task, run_episodes
from actors.models.batcher import Batcher
from actors.policies.batching import batched

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])]

FOR_EVER = 1e6


class Once:
    def __init__(self, task):
        self.number = task.input

    async def reset(self):
        return self.number

    async def step(self, action):
        return Step(None, action, terminated=True)


async def play(decide, count, **bounds):
    tasks = [Task(str(number), number) for number in range(count)]
    return await run_episodes(tasks, env=Once, policy=batched(decide, **bounds))


async def test_a_full_batch_goes_at_once_and_each_turn_gets_its_own_answer():
    sizes = []

    def double(turns):
        sizes.append(len(turns))
        return [2 * turn.observation for turn in turns]

    result = await play(double, 12, size=4, wait=FOR_EVER)
    assert sizes == [4, 4, 4]
    assert [episode.reward for episode in result.episodes] == list(range(0, 24, 2))


async def test_a_batch_that_cannot_fill_goes_after_the_wait():
    assert (await play(lambda turns: [1] * len(turns), 3, size=8, wait=0.001)).summary.scored == 3


@pytest.mark.parametrize(
    ("answers", "failed"), [(lambda: 1 / 0, 2), (lambda: [1], 2), (lambda: [1, KeyError()], 1)]
)
async def test_a_failure_reaches_no_other_batch(answers, failed):
    async def decide(turns):
        return answers() if any(turn.observation == 0 for turn in turns) else [1, 1]

    summary = (await play(decide, 6, size=2, wait=FOR_EVER)).summary
    assert (summary.failed, summary.scored) == (failed, 6 - failed)


async def test_kinds_are_never_mixed():
    batches = []

    async def call(numbers):
        batches.append(sorted(numbers))
        return numbers

    batcher = Batcher(call, 3, 0.05)
    async with anyio.create_task_group() as tasks:
        for number in range(6):
            tasks.start_soon(batcher.submit, number, number % 2)
    assert sorted(batches) == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize(
    ("leavers", "answered", "finished"),
    [({0}, [1, 2, 3], [[0, 1], [2, 3]]), ({0, 1}, [2, 3], [[2, 3]]), ({2}, [0, 1, 3, 4], [[0, 1], [3, 4]])],
)
async def test_members_that_leave_strand_nobody_and_the_last_cancels_the_call(leavers, answered, finished):
    release, answers, calls = anyio.Event(), [], []
    scopes = [anyio.CancelScope() for _ in range(max(answered) + 1)]

    async def call(numbers):
        await release.wait()
        calls.append(numbers)
        return numbers

    async def ask(number):
        with scopes[number]:
            answers.append(await batcher.submit(number))

    batcher = Batcher(call, 2, FOR_EVER)
    async with anyio.create_task_group() as tasks:
        for number in range(len(scopes)):
            tasks.start_soon(ask, number)
            await anyio.wait_all_tasks_blocked()
        for number in leavers:
            scopes[number].cancel()
        await anyio.wait_all_tasks_blocked()
        release.set()
    assert (sorted(answers), calls) == (answered, finished)
