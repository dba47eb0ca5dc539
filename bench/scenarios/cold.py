"""512 in flight with 200 ms replies, as a library, from a cold start, with Python's default collector."""

import itertools
import json
import sys
import tempfile
import time
from collections.abc import Iterator

from actors import ChatModel, ChatPolicy, Limits, Task, run_episodes
from actors.engine.runtime import block_on
from bench.chat import Chat
from bench.harness import Figure, allow_many_sockets, in_fresh_process, require
from bench.standin import stand_in
from bench.workload import USER

IN_FLIGHT, DELAY, SECONDS = 512, 0.2, 8


def run(repeats: int) -> Iterator[Figure]:
    with stand_in(DELAY) as url:
        rates = [in_fresh_process(__name__, url)["rate"] for _ in range(repeats)]
    shares = [100 * rate * DELAY / IN_FLIGHT for rate in rates]
    yield Figure("share of the ideal 2,560 calls a second", shares, "%", at_least=90)


async def keep_supplied(url: str, in_flight: int, seconds: float) -> float:
    """Keeps the engine supplied for `seconds`. Gives the calls a second in that time, its start included."""
    model = ChatModel("stand-in", base_url=url)
    await model.complete([{"role": "user", "content": USER}])
    began, began_at = time.monotonic(), time.time()
    numbers = itertools.takewhile(lambda _: time.monotonic() < began + seconds, itertools.count())
    with tempfile.TemporaryDirectory() as out:
        result = await run_episodes(
            (Task(str(number)) for number in numbers),
            env=Chat,
            policy=ChatPolicy(model),
            limits=Limits(episodes=2 * in_flight, policy=in_flight),
            out=out,
        )
        require(not result.summary.failed, f"{result.summary.failed} episodes failed")
        calls = (call for episode in result.episodes for call in episode.model_calls())
        return sum(call.attempts[-1].started < began_at + seconds for call in calls) / seconds


if __name__ == "__main__":
    allow_many_sockets()
    print(json.dumps({"rate": block_on(lambda: keep_supplied(sys.argv[1], IN_FLIGHT, SECONDS))}))
