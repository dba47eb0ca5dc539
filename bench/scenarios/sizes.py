"""Memory for each of 10,000 Sokoban episodes in flight, and the record of 500 turns against that of 50."""

import json
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import anyio

from actors import ChatPolicy, Limits, Reply, Runtime, Task, Turn, load_environment, run_episodes_sync
from actors.engine.runtime import block_on
from actors.models.replies import make_reply
from bench.chat import Chat
from bench.harness import Figure, in_fresh_process, require, resident_bytes
from bench.workload import REPLY
from protocol.chat import Message, ModelCall
from protocol.context import call_model

IN_FLIGHT = 10_000


def run(repeats: int) -> Iterator[Figure]:
    for turns in (0, 5):  # An episode holds its record so far, so it grows as it plays.
        kilobytes = in_fresh_process(__name__, turns)["bytes"] / IN_FLIGHT / 1000
        yield Figure(
            f"memory for each episode in a policy call, {turns} turns in", [kilobytes], "KB", at_most=30
        )
    short, long = _bytes_per_turn(50), _bytes_per_turn(500)
    yield Figure("record for each turn of 50, with token ids", [short], "B")
    yield Figure("record for each turn, of 500 / of 50", [long / short], "x", at_most=1.2)


class _Tokenising:
    """Sends the whole prompt's ids with each reply, as vLLM does."""

    async def complete(self, messages: Sequence[Message], **params: Any) -> Reply:
        async def ask(call: ModelCall) -> Reply:
            call.prompt_token_ids, call.token_ids = [12_345] * 50 * len(messages), [12_345] * 50
            return make_reply(call, REPLY)

        return await call_model("tokenising", {"messages": messages}, ask)


def _bytes_per_turn(turns: int) -> float:
    with tempfile.TemporaryDirectory() as out:
        policy = ChatPolicy(_Tokenising())
        summary = run_episodes_sync([Task("0", turns)], env=Chat, policy=policy, out=out).summary
        require(summary.steps == turns, str(summary))
        return Path(out, "episodes.jsonl").stat().st_size / turns


async def _hold_many(out: str, turns: int) -> dict[str, int]:
    waiting, all_waiting = 0, anyio.Event()

    async def policy(turn: Turn) -> list[str]:
        nonlocal waiting
        if len(turn.history) == turns:
            if (waiting := waiting + 1) == IN_FLIGHT:
                all_waiting.set()
            await anyio.sleep_forever()
        return ["up"]

    sokoban = await load_environment("sokoban")
    async with Runtime(Limits(episodes=IN_FLIGHT, policy=IN_FLIGHT)) as runtime:
        before = resident_bytes()
        async with runtime.stream(env=sokoban, policy=policy, max_tasks=IN_FLIGHT, out=out):
            with anyio.fail_after(300):
                await all_waiting.wait()
            return {"bytes": resident_bytes() - before}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(block_on(lambda: _hold_many(scratch, int(sys.argv[1])))))
