"""A custom environment: take 1, 2 or 3 from a pile, and leave exactly nothing in as few turns as you can.

python examples/countdown.py
episodes check examples/countdown.py
episodes run examples/countdown.py --policy random -a largest=30
episodes run examples/countdown.py --model NAME --base-url http://127.0.0.1:8000/v1
"""

from actors import Environment, InvalidAction, Prompt, Step, Task, Turn, run_episodes_sync


class Countdown:
    def __init__(self, task: Task) -> None:
        self.left: int = task.input

    async def reset(self) -> int:
        return self.left

    async def step(self, take: int) -> Step[int]:
        if take not in (1, 2, 3):
            raise InvalidAction(f"take 1, 2 or 3, not {take!r}")
        self.left -= take
        won = self.left == 0
        return Step(self.left, reward=1.0 if won else -0.05, terminated=self.left <= 0, info={"success": won})


async def greedy(turn: Turn) -> int:
    return int(min(3, turn.observation))


async def random(turn: Turn) -> int:
    return turn.rng.randint(1, 3)


PROMPT = Prompt(
    system="Take 1, 2 or 3 from the pile each turn. Leave exactly 0, in as few turns as you can.",
    show=lambda left: f"The pile has {left}.",
    schema={"type": "object", "properties": {"take": {"enum": [1, 2, 3]}}, "required": ["take"]},
    read=lambda arguments: arguments["take"],
)


def load_environment(largest: int = 20) -> Environment:
    return Environment(
        factory=Countdown,
        tasks=[Task(id=f"pile-{size}", input=size) for size in range(1, largest + 1)],
        prompt=PROMPT,
        baselines={"greedy": greedy, "random": random},
    )


if __name__ == "__main__":
    print(run_episodes_sync(env=load_environment(), policy="random", samples=4).summary)
