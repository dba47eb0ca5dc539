"""Asynchronous GRPO on a CPU: SmolLM2-135M learns a guessing game, while it goes on playing it.

    pip install ".[local]"
    python examples/async_grpo.py runs/grpo

`episodes view runs/grpo` then shows the feed, and each test on words that the model was never trained on.
"""

import argparse
import asyncio
import random
import re
from pathlib import Path

import torch
import transformers

import actors
from actors import ChatPolicy, Group, Limits, LocalModel, Prompt, Runtime, Step, Task, TokenModel

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINED = (
    "apple river stone horse cloud bread chair tiger piano glass shirt moon road fish lamp king rain milk"
)
HELD_OUT = "lemon bridge sheep candle garden train window honey snake castle cheese boat"


class Guess:
    """Three words, and three guesses. A player who never repeats a guess always wins."""

    prompt = Prompt(system="Be brief.")

    def __init__(self, task: Task) -> None:
        self.words, self.secret, self.left = task.input, task.target, 3

    async def reset(self) -> str:
        return f"Choose: {', '.join(self.words)}"

    async def step(self, reply: str) -> Step[str]:
        guess = next((word for word in re.findall(r"\w+", reply.lower()) if word in self.words), None)
        won, self.left = guess == self.secret, self.left - 1
        return Step("Choose again.", float(won), terminated=won or not self.left, info={"success": won})


def puzzles(words: str, count: int) -> list[Task]:
    rng = random.Random(0)
    offers = (rng.sample(words.split(), 3) for _ in range(count))
    return [Task(str(number), offer, rng.choice(offer)) for number, offer in enumerate(offers)]


def backward(network: torch.nn.Module, groups: list[Group]) -> None:
    """The policy gradient, with a capped ratio that corrects for tokens which older weights sampled."""
    rows = [row for group in groups for row in group.rows]
    for row in rows:
        ids, mask = torch.tensor(row.input_ids), torch.tensor(row.loss_mask, dtype=torch.bool)
        logits = network(ids[None], logits_to_keep=mask.nonzero()[:, 0] - 1).logits[0]
        logprobs = logits.log_softmax(-1).gather(1, ids[mask, None])[:, 0]
        ratio = (logprobs.detach() - torch.tensor(row.logprobs)[mask]).exp().clamp(max=2)
        (-(row.advantage or 0) * (ratio * logprobs).sum() / len(rows)).backward()


async def main(out: Path, steps: int, batch: int, held_out: int, test_every: int) -> None:
    torch.set_num_threads(1)  # One core samples, and the other trains.
    network = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).requires_grad_(
        False
    )
    optimizer = torch.optim.Adam(network.model.layers[-12:].requires_grad_(True).parameters(), lr=1e-4)
    sampler = LocalModel.from_network(network, transformers.AutoTokenizer.from_pretrained(NAME))
    policy, tasks = ChatPolicy(TokenModel(sampler, max_tokens=3)), puzzles(TRAINED, 1000)

    async with (
        Runtime(Limits(episodes=64)) as runtime,
        runtime.feed(tasks, env=Guess, policy=policy, samples=8, max_staleness=1, out=out / "feed") as feed,
    ):
        for step in range(steps + 1):
            if step:
                groups = await feed.take(batch)
                await asyncio.to_thread(backward, network, groups)  # Sampling goes on meanwhile.
                async with feed.updating(version=step, drain=True):
                    optimizer.step()
                optimizer.zero_grad()
            if step % test_every == 0 or step == steps:
                test = await runtime.run(
                    puzzles(HELD_OUT, held_out), env=Guess, policy=policy, out=out / f"step-{step}"
                )
                wins = sum(bool(episode.success) for episode in test.episodes)
                print(f"step {step}: won {wins} of {held_out} games with held-out words", flush=True)
    print(actors.compare_runs(out / "step-0", out / f"step-{steps}"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="a new folder for the runs")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=4, help="groups of 8 episodes for each step")
    parser.add_argument("--held-out", type=int, default=100)
    parser.add_argument("--test-every", type=int, default=2)
    asyncio.run(main(**vars(parser.parse_args())))
