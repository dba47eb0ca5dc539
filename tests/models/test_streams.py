"""However a stream is framed, and wherever the network splits it, the reply is the same."""

import asyncio
import json
from itertools import pairwise

import pytest
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st

from actors.models.dialects.chat import Assembler
from actors.models.streams import EventParser
from tests.models.games import HELLO
from tests.models.vendors import PLAIN, each_api, model_at, without_times
from tests.providers import provider
from tests.providers.samples import REPLIES

NEWLINES = ["\n", "\r\n", "\r"]
LINE = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), max_size=6)
IGNORED = st.sampled_from([":", ": data: no", "event: delta", "id: 7", "retry: 10", "database: no"])


def split(data, places):
    return [data[start:end] for start, end in pairwise([0, *sorted(places), len(data)])]


def parsed(chunks):
    parser = EventParser()
    return [event for chunk in chunks for event in parser.feed(chunk)]


@st.composite
def streams(draw):
    """The bytes of a stream, and the data of each of its events."""
    newline, lines = draw(st.sampled_from(NEWLINES)), []
    events = draw(st.lists(st.lists(LINE, min_size=1, max_size=3).filter(any), min_size=1, max_size=4))
    for event in events:
        lines += draw(st.lists(IGNORED | st.just(""), max_size=2))
        for line in event:
            space = " " if line.startswith(" ") or draw(st.booleans()) else ""
            lines += [f"data:{space}{line}", *draw(st.lists(IGNORED, max_size=1))]
        lines.append("")
    return "".join(line + newline for line in lines).encode(), ["\n".join(event).encode() for event in events]


@given(streams())
def test_a_split_at_any_byte_gives_the_same_events(stream):
    data, events = stream
    for place in range(len(data) + 1):
        assert parsed(split(data, [place])) == events
    assert parsed(split(data, range(len(data)))) == events


def test_line_endings_may_be_mixed():
    data = b"data: a\r\ndata: b\rdata: c\n\r\ndata: d\n\rdata: e\r\n\n"
    for place in range(len(data) + 1):
        assert parsed(split(data, [place, place])) == [b"a\nb\nc", b"d", b"e"]


@pytest.mark.parametrize("newline", NEWLINES)
def test_an_event_is_held_back_until_its_blank_line(newline):
    parser = EventParser()
    assert parser.feed(f"data: a{newline}".encode()) == []
    assert parser.feed(newline.encode()) == [b"a"]


async def whole_and_streamed(api, says, framing, fractions):
    vendor = PLAIN[api](**framing)

    async def chunks(body):
        data = vendor.stream(says, body)
        for chunk in filter(None, split(data, [int(len(data) * fraction) for fraction in fractions])):
            yield chunk
            for _ in range(5):  # The client reads this chunk before the next one can join it.
                await asyncio.sleep(0)

    async with provider(
        says, lambda body: web.Response(body=chunks(body), content_type="text/event-stream")
    ) as server:
        return [
            await model_at(server, api=api, stream=each, retries=0).complete(HELLO) for each in (False, True)
        ]


@each_api
@settings(max_examples=25)
@given(
    says=st.sampled_from(list(REPLIES.values())),
    framing=st.fixed_dictionaries(
        {
            "newline": st.sampled_from(NEWLINES),
            "pings": st.booleans(),
            "multiline": st.booleans(),
            "piece": st.integers(1, 20),
        }
    ),
    random=st.randoms(use_true_random=True),
)
def test_a_stream_in_any_pieces_gives_the_reply_that_a_whole_body_does(api, says, framing, random):
    whole, streamed = asyncio.run(
        whole_and_streamed(api, says, framing, [random.random() for _ in range(60)])
    )
    assert without_times(streamed) == without_times(whole)


DELTAS = st.sampled_from(
    [
        {"content": "é"},
        {"content": '"delta": {}'},
        {"content": "delta"},
        {"reasoning": "so"},
        {"tool_calls": [{"index": 0, "function": {"arguments": "1"}}]},
        {},
        None,
    ]
)
CHOICE_FIELDS = st.sampled_from([{}, {}, {}, {"token_ids": [7]}, {"logprobs": None}, {"a": {"b": "c"}}])


@given(st.lists(st.tuples(DELTAS, CHOICE_FIELDS, st.sampled_from([0, 0, 0, 1]))), st.booleans())
def test_chunks_that_differ_only_in_their_deltas_add_up_as_any_others_do(chunks, ensure_ascii):
    def assembled(padding):
        assembler = Assembler()
        for delta, fields, created in chunks:
            event = {"created": created, "choices": [{"delta": delta} | fields]} | padding
            assembler.add(json.dumps(event, ensure_ascii=ensure_ascii, separators=",:").encode())
        assembler.add(b"[DONE]")
        return assembler.body

    assert (
        assembled({})
        == assembled({"obfuscation": "Xy3"})
        == assembled({"obfuscation": "so that each is read whole"})
    )
