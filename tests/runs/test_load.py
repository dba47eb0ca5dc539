import anyio
import pytest

from actors import Limits, Runtime
from actors.runs.load import pause_after, read_load
from tests.toys import Gate, tasks, walk


@pytest.mark.anyio
async def test_each_leg_notes_its_load_while_it_is_under_way(tmp_path, monkeypatch):
    monkeypatch.setattr("actors.runs.load.FIRST_PAUSE", 0.005)
    gate = Gate()

    async def held(turn):
        await gate.hold()

    def noted(leg):
        return any(
            (s.leg, s.active["policy"], s.queued["policy"]) == (leg, 2, 3) for s in read_load(tmp_path)
        )

    for leg in (0, 1):
        async with (
            Runtime(Limits(policy=2)) as runtime,
            runtime.stream(tasks(5), env=walk, policy=held, out=tmp_path, resume=True),
        ):
            with anyio.fail_after(20):
                while not noted(leg):  # noqa: ASYNC110 - a file gives no event.
                    await anyio.sleep(0.005)
        with (tmp_path / "load.jsonl").open("a") as file:
            file.write('{"leg": 0, "sec')
    assert noted(0)


def test_a_leg_of_ten_years_has_under_two_thousand_samples():
    seconds = samples = 0
    while seconds < 10 * 365 * 86_400:
        seconds, samples = seconds + pause_after(seconds), samples + 1
    assert samples < 2_000
