import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors import ChatModel, ChatPolicy, Step, Task, load_environment, run_episodes
from actors.envs.neon.missions import MISSIONS, procedural_mission
from actors.envs.neon.picture import picture
from actors.viewer import page
from actors.viewer.human import fields_by_choice
from actors.viewer.markup import MARKDOWN, tree_of
from actors.viewer.transcript import transcript_of
from protocol.interfaces import Prompt
from tests.providers import Call, Says, provider
from tests.viewer.support import HOSTILE_MARKDOWN

pytestmark = pytest.mark.anyio


def text_of(nodes):
    return "".join(
        node if isinstance(node, str) else (node[1] or "") * (node[0] == "li") + text_of(node[2])
        for node in nodes
    )


def tags_of(nodes):
    return {tag for node in nodes if not isinstance(node, str) for tag in (node[0], *tags_of(node[2]))}


def test_markdown_makes_no_link_or_image_and_keeps_their_text():
    tree = tree_of(HOSTILE_MARKDOWN, MARKDOWN)
    assert tags_of(tree) == {"p", "strong", "pre", "span"}
    assert all(f"127.0.0.1:9/{name}" in text_of(tree) for name in "acd")


@pytest.mark.parametrize(
    "text", ["2*3 + 4*5", "x**2 + y**2", "__init__", r"\(x\) \[y\] \\", "&lt;", "a\n    b"]
)
def test_markdown_leaves_arithmetic_names_and_indentation_as_they_were_written(text):
    assert text_of(tree_of(f"`a` {text}", MARKDOWN)) == f"a {text}"


@pytest.mark.parametrize("text", ["# # #\n# P #", "**a** " * 30_000, "> " * 30 + "**deep**"])
def test_a_board_and_what_is_too_long_or_too_deep_stay_plain(text):
    assert tree_of(text, MARKDOWN) is None


@given(
    st.lists(
        st.sampled_from(
            ["a", "b ", "**", "*", "`", "\n", "\n\n", "> ", "- ", "## ", "[", "](", ")", "<", "    "]
        )
    )
)
def test_markdown_loses_no_letter(pieces):
    text = "`x` " + "".join(pieces)
    if "```" not in text and (tree := tree_of(text, MARKDOWN)):
        assert Counter(re.findall("[ab]", text_of(tree))) == Counter(re.findall("[ab]", text))


def test_a_program_without_a_fence_is_shown_as_code():
    code = "def f(x):\n    # twice\n    return `x` * 2"
    [block] = tree_of(code, MARKDOWN)
    assert (block[0], text_of([block])) == ("pre", code)


async def test_in_a_game_the_next_board_is_the_result_of_the_call_before_it():
    async with provider(Says(calls=[Call("interact_many", {"actions": ["up"]})])) as server:
        env, policy = await load_environment("sokoban"), ChatPolicy(ChatModel("m", base_url=server.url))
        result = await run_episodes(env=env, policy=policy, max_tasks=1, max_turns=3)
    calls = [call for entry in transcript_of(result.episodes[0]) for call in entry.get("calls", ())]
    assert [call["result"] and call["result"][0].text[:13] for call in calls] == [
        "Steps used: 1",
        "Steps used: 2",
        None,
    ]


@pytest.mark.parametrize(
    "observation",
    [
        [{"role": 1, "content": {"a": 1}, "tool_calls": [7, {"function": 3}]}],
        [{"role": "tool", "content": None}],
        0,
        "",
    ],
)
async def test_an_odd_observation_is_still_an_entry(observation):
    class Odd:
        def __init__(self, task): ...

        def reset(self):
            return observation

        def step(self, action):
            return Step(observation, terminated=True)

    [episode] = (await run_episodes([Task("a")], env=Odd, policy=lambda turn: 1)).episodes
    assert [entry["kind"] for entry in transcript_of(episode)] == ["message", "step", "message", "message"]


async def test_the_fields_of_each_action_are_found_only_where_they_differ():
    uses = fields_by_choice((await load_environment("neon")).prompt)["uses"]
    assert (uses["noop"], uses["trade_resources"]) == ([], ["resource", "amount"])
    schema = {"properties": {"kind": {"enum": ["a", "b"]}, "note": {"type": "string"}}, "required": ["kind"]}
    for read in (dict, lambda arguments: arguments["kind"], lambda arguments: 1 / 0):
        assert fields_by_choice(Prompt(schema=schema, read=read)) is None


@pytest.mark.parametrize(
    "mission", [*MISSIONS, *(procedural_mission(level, 7) for level in range(1, 6))], ids=lambda m: m.id
)
async def test_neons_screen_has_enough_key_words_to_win(mission):
    env = await load_environment("neon")
    observation = await env.factory(mission).reset()
    advice = re.sub(r"<[^>]*>", "", picture(observation, {}, mission)).partition("TO WIN")[2]
    screen = (env.prompt.show(observation).partition("Turns used")[0].partition("\n")[2] + advice).lower()
    words = mission.target["required_message_keywords"]
    assert sum(word in screen for word in words) / len(words) >= 0.66


def test_no_two_modules_of_the_page_declare_the_same_name():
    names = re.findall(r"^(?:async function|function|class|const|let) (\w+)", page._assets()[0], re.M)
    assert "openPage" in names
    assert [name for name, count in Counter(names).items() if count > 1] == []
