"""Finding the action in a reply."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors import InvalidAction
from actors.models.replies import make_reply
from actors.policies.parsing import read_action
from protocol.chat import ModelCall
from tests.models.games import PROMPT, TOOL, WORDS, json_values

UP, DOWN = '{"actions": ["up"]}', '{"actions": ["down"]}'
DEEP = '{"actions": ["up"], "x": ' + "[" * 300 + "]" * 300 + "}"


def action_in(text="", *arguments, name=TOOL, prompt=PROMPT):
    reply = make_reply(ModelCall("m"), text, [(None, name, each) for each in arguments])
    return read_action(reply, prompt, prompt.schema)


@pytest.mark.parametrize(
    "text",
    [
        UP,
        f"I go {{north}}, given {json.dumps({'x': 1})}:\n```json\n{UP}\n```",
        f"{UP} I repeat: {UP}",
        f"<think>{DOWN}</think>{UP}<think>{DOWN}",
        f"<function={TOOL}>{UP}</function>",
        f'<tool_call>{{"name": "{TOOL}", "arguments": {UP}}}</tool_call>',
        json.dumps({"name": TOOL, "parameters": UP}),
    ],
)
def test_a_whole_object_in_text_is_an_action(text):
    assert action_in(text) == ["up"]


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (" ", "empty"),
        (f"<think>{UP}", "empty"),
        ("Go up, then left. U L 1 0", "no JSON action"),
        (UP[:-1], "no JSON action"),
        ("{'actions': ['up']}", "no JSON action"),
        ('{"actions": ["up"], "odds": NaN}', "no JSON action"),
        pytest.param('{"a":' * 3000, "no JSON action", id="endless"),
        pytest.param(DEEP, "not a JSON object", id="deep"),
        (f"{UP} or rather {DOWN}", "differ"),
        (f"<function=jump>{UP}</function>", "no tool called 'jump'"),
        (f'{{"name": "jump", "arguments": {UP}}}', "no tool called 'jump'"),
        ('{"actions": ["up", "north"]}', "'north' is no direction"),
        ('{"actions": [1]}', "could not be read"),
    ],
)
def test_nothing_is_repaired_or_guessed(text, why):
    with pytest.raises(InvalidAction, match=why):
        action_in(text)


@pytest.mark.parametrize("arguments", [UP, json.loads(UP), json.dumps(UP)])
def test_a_structured_call_outranks_text(arguments):
    assert action_in(DOWN, arguments) == ["up"]


def test_several_calls_are_joined_in_order_if_the_game_allows():
    assert action_in("", UP, DOWN) == ["up", "down"]
    assert action_in(f"<tool_call>{DOWN}</tool_call><tool_call>{UP}</tool_call>") == ["down", "up"]
    with pytest.raises(InvalidAction, match="one is allowed"):
        action_in("", UP, DOWN, prompt=replace(PROMPT, join=None))


@pytest.mark.parametrize("bad", [UP[:-2], "", None, "[]", pytest.param(DEEP, id="deep")])
def test_one_bad_call_spoils_the_reply(bad):
    with pytest.raises(InvalidAction):
        action_in(UP, UP, bad)


PIECES = ["{", "}", '"', "[", "]", ":", UP, "<tool_call>", "<function=f>", "<think>", "</think>", "\\ud83d"]
OBJECTS = json_values("actions", "name", "arguments", "parameters", TOOL, "up").map(json.dumps)


@given(st.lists(st.sampled_from(PIECES) | OBJECTS | st.text(max_size=4)).map("".join))
def test_any_text_gives_legal_words_or_is_invalid(text):
    try:
        action = action_in(text)
    except InvalidAction:
        return
    assert action
    assert set(action) <= set(WORDS)


PROSE = st.text(st.characters(codec="utf-8", exclude_characters="{<"))


@given(PROSE, st.lists(st.sampled_from(WORDS), min_size=1), PROSE)
def test_prose_around_an_action_does_not_change_it(before, words, after):
    assert action_in(before + json.dumps({"actions": words}) + after) == words
