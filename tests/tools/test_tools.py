import functools
import json
import threading
from typing import Annotated, Literal

import anyio
import pytest
from pydantic import BaseModel, Field

from actors import (
    ChatModel,
    ChatPolicy,
    ConfigError,
    FatalError,
    Matcher,
    RunStopped,
    ScriptedPolicy,
    Task,
    Tool,
    check_environment,
    load_environment,
    run_episodes,
    tool_environment,
)
from actors.envs.tools.env import MAX_CALLS
from tests.conftest import ROOT
from tests.standin import completion, stand_in

pytestmark = pytest.mark.anyio
both_loops = pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
WAREHOUSE = ROOT / "examples" / "warehouse.py"


def divide(top: int, bottom: int = 1) -> float:
    """Divides."""
    return top / bottom


def calling(*calls):
    listed = [
        {"id": f"c{index}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "2", "tool_calls": listed}


async def play(tools, *replies, **options):
    env = tool_environment(tools, tasks=[Task("t", "Go.", 2)], scorer=Matcher("numeric"), **options)
    return (await run_episodes(env=env, policy=ScriptedPolicy(replies))).episodes[0]


async def results(tools, *calls, **options):
    episode = await play(tools, calling(*calls), "2", **options)
    assert (episode.stop, episode.reward) == ("terminated", 1)
    messages = episode.steps[0].observation
    assert [message["tool_call_id"] for message in messages] == [f"c{n}" for n in range(len(calls))]
    return [message["content"] for message in messages]


async def test_a_model_is_offered_the_tools_and_told_their_results():
    broken = completion(tool="in_stock")
    broken["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"] = "{item"
    script = broken, completion(tool="in_stock", arguments={"item": "bolt"}), completion("4,080 cents")
    async with stand_in(*script) as server:
        policy = ChatPolicy(ChatModel("m", base_url=server.url))
        result = await run_episodes(env=await load_environment(WAREHOUSE), policy=policy, max_tasks=1)
    assert result.episodes[0].reward == 1
    assert [tool["function"]["name"] for tool in server.bodies[2]["tools"]] == ["in_stock", "price_list"]
    told = [message["content"] for message in server.bodies[2]["messages"] if message["role"] == "tool"]
    assert ("not a JSON object" in told[0], told[1]) == (True, "340")


async def test_the_example_passes_the_checker():
    assert {each.outcome for each in await check_environment(await load_environment(WAREHOUSE))} == {"passed"}


async def test_annotations_give_the_schema_and_convert_the_arguments():
    class Point(BaseModel):
        x: int

    def plot(
        at: Point, /, json: Annotated[int, Field(description="Size.")], key: str, ink: Literal["red"] = "red"
    ):
        """Plots."""
        return {"sum": at.x + json, "key": key, "ink": ink}

    tool = Tool.of(functools.partial(plot, key="fixed"))
    assert (tool.name, tool.description, tool.parameters["required"]) == ("plot", "Plots.", ["at", "json"])
    assert tool.parameters["properties"]["json"] == {"description": "Size.", "type": "integer"}
    good, bad = await results(
        [tool], *[("plot", {"at": {"x": 1}, "json": "2"} | m) for m in ({}, {"key": ""})]
    )
    assert json.loads(good) == {"sum": 3, "key": "fixed", "ink": "red"}
    assert "key: Extra inputs" in bad


async def test_mistakes_and_exceptions_go_back_to_the_model():
    def leave() -> None:
        raise SystemExit(3)

    calls = ("divide", {"top": "x"}), ("divide", {"top": 1, "bottom": 0}), ("add", {}), ("leave", {})
    typed, zero, unknown, left = await results([divide, leave], *calls)
    assert typed.startswith("Error: bad arguments: top: Input should be a valid integer")
    assert zero == "Error: ZeroDivisionError: division by zero"
    assert unknown.endswith("use one of divide, leave")
    assert left == "Error: SystemExit: 3"


@both_loops
async def test_one_replys_calls_run_at_once_and_plain_ones_off_the_loop(anyio_backend):
    barrier = threading.Barrier(3, timeout=20)

    def meet(name: str) -> str:
        barrier.wait()
        return name

    assert await results([meet], *[("meet", {"name": name}) for name in "abc"]) == [*"abc"]


async def test_calls_can_be_kept_in_order():
    log = []

    async def note(name: str) -> None:
        log.append(name)
        await anyio.lowlevel.checkpoint()
        log.append(name)

    await results([note], ("note", {"name": "a"}), ("note", {"name": "b"}), parallel=False)
    assert log == [*"aabb"]


@both_loops
async def test_a_call_past_its_deadline_is_an_error_for_the_model(anyio_backend):
    release = threading.Event()

    def block() -> None:
        release.wait()

    ready_made = Tool(name="wait", description="", parameters={}, call=lambda _: anyio.sleep_forever())
    tools = [Tool.of(block, timeout=0.02), ready_made]
    told = await results(tools, ("block", {}), ("wait", {}), timeout=0.01)
    release.set()
    assert told == ["Error: block did not finish within 0.02 s", "Error: wait did not finish within 0.01 s"]


async def test_output_and_the_number_of_calls_are_capped():
    async def spill() -> str:
        return "start" + "." * 1000 + "close"

    told = await results([spill], *[("spill", {})] * (MAX_CALLS + 1), max_output=10)
    assert set(told[:-1]) == {"start\n[1,000 characters left out]\nclose"}
    assert "at most 32 calls" in told[-1]


async def test_a_model_that_never_answers_is_truncated_and_not_credited():
    episode = await play([divide], *[calling(("divide", {"top": 2}))] * 9, max_turns=2)
    assert (episode.stop, len(episode.steps), episode.reward) == ("truncated", 2, 0)


async def test_a_fatal_error_in_a_tool_stops_the_run():
    async def pay() -> None:
        raise FatalError("the quota is spent")

    with pytest.raises(RunStopped, match="the quota is spent"):
        await play([pay], calling(("pay", {}), ("pay", {})))


def untyped(value): ...
def opaque(lock: threading.Event): ...


@pytest.mark.parametrize("tools", [[], [divide, divide], [untyped], [opaque], [lambda: 1], ["divide"]])
def test_tools_that_cannot_be_offered_are_refused_at_once(tools):
    with pytest.raises(ConfigError):
        tool_environment(tools)
