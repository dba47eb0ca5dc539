"""60 turns to 100,000 tokens through `TokenModel`, with ids and logprobs: CPU a call, and memory an episode.

The tokenizer is a real one, which is downloaded. The stand-in answers as vLLM's token route does.
"""

import asyncio
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import aiohttp
import orjson

from actors import ChatModel, ChatPolicy, Limits, Task, TokenModel, open_run, run_episodes, token_rows
from actors.engine.runtime import block_on
from bench.chat import IN_FLIGHT, Chat
from bench.harness import Figure, in_fresh_process, interleaved, peak_bytes, ratios, require, resident_bytes
from bench.standin import Model, response, serve, stand_in, statistics
from bench.workload import CODE, Workload

ON_REQUEST = True
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKLOAD = Workload(60, CODE[:4_900])
SAMPLED = 400
"""Tokens in each reply. The rest of a turn's 1,700 are the environment's."""
_END = 2


def run(repeats: int) -> Iterator[Figure]:
    with stand_in("serve", module=__name__) as url:
        runs = interleaved({name: partial(_checked, name, url) for name in ("bare", "engine")}, repeats)
    cpu = {name: [each["cpu"] * 1e3 for each in measured] for name, measured in runs.items()}
    yield Figure("bare loop, which tokenizes and appends", cpu["bare"], "ms")
    yield Figure("engine", cpu["engine"], "ms", at_most=3)
    yield Figure("engine / bare", ratios(cpu["engine"], cpu["bare"]), "x")
    yield Figure("the tokenizer alone", [each["tokenizer"] * 1e3 for each in runs["bare"]], "ms")
    for name, measured in runs.items():
        megabytes = [each["bytes"] / 1e6 for each in measured]
        yield Figure(f"{name}: peak memory an episode", megabytes, "MB", 4 if name == "engine" else None)


def _checked(contender: str, url: str) -> dict[str, float]:
    before = statistics(url)["calls"]
    measured = in_fresh_process(__name__, contender, url)
    served = statistics(url)
    require(served["calls"] - before == (IN_FLIGHT + 1) * WORKLOAD.turns, f"{contender} left calls out")
    require(served["last_prompt"] >= 100_000, f"{contender} ended at {served['last_prompt']} tokens")
    return measured


class _Sampler(Model):
    def __init__(self) -> None:
        ids = [*range(1_000, 1_000 + SAMPLED - 1), _END]
        entries = [{"token": f"token_id:{each}", "logprob": -1 / (each % 97 + 3)} for each in ids]
        choice = {"index": 0, "token_ids": ids, "logprobs": {"content": entries}, "finish_reason": "stop"}
        super().__init__(0, response({"choices": [choice]}))
        self._last = b'{"token_ids": []}'

    def answer(self, head: bytes, body: bytes, transport: asyncio.Transport) -> None:
        if head.startswith(b"POST /inference/v1/generate"):
            self._last = body
            super().answer(head, body, transport)
        else:
            transport.write(response({"error": "no such route"}, 404))

    def statistics(self) -> dict[str, float]:
        return super().statistics() | {"last_prompt": len(orjson.loads(self._last)["token_ids"])}


async def _engine(tokenizer: Any, url: str, episodes: int, out: Path) -> None:
    result = await run_episodes(
        [Task(str(number)) for number in range(episodes)],
        env=partial(Chat, workload=WORKLOAD),
        policy=ChatPolicy(TokenModel(ChatModel("stand-in", base_url=url), tokenizer=tokenizer)),
        limits=Limits(episodes=episodes, policy=episodes),
        out=out,
    )
    require(result.summary.steps == episodes * WORKLOAD.turns, str(result.summary))


async def _bare(tokenizer: Any, url: str, episodes: int, out: Path) -> None:
    async def play() -> None:
        ids, logprobs, texts = list[int](), list[float](), list[str]()
        for turn in range(WORKLOAD.turns):
            texts.append(WORKLOAD.message(turn))
            ids += tokenizer.encode(f"\n<|im_start|>user\n{texts[-1]}<|im_end|>\n<|im_start|>assistant\n")
            body = orjson.dumps({"token_ids": ids, "sampling_params": {"logprobs": 0}})
            async with session.post(f"{url.removesuffix('/v1')}/inference/v1/generate", data=body) as reply:
                choice = orjson.loads(await reply.read())["choices"][0]
            ids += choice["token_ids"]
            logprobs += [entry["logprob"] for entry in choice["logprobs"]["content"]]
            texts.append(tokenizer.decode(choice["token_ids"]))
        file.write(orjson.dumps({"ids": ids, "logprobs": logprobs, "texts": texts}) + b"\n")

    with (out / "episodes.jsonl").open("wb", buffering=0) as file:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(play() for _ in range(episodes)))


async def _measure(contender: str, url: str) -> dict[str, float]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER, model_max_length=10**6)
    play = partial(_bare if contender == "bare" else _engine, tokenizer, url)
    with tempfile.TemporaryDirectory() as warm_up, tempfile.TemporaryDirectory() as out:
        await play(1, Path(warm_up))
        bytes_before, cpu_before = resident_bytes(), time.process_time()
        await play(IN_FLIGHT, Path(out))
        cpu, peak = (
            time.process_time() - cpu_before,
            peak_bytes(),
        )
        if contender == "engine":
            [row] = token_rows([open_run(out).episodes[0]])
            sampled = sum(each < 0 for each in row.logprobs)
            require(sampled == SAMPLED * WORKLOAD.turns, f"a record has only {sampled} logprobs")
    cpu_before = time.process_time()
    for turn in range(WORKLOAD.turns):
        tokenizer.decode(tokenizer.encode(WORKLOAD.message(turn))[:SAMPLED])
    return {
        "cpu": cpu / IN_FLIGHT / WORKLOAD.turns,
        "tokenizer": (time.process_time() - cpu_before) / WORKLOAD.turns,
        "bytes": (peak - bytes_before) / IN_FLIGHT,
    }


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(_Sampler())
    else:
        print(json.dumps(block_on(lambda: _measure(*sys.argv[1:]))))
