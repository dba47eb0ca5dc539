"""Makes the run directories that the viewer's tests open."""

import json
from contextlib import asynccontextmanager
from dataclasses import replace

from actors import (
    ChatModel,
    ChatPolicy,
    Environment,
    Matcher,
    Price,
    Runtime,
    Score,
    Step,
    Task,
    fork_episode,
    image_part,
    load_environment,
    run_episodes,
    run_suite,
    tool_environment,
)
from actors.envs.datasets.chat import ask
from actors.models.replies import make_reply
from protocol.chat import Usage
from protocol.context import call_model
from tests.pictures import png, text
from tests.providers import Call, Refused, Says, Tokens, provider
from tests.rl.support import policy_of, say
from tests.toys import one, tasks, walk

HOSTILE = '<script>window.hacked=1</script><img src=x onerror="window.hacked=1"></pre><b>bold</b>'
HOSTILE_MARKDOWN = (
    f"**Look** {HOSTILE} ![a](http://127.0.0.1:9/a.png) [b](javascript:window.hacked=1) <http://127.0.0.1:9/c>\n\n"
    f"[d]: http://127.0.0.1:9/d\n\n```{HOSTILE}\n{HOSTILE}\n```\n\n```html\n{HOSTILE}\n```"
)
MARKDOWN = """## Plan

I will **add** them, as 3*4 + 5*6 is not __bold__.

```python
def add(a, b):
    return a + b
```"""
ARABIC = "النتيجة هي 12."


class Scripted:
    """A model with no server. `answer` gives the text, or a tool's name and arguments."""

    def __init__(self, answer, reasoning):
        self.settings, self._answer, self._reasoning = {"model": "stand-in"}, answer, reasoning

    async def complete(self, messages, **params):
        async def ask(call):
            answer, call.usage = self._answer(messages), Usage(412, 23)
            reply = make_reply(call, answer if isinstance(answer, str) else "")
            if not isinstance(answer, str):
                function = {"name": answer[0], "arguments": json.dumps(answer[1])}
                reply.message["tool_calls"] = [{"id": "call_1", "type": "function", "function": function}]
            call.reasoning = self._reasoning
            return reply

        return await call_model("stand-in", {"messages": messages}, ask)


def look_up(item: str) -> str:
    """What is known of an item."""
    return f"{item} costs 4"


async def hostile_chat(out):
    model = Scripted(
        lambda said: HOSTILE if said[-1]["role"] == "tool" else ("look_up", {"item": HOSTILE}), HOSTILE
    )
    env = tool_environment([look_up], tasks=[Task(HOSTILE, HOSTILE, "4")], scorer=Matcher("numeric"))
    await run_episodes(env=env, policy=ChatPolicy(model), out=out)


async def tool_says(out, *results, **metadata):
    """One episode, in which a tool gives each of `results` in turn."""

    def read(number: int) -> str:
        return results[number]

    def answer(messages):
        number = sum(message["role"] == "tool" for message in messages)
        return ("read", {"number": number}) if number < len(results) else "Done."

    env = tool_environment([read], tasks=[Task("a", "Read.", metadata=metadata)])
    return await run_episodes(env=env, policy=ChatPolicy(Scripted(answer, None)), out=out)


async def partly_counted(out):
    """A suite of one run, `sums/patchy`, in which the second of three calls reports no tokens."""

    class Patchy(Scripted):
        async def complete(self, messages, **params):
            async def ask(call):
                reply = make_reply(call, "It is 2")
                call.usage = None if "2 + 2" in messages[-1]["content"] else Usage(400, 20)
                return reply

            return await call_model("stand-in", {"messages": messages}, ask)

    policies = {"patchy": ChatPolicy(Patchy(None, None))}
    await run_suite({"sums": await sums(3)}, policies, prices={"stand-in": Price(1, 2)}, out=out)


async def pictured(out):
    """Two episodes, each with an image, a link and an SVG in its prompt, and an image from a tool."""

    def zoom() -> bytes:
        return png(5)

    svg = {"type": "image_url", "image_url": {"url": "data:image/svg+xml;base64,PHN2Zy8+"}}
    content = [image_part(png(3)), image_part("http://127.0.0.1:9/far.png"), svg, text("Which?")]
    asked = [Task(name, [{"role": "user", "content": content}]) for name in "ab"]
    model = Scripted(lambda said: ("zoom", {}) if len(said) == 1 else "This.", None)
    await run_episodes(env=tool_environment([zoom], tasks=asked), policy=ChatPolicy(model), out=out)


async def rescued_neon(out):
    """A model that only ever courts one faction, so that guardrails step in."""
    move = '{"action_type": "negotiate_pact", "faction": "ghostwire"}'
    env, model = await load_environment("neon"), Scripted(lambda _: move, "An ally comes first.")
    await run_episodes(env=env, policy=env.model_policies["hybrid"](model), out=out)


class Mixed:
    """Every fifth task fails. The others pay their number, and the odd ones are won."""

    def __init__(self, task):
        self.number = task.input

    async def reset(self):
        return f"Straße {self.number}"

    async def step(self, action):
        if self.number % 5 == 4:
            raise KeyError("no such door")
        return Step("done", self.number, terminated=True, info={"success": bool(self.number % 2)})


async def knock(turn):
    return "knock"


async def mixed(out, count=10, name="mixed", **options):
    env = Environment(factory=Mixed, name=name, tasks=[Task(f"t{n}", n) for n in range(count)])
    return await run_episodes(env=env, policy=knock, out=out, **options)


async def forked(out):
    """One branch, of two inherited steps and one of its own."""
    [episode] = (await run_episodes(tasks(1, 3), env=walk, policy=one)).episodes
    await fork_episode(episode, at=2, env=walk, policy=one, out=out)


def sums(count=30):
    """Questions whose answer is twice their id. The even ones have the topic `even`."""
    rows = [
        {"question": f"What is {n} + {n}?", "answer": 2 * n, "topic": "odd" if n % 2 else "even"}
        for n in range(1, count + 1)
    ]
    return load_environment(rows, {"scorer": "numeric"})


def adder(is_wrong):
    """A model that is out by one on the questions whose number `is_wrong`."""

    def answer(messages):
        number = int(messages[-1]["content"].split()[2])
        return f"It is {2 * number + is_wrong(number)}"

    return ChatPolicy(Scripted(answer, None))


WEAK, STRONG = adder(lambda n: n % 3 == 0), adder(lambda n: n in (3, 4))
"""On 30 sums, the second gains nine tasks and loses task 4."""


async def suite(out):
    envs = {"sums": await sums(), "few": await sums(6)}
    await run_suite(
        envs, {"weak": WEAK, "strong": STRONG}, by="topic", prices={"stand-in": Price(1, 2)}, out=out
    )


async def failing(out, count=60):
    """A third of the episodes get a 400, a few get a 500, and the scorer fails on the last but one."""

    def answer(body):
        number = int(body["messages"][-1]["content"])
        if number % 3 == 0:
            raise Refused(400, f"Request req_{number} was flagged")
        if number % 20 == 1:
            raise Refused(500, "The server had an error")
        return Says("Yes.")

    def scorer(episode):
        return 1 / (int(episode.task_id) - (count - 2)) > 0

    async with provider(answer) as server:
        policy = ChatPolicy(ChatModel("m", base_url=server.url, retries=0))
        asked = [Task(str(n), str(n)) for n in range(count)]
        await run_episodes(
            asked, env=ask, policy=policy, scorer=scorer, patience=0, max_failures=None, out=out
        )


async def workshop(out, turns=3):
    """A chat with four parallel calls of which one raises, then code, Markdown and Arabic, and a grade."""

    class Bench:
        def __init__(self, task): ...

        def stock(self, item: str) -> str:
            """Counts an item in the store."""
            return {"nut": "3 nuts", "bolt": "5 bolts", "washer": "8 washers"}[item]

        def python(self, code: str) -> str:
            """Runs a program."""
            return "\n".join(f"line {n}" for n in range(100))

        def grade_final_state(self):
            return Score(1, True, explanation="test_stock PASSED\ntest_total PASSED")

    def answer(body):
        turn = sum(message["role"] == "assistant" for message in body["messages"])
        if turn == 0:
            calls = [Call("stock", {"item": item}) for item in ("nut", "gear", "bolt", "washer")]
            return Says(MARKDOWN, reasoning="The store knows.", calls=calls, usage=Tokens(100, 20))
        if turn < turns - 1:
            return Says(MARKDOWN, calls=[Call("python", {"code": f"for n in range({turn}):\n    print(n)"})])
        return Says(ARABIC)

    env = tool_environment(state=Bench, tasks=[Task("count", "Count the stock.")], max_turns=turns)
    async with provider(answer) as server:
        policy = ChatPolicy(ChatModel("m", base_url=server.url))
        await run_episodes(env=replace(env, name="workshop"), policy=policy, out=out)


@asynccontextmanager
async def training(out, **options):
    """A real feed. A third of its groups have equal rewards, and the others earn more as samples go on."""

    async def scorer(episode):
        return 0 if int(episode.task_id) % 3 == 0 else episode.sample + episode.task_index / 100

    given = {"env": say, "policy": policy_of("Hi."), "samples": 2, "scorer": scorer, "max_staleness": 2}
    async with Runtime() as runtime, runtime.feed(tasks(30, 1), out=out, **given | options) as feed:
        yield feed


async def train(feed, versions):
    for _ in range(versions):
        await feed.take(4)
        async with feed.updating(feed.version + 1):
            pass


async def restarted_feed(out):
    """A feed that reached version 6 and was restarted from 2. Returns the figures of versions 0 to 4."""
    async with training(out) as first:
        await train(first, 2)
        state = first.state()
        await train(first, 4)
    async with training(out, state=state) as second:
        await train(second, 2)
    return [*first.stats[:2], *second.stats]


def keep_latest(run, count):
    """Replaces a run's records with their last lines, as a feed does."""
    lines = (run / "episodes.jsonl").read_bytes().splitlines(keepends=True)
    (run / "draft").write_bytes(b"".join(lines[-count:]))
    (run / "draft").replace(run / "episodes.jsonl")
