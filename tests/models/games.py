"""Small games, and short ways to put them to a stand-in."""

from hypothesis import strategies as st

from actors import ChatModel, ChatPolicy, Environment, InvalidAction, Prompt, Step, Task, run_episodes
from tests.standin import completion

TOOL = "interact_many"
WORDS = ["left", "up", "right", "down"]
HELLO = [{"role": "user", "content": "hello"}]


def read_words(arguments):
    actions = arguments["actions"]
    if not isinstance(actions, list) or not actions:
        raise InvalidAction("actions must be a list of directions")
    words = [action.strip().lower() for action in actions]
    if unknown := set(words) - set(WORDS):
        raise InvalidAction(f"{min(unknown)!r} is no direction")
    return words


PROMPT = Prompt(
    system="Walk.",
    schema={
        "type": "object",
        "properties": {"actions": {"type": "array", "items": {"enum": WORDS}}},
        "required": ["actions"],
        "additionalProperties": False,
    },
    read=read_words,
    join=lambda lists: [word for words in lists for word in words],
    tool=TOOL,
)


def walk(turns=1, prompt=PROMPT):
    """A game that pays 1 for each of its turns, and shows `room 0`, `room 1` and so on."""

    class Walk:
        def __init__(self, task):
            self.room = 0

        async def reset(self):
            return "room 0"

        async def step(self, action):
            self.room += 1
            return Step(f"room {self.room}", reward=1.0, terminated=self.room == turns)

    return Environment(factory=Walk, prompt=prompt, name="walk")


def move(*words, **extra):
    return completion(tool=TOOL, arguments={"actions": words or ["up"]}, **extra)


def calling(*arguments, name=TOOL):
    """A reply with one call for each of `arguments`, which are sent as they are."""
    calls = [{"function": {"name": name, "arguments": each}} for each in arguments]
    return {"choices": [{"message": {"content": None, "tool_calls": calls}}]}


def tasks(count):
    return [Task(id=str(number)) for number in range(count)]


def policy_for(server, name="m", *, action_mode="auto", history=None, send_seed=False, **options):
    model = ChatModel(name, base_url=server.url, **options)
    return ChatPolicy(model, action_mode=action_mode, history=history, send_seed=send_seed)


async def play(policy, env=None, **options):
    (episode,) = (await run_episodes(tasks(1), env=env or walk(), policy=policy, **options)).episodes
    return episode


async def ask(server, name="m", messages=HELLO, **options):
    return await ChatModel(name, base_url=server.url, **options).complete(messages)


def json_values(*keys):
    """Any JSON, whose objects use `keys` so that it gets past a reader's first check."""
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
    return st.recursive(
        leaves | st.sampled_from(keys),
        lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(keys), inner, max_size=4),
        max_leaves=6,
    )
