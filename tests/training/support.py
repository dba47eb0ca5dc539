import json
from pathlib import Path

from actors import InvalidAction, Prompt, Step
from tests.standin import completion


def read_rungs(text):
    if not text.isdecimal():
        raise InvalidAction("say a number")
    return int(text)


class Ladder:
    """As many turns as the task's input. Each pays the number that was said."""

    prompt = Prompt(system="Climb.", read=read_rungs)

    def __init__(self, task):
        self.left = task.input

    async def reset(self):
        return f"{self.left} left"

    async def step(self, rungs):
        self.left -= 1
        return Step(f"{self.left} left", reward=rungs, terminated=not self.left, info={"success": rungs > 0})


async def climb(turn):
    return 1


def with_tokens(text):
    """A server whose tokens are characters, and that says which it read and sampled."""

    def answer(body):
        prompt = "".join(message["content"] for message in body["messages"])
        reply = completion(text, prompt_token_ids=ids(prompt), model="m", system_fingerprint="v7")
        entries = [{"token": letter, "logprob": -0.5} for letter in text]
        reply["choices"][0] |= {"token_ids": ids(text), "logprobs": {"content": entries}}
        return reply

    return answer


def ids(text):
    return list(map(ord, text))


def rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]
