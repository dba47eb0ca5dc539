"""An agent's request is parsed from what is new in it, and is still exactly what the agent sent."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors.agents.apis.requests import Refusal
from actors.agents.bodies import MAX_DEPTH, BodyParser

LONG = {"role": "user", "content": "x" * 20_000}
TEXTS = st.sampled_from(["]", "a]", "a,1]", '"]}', '],"messages":[1', "\\", "é\ud800"])
PLACES = st.sampled_from(["history", "history", "history", "tools", "stop", "parts", "text", "seed", "none"])
STYLES = st.sampled_from([{}, {"separators": (",", ":")}, {"indent": 1}])


@given(st.permutations(range(4)), STYLES, st.lists(st.tuples(PLACES, TEXTS), max_size=12))
def test_wherever_a_request_grows_it_is_read_as_a_whole_one_is(order, style, edits):
    messages = [LONG, {"role": "user", "content": ["]"]}]
    fields = [("messages", messages), ("tools", [{"a": []}]), ("stop", ["]"]), ("seed", 0)]
    body, parser, read = dict(fields[at] for at in order), BodyParser(), []
    for place, text in edits:
        match place:
            case "history":
                messages.append({"role": "user", "content": [text]})
            case "tools" | "stop":
                body[place].append(text)
            case "parts":
                messages[-1]["content"].append(text)
            case "text":
                messages[-1]["content"][-1] = f"{messages[-1]['content'][-1][:-1]},1]"
            case "seed":
                body["seed"] += 1
        content = json.dumps(body, **style).encode()
        read.append((parser.parse(content), BodyParser().parse(content)))
    assert all(json.dumps(continued) == json.dumps(whole) for continued, whole in read)


@pytest.mark.parametrize("field", ["messages", "input"])
@pytest.mark.parametrize("after", [{}, {"model": "m", "tools": [[]]}])
def test_earlier_messages_are_not_parsed_again_even_after_a_short_side_call(field, after):
    parser = BodyParser()
    first = parser.parse(json.dumps({"n": 1, field: [LONG]} | after).encode())
    parser.parse(json.dumps({field: [{"content": "A title?"}]}).encode())
    second = parser.parse(json.dumps({"n": 1, field: [LONG, {}]} | after).encode())
    assert second[field][0] is first[field][0]
    assert (first[field], second[field]) == ([LONG], [LONG, {}])


@pytest.mark.parametrize(
    ("history", "added", "problem"),
    [
        (b"{}", b",", "JSON object"),
        (b"", b",{}", "JSON object"),
        (b"{}", b",{", "JSON object"),
        (b"{}", b"," + b"[" * (MAX_DEPTH - 1) + b"]" * (MAX_DEPTH - 1), "nest"),
    ],
)
def test_an_addition_is_refused_as_the_whole_request_would_be(history, added, problem):
    parser, start = BodyParser(), b'{"system":"%b","messages":[%b' % (b"x" * 20_000, history)
    parser.parse(start + b"]}")
    for each in (parser, BodyParser()):
        with pytest.raises(Refusal, match=problem):
            each.parse(start + added + b"]}")
