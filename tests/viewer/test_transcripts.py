import json
import re
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it.tree import SyntaxTreeNode

from actors import ChatModel, ChatPolicy, Step, Task, load_environment, run_episodes
from actors.envs.neon.missions import MISSIONS, procedural_mission
from actors.envs.neon.picture import picture
from actors.viewer import markup, page
from actors.viewer.human import fields_by_choice
from actors.viewer.markup import MARKDOWN, tree_of
from actors.viewer.transcript import transcript_of
from protocol.chat import Usage
from protocol.interfaces import Prompt
from tests.providers import Call, Says, provider
from tests.viewer.support import HOSTILE_MARKDOWN, WEAK, sums, tool_says

pytestmark = pytest.mark.anyio


def text_of(nodes):
    return "".join(node if isinstance(node, str) else text_of(node[2]) for node in nodes)


def signs_of(text):
    return "".join(text.split())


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


@pytest.mark.parametrize(
    "text",
    [
        "| case | formula |\n|---|---|\n| abs | |x - 3| = 5 so x = 8 |",
        "| case | formula |\n|---|---|\n| or | `a || b` is true |",
        "| a | b | c |\n|---|---|---|\n| or | `a | b` |",
        "| a |\n|---|\n| \\|x\\| |",
        "  12\n- 5\n+ 3\n* 2\n= 10",
        "7) seven\n9) nine",
        "2 *3* 4, glob **/*.py and src/**/x",
        "2 **3** 4 and a *b* c",
        "**/a and **/b/**",
        ">>> 1 + 1\n2",
        "x\n>= 5",
        "x\n> 5",
        "#### 18",
        "# of apples: 3",
        "## Written in C #",
    ],
)
def test_markdown_keeps_every_sign_that_may_be_text_and_still_renders_the_other_blocks(text):
    first, *rest = tree_of(f"**Work:**\n\n{text}", MARKDOWN)
    assert ("strong" in tags_of([first]), signs_of(text_of(rest))) == (True, signs_of(text))


def test_ordinary_markdown_is_rendered():
    text = (
        "# Title\r\n\r\nIt is **42**, by `f`.\n\n---\n\n> One\n> > two\n\n1. **a**: b\n   - c\n"
        "     ```py\n     x = 1\n     ```\n\n| a | b |\n|:--|--:|\n| `c` | **d** |\n| e |"
    )
    tree = tree_of(text, MARKDOWN)
    assert [node[0] for node in tree] == ["h1", "p", "hr", "blockquote", "ol", "table"]
    assert signs_of(text_of(tree)) == "TitleItis42,byf.Onetwo1.a:b-cx=1abcde"


@pytest.mark.parametrize(
    ("text", "shown"), [("```x = 5\ny\n```", "x = 5y"), ("```console\n$ ls\nlast", "$ ls\nlast")]
)
def test_a_fence_loses_neither_its_label_nor_its_last_line(text, shown):
    assert text_of(tree_of(text, MARKDOWN)) == shown
    assert text_of(tree_of("$ ls\nlast", "console")) == "$ ls\nlast"


@given(
    st.lists(
        st.sampled_from(
            [*"a1+=.)\\|*_`\n\r\0", "**", "\n\n", "\n- ", "\n+ ", "\n2. ", "\n> ", "\n## ", "\n```", "    "]
            + ["\n\n|a|\n|-|\n", "\n\na|a\n-|-\n"] * 3
        ),
        min_size=5,
    )
)
def test_markdown_keeps_in_order_all_that_cannot_be_its_own_sign(pieces):
    text = "`x` " + "".join(pieces)
    if tree := tree_of(text, MARKDOWN):
        kept = r"[a12+=.)\\\0]"
        assert re.findall(kept, text_of(tree).replace("\ufffd", "\0")) == re.findall(kept, text)


def test_a_repetitive_reply_is_rendered_without_searching_siblings_and_colouring_has_a_limit(monkeypatch):
    for name in ("previous_sibling", "next_sibling"):
        monkeypatch.delattr(SyntaxTreeNode, name)
    assert text_of(tree_of("**a** " * 100, MARKDOWN)).split() == ["a"] * 100
    monkeypatch.setattr(markup, "_COLOURING_SECONDS", -1)
    assert tree_of("return 1", "python") == [["pre", None, ["return 1"]]]


@pytest.mark.parametrize(
    "text",
    [
        "We need a **root**, so\nfrom math import sqrt\nand go on.",
        "from math import sqrt is the **line** to add",
    ],
)
def test_prose_that_names_an_import_is_not_a_program(text):
    assert tags_of(tree_of(text, MARKDOWN)) == {"p", "strong"}
    assert tags_of(tree_of("from math import sqrt, pi\n# Twice it\nx = 2", MARKDOWN)) == {"pre", "span"}
    assert tree_of("Here is **it**:\ndef f():\n# Twice\n    pass", MARKDOWN) is None


async def test_a_result_that_is_a_json_object_is_shown_by_field_unless_that_would_lose_some(tmp_path):
    whole = json.dumps({"returncode": 1, "output": "a\nb", "id": 2**70, "more": None})
    kept = ['{"a": 1, "a": 2}', "{}", '{"a": ', "[1]", '{"a": "\\ud800"}']
    [episode] = (await tool_says(tmp_path, whole, *kept)).episodes
    first, *rest = (call for entry in transcript_of(episode) for call in entry.get("calls", ()))
    [part] = first["result"]
    assert {each["name"]: each["part"].text for each in part["fields"]} == {
        "returncode": "1",
        "output": "a\nb",
        "id": str(2**70),
        "more": "null",
    }
    assert (part["text"], first["failed"]) == (whole, True)
    assert [call["result"][0].text for call in rest] == kept


async def test_a_steps_tokens_say_how_many_calls_they_leave_out():
    [episode] = (await run_episodes(env=await sums(1), policy=WEAK)).episodes
    [call] = episode.steps[0].calls
    step = replace(episode.steps[0], calls=[call, replace(call, usage=None), replace(call, usage=Usage(5))])
    [entry] = (each for each in transcript_of(replace(episode, steps=[step])) if each["kind"] == "step")
    assert entry["tokens"] == {"input_tokens": 412, "output_tokens": 23, "calls_without_usage": 2}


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
