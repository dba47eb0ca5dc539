"""`TokenIds` behaves as the list of its ids does, and a long conversation's ids are held once."""

import pickle
import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from actors.runs.journal import EpisodeJournal
from protocol.chat import ModelCall, Reply, TokenChain
from protocol.json_data import dumps
from protocol.token_ids import TokenIds

PIECES = st.lists(st.lists(st.sampled_from([0, 1, 1, 1, 2**40]), max_size=5), max_size=5)


def joined(pieces, start=()):
    return sum(pieces, TokenIds.of(start))


@given(PIECES, st.slices(30))
def test_it_reads_as_a_list_does(pieces, part):
    ids, plain = joined(pieces), [each for piece in pieces for each in piece]
    assert (len(ids), list(ids), dumps(ids)) == (len(plain), plain, dumps(plain))
    assert [ids[at] for at in range(-len(plain), len(plain))] == plain * 2
    assert list(ids[part]) == plain[part]
    assert pickle.loads(pickle.dumps(ids)) == plain
    assert ids != [*plain, 0]
    assert (start := [5]) + ids == start + plain


@given(PIECES, PIECES, PIECES)
def test_the_shared_start_is_found_however_the_two_were_put_together(start, one, other):
    base = joined(start)
    one, other = joined(one, base), joined(other, base)
    pairs = enumerate(zip(one, other, strict=False))
    expected = next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))
    for ours in (one, TokenIds.of(list(one))):
        assert ours.shared_length(other) == other.shared_length(ours) == expected


def test_a_record_holds_plain_ids_of_which_equal_ones_are_one_object():
    class Scalar:  # As NumPy's are.
        def __index__(self):
            return 50_000

    first, second = (
        TokenChain().shortened(ModelCall("m", prompt_token_ids=[Scalar(), Scalar()])).prompt_token_ids
    )
    assert first == 50_000
    assert first is second


def test_a_journal_that_is_read_back_holds_each_prompts_ids_once():
    journal, ids = EpisodeJournal("task", 0), TokenIds()
    for turn in range(100):
        call = ModelCall("m", prompt_token_ids=(ids := ids + range(1_000, 2_000)), token_ids=[7])
        journal.append(turn, 0, 0, Reply({"role": "assistant", "content": ""}, "", (), call))
        ids += [7]
    tracemalloc.start()
    try:
        journal.rewind()
        assert len(journal.calls()) == 100
        assert tracemalloc.get_traced_memory()[1] < 5_000_000  # A list for each prompt takes 200 MB.
    finally:
        tracemalloc.stop()
    prompt = journal.lookup(99, 0, 0).call.prompt_token_ids
    assert (type(prompt), prompt) == (list, list(ids)[:-1])
