"""Turns per second of a local checkpoint in batches, against one call at a time.

It needs the `local` extra and downloads SmolLM2-135M-Instruct, so it runs only when it is named.
"""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from actors import ChatPolicy, Environment, Step, Task, run_episodes_sync
from actors.envs import neon
from actors.models.batcher import BATCH_SIZE
from actors.models.local import LocalModel
from bench.harness import Figure, interleaved, ratios, require
from protocol.chat import Message
from protocol.interfaces import Policy

ON_REQUEST = True
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY_TOKENS = 32
NEON_EPISODES = 12
TOPICS = ("rain", "trains", "bread", "owls", "tides", "chess", "glass", "maps")


class OneQuestion:
    def __init__(self, task: Task) -> None:
        self._question = task.input

    async def reset(self) -> list[Message]:
        return [{"role": "user", "content": self._question}]

    async def step(self, action: Message) -> Step[None]:
        return Step(None, terminated=True)


def run(repeats: int) -> Iterator[Figure]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    questions = [
        f"{verb} {topic}." for verb in ("Describe", "Explain", "Praise", "Write about") for topic in TOPICS
    ]
    short = Environment(factory=OneQuestion, tasks=[Task(text, text) for text in questions])
    sizes = {"one at a time": 1, "batched": BATCH_SIZE}
    models = {
        name: LocalModel(MODEL, temperature=0, max_tokens=REPLY_TOKENS, batch_size=size)
        for name, size in sizes.items()
    }
    for model in models.values():  # Loading is not timed.
        run_episodes_sync(env=short, policy=ChatPolicy(model), max_tasks=1)

    missions = replace(neon.load_environment(level=3), default_tasks=NEON_EPISODES)
    workloads: list[tuple[str, Environment, Callable[[LocalModel], Policy], float | None]] = [
        ("short prompts", short, ChatPolicy, 3),
        ("Neon's prompts", missions, missions.model_policies["trained"], None),
    ]
    for title, env, make_policy, target in workloads:
        contenders = {name: partial(_play, env, make_policy(model)) for name, model in models.items()}
        results = interleaved(contenders, repeats)
        tokens = [count for runs in results.values() for _, count in runs]
        require(min(tokens) >= 0.95 * max(tokens), f"the contenders generated unlike amounts: {tokens}")
        rates = {name: [rate for rate, _ in runs] for name, runs in results.items()}
        for name, values in rates.items():
            yield Figure(f"{title}: {name}", values, "turns/s")
        yield Figure(
            f"{title}: batched / one at a time",
            ratios(rates["batched"], rates["one at a time"]),
            "x",
            at_least=target,
        )


def _play(env: Environment, policy: Policy) -> tuple[float, int]:
    """Turns per second, and tokens generated, over the first turn of each episode."""
    began = time.perf_counter()
    summary = run_episodes_sync(env=env, policy=policy, max_turns=1).summary
    seconds, spend = time.perf_counter() - began, summary.spend
    require(
        summary.scored == summary.episodes == spend.calls and not spend.calls_without_usage,
        f"a call failed:\n{summary}",
    )
    return summary.steps / seconds, spend.output_tokens or 0
