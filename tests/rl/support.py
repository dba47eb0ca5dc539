import itertools

from actors import ChatPolicy, Prompt, Sampled, Step, TokenModel
from bench.byte_tokenizer import END, ByteTokenizer

TOKENIZER = ByteTokenizer()


def said(text, *, ended=True, **fields):
    ids = TOKENIZER.encode(text) + [END] * ended
    return Sampled(ids, [-0.5] * len(ids), **fields)


class Script:
    """A sampling function. An entry is text, a `Sampled`, or an async function of the prompt's text."""

    def __init__(self, *entries):
        self.prompts, self.params = [], []
        self._entries = itertools.cycle(entries)

    async def __call__(self, prompt_ids, params):
        self.prompts.append(prompt_ids)
        self.params.append(params)
        if callable(entry := next(self._entries)):
            entry = await entry(TOKENIZER.decode(prompt_ids))
        return said(entry) if isinstance(entry, str) else entry


def model_of(sample, **options):
    return TokenModel(sample, tokenizer=TOKENIZER, **options)


def policy_of(*entries):
    return ChatPolicy(model_of(Script(*entries)))


def trained_text(row):
    return TOKENIZER.decode([token for token, mask in zip(row.input_ids, row.loss_mask, strict=True) if mask])


class Say:
    """As many turns as the task's input, or one. It shows its task's id, and pays 1 a turn."""

    prompt = Prompt()

    def __init__(self, task):
        self.task, self.left = task, task.input or 1

    async def reset(self):
        return f"task {self.task.id};"

    async def step(self, text):
        self.left -= 1
        return Step("More.", reward=1, terminated=not self.left)


async def say(task):
    return Say(task)


async def by_sample(episode):
    return episode.sample % 2
