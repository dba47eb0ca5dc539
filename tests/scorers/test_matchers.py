import json
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actors import ChatModel, ChatPolicy, ConfigError, Matcher
from actors.scorers import patterns
from actors.scorers.choices import target_letter
from actors.scorers.numbers import answered_number, target_number
from actors.scorers.picks import chosen_letter
from tests.scorers.support import scored
from tests.standin import completion, stand_in

pytestmark = pytest.mark.anyio
CITIES = ["Rome", "Paris", "Oslo", "Bern"]


async def rewards(scorer, *cases):
    return [episode.reward for episode in await scored(scorer, cases)]


async def test_numeric_agrees_with_all_600_labels_of_gsm8k(conformance):
    text = (conformance / "gsm8k" / "example_model_solutions-150.jsonl").read_text()
    tries = [
        (attempt["solution"], row["ground_truth"], attempt["is_correct"])
        for row in map(json.loads, text.splitlines())
        for attempt in row.values()
        if isinstance(attempt, dict)
    ]
    episodes = await scored(Matcher("numeric"), [each[:2] for each in tries])
    assert len(tries) == 600
    assert [episode.success for episode in episodes] == [label for *_, label in tries]


@pytest.mark.parametrize("name", ["exact", "contains", "text"])
@pytest.mark.parametrize(
    "target",
    [
        {"Value": "Douro", "Aliases": ["Duero"]},
        {"text": ["Douro", "Duero"]},
        [{"text": "Duero", "answer_start": 3}],
    ],
)
async def test_a_benchmarks_object_of_answers_is_met_by_any_of_them(name, target):
    assert await rewards(Matcher(name), ("Duero", target), ("Tagus", target)) == [1, 0]


async def test_numeric_reads_worked_solutions_in_gsm8ks_format():
    working = "He packs 12 * 100 = <<12*100=1200>>1,200 nails.\nThen 1200 + 50 = <<1200+50=1250>>1250 nails."
    endings = ["A: 1250", "A: 1,250", "A: $1250.00", "A: 1200", "A: -1250", "A: 1250.5"]
    cases = [(f"{working}\n{ending}", f"{working}\nA: 1,250") for ending in endings]
    assert await rewards(Matcher("numeric"), *cases) == [1, 1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 and 4 make 7.\n#### 1,207\nChecked in 2 ways.", 1207),
        ("#### 1. Add them\nThat makes 12", 12),
        ("#### Step 1\nThat makes 12", 12),
        (r"So \boxed{\frac{3}{4}} of the 8", "3/4"),
        (r"\boxed{5}, no: \boxed{-1{,}250.5}", "-1250.5"),
        (r"\boxed{x = 12 \text{ cm}^2}", 12),
        (r"\boxed{\$10,\!000}", 10000),
        (r"\boxed{-\dfrac12}", "-1/2"),
        (r"\boxed{2\sqrt{3}}", None),
        (r"\boxed{3, 4}", None),
        ("The answer is **18** dollars for 9 eggs.", 18),
        ("The answer is 3 + 4 = 7.", 7),
        ("The answer is not 5, it is 7", 7),
        ("The answer is 12 (12 - 4 = 8)", 12),
        ("The answer is 18 or 19", None),
        ("#### 2^10", None),
        ("She loses -$5.50.", "-5.5"),
        ("It is \u22127 degrees", -7),
        ("pages 10-12", 12),
        ("about .5", "1/2"),
        ("1 1/2 cups", "3/2"),
        ("1.5e3", 1500),
        (r"2 \times 10^{-3}", "0.002"),
        ("2,5", "2.5"),
        ("1 000 000", 10**6),
        ("sides 3,4,5", 5),
        ("50%", 50),
        ("1/0", None),
        ("9" * 5000, None),
        ("no idea", None),
    ],
    ids=lambda value: str(value)[:30],
)
def test_the_answered_number_is_found(text, number):
    assert answered_number(text) == (number and Fraction(number))


@given(st.integers(-(10**24), 10**24), st.sampled_from(["#### {:,}", "\\boxed{{{}}} (2 ways)", "So {:,}."]))
def test_any_integer_reads_back_exactly(number, form):
    assert answered_number(form.format(number)) == target_number(form.format(number)) == number


@given(
    st.lists(st.sampled_from([*"019-,./e{} \nA)٣²", "\\frac", "\\boxed{", "####", "answer is"])).map("".join)
)
def test_no_text_breaks_the_readers(text):
    assert isinstance(answered_number(text), Fraction | None)
    assert isinstance(target_number(text), Fraction | int | None)
    assert chosen_letter(text, CITIES) in (None, *"ABCD")


@pytest.mark.timeout(20)
@pytest.mark.parametrize("unit", [" ", "# ", "1,", "\n", "\\boxed{", "answer, "])
def test_a_reply_that_repeats_itself_does_not_stall_the_readers(unit):
    text = f"A: {unit * (200_000 // len(unit))}\nSo 7"
    assert (answered_number(text), chosen_letter(text, CITIES)) == (7, None)


async def test_numbers_are_equal_exactly_or_within_the_tolerance():
    cases = ("0.3", 0.1 + 0.2), (str(10**18 + 1), 10**18), ("0.33", "1/3"), ("0", 0), ("4", [3, "4"])
    assert await rewards(Matcher("numeric"), *cases) == [1, 0, 0, 1, 1]
    assert await rewards(Matcher("numeric", tolerance=0.01), *cases) == [1, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("b", "B"),
        ("**(B)**", "B"),
        ("B. Paris", "B"),
        ("paris.", "B"),
        ("B: Paris", "B"),
        ("A: Paris", "B"),
        ("A city on the Seine. The answer is B.", "B"),
        ("A. no\nB. yes\nAnswer: B", "B"),
        ("The answer is A because it is.", "A"),
        (r"\boxed{\text{C}}", "C"),
        ("The answer is a city.", None),
        ("The answer is A or B.", None),
        ("A. Rome\nB. Paris", None),
        ("A\nB", None),
        ("Answer: F", None),
    ],
)
def test_one_choice_is_found_and_a_hedge_is_none(text, letter):
    assert chosen_letter(text, CITIES) == letter


async def test_a_choices_target_is_a_letter_an_option_or_an_index():
    assert [target_letter(each, CITIES) for each in ("b", "Paris", 1, 4, "1")] == [*"BBB", None, None]
    assert await rewards(Matcher("choice"), ("B", "Paris", {"choices": CITIES}), ("A", "B")) == [1, 0]


async def test_exact_and_contains_ignore_case_and_spacing_but_not_parts_of_words():
    cases = (" new  YORK.", "New York"), ("It is Rome, I say", "rome"), ("1.8 or 18", 8), ("是北京吧", "北京")
    assert await rewards(Matcher("exact"), *cases) == [1, 0, 0, 0]
    assert await rewards(Matcher("contains"), *cases) == [1, 1, 0, 1]


async def test_a_negative_number_does_not_contain_its_opposite():
    cases = ("It is -8", 8), ("\u22128", 8), ("It is -8", -8), ("pages 5-8", 8), ("so--8", 8), ("- 8", 8)
    assert await rewards(Matcher("contains"), *cases) == [0, 0, 1, 1, 1, 1]


async def test_regex_compares_its_group_or_takes_the_target_as_its_pattern():
    grouped = Matcher("regex", pattern=r"<a>(\w+)</a>")
    assert await rewards(grouped, ("<a>x</a><a>Y</a>", "y"), ("<a>x</a> y", "y"), ("y", "y")) == [1, 0, 0]
    assert await rewards(Matcher("regex", pattern=r"^\d+$"), ("12", None), ("a", None)) == [1, 0]
    assert await rewards(Matcher("regex"), ("grey", "gr[ae]y"), ("green", "gr[ae]y")) == [1, 0]
    with pytest.raises(ConfigError, match="not a regular expression"):
        Matcher("regex", pattern="(")


async def test_a_pattern_that_backtracks_for_ever_fails_only_its_episode(monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.1)
    stuck, fine = await scored(Matcher("regex", pattern="^(?:a+)+$"), [("a" * 80 + "!", None), ("aa", None)])
    assert (stuck.reward, fine.reward) == (None, 1)
    assert "nested repeats" in stuck.error.message


@pytest.mark.parametrize("name", ["exact", "contains", "regex", "numeric"])
async def test_reasoning_is_not_graded(name):
    cases = ("<think>7</think>no", "7"), ("<think>7", "7"), ("7</think>", "7"), ("<think>8</think>7", "7")
    assert await rewards(Matcher(name), *cases) == [0, 0, 0, 1]


@pytest.mark.parametrize(("text", "reward"), [("First we have 7", 0), ("#### 7\nTo check", 1)])
async def test_a_reply_that_was_cut_off_counts_only_if_it_marked_its_answer(text, reward):
    async with stand_in(completion(text, finish="length")) as server:
        policy = ChatPolicy(ChatModel("m", base_url=server.url))
        [episode] = await scored(Matcher("numeric"), [("", 7)], policy)
    assert episode.reward == reward
    assert "--max-tokens" in episode.explanation


async def test_an_unusable_target_is_a_failure_and_not_a_zero():
    targets = [None, [], "7 or 8", "(7)", "7-", "#DIV/0!", "H7"]
    episodes = await scored(Matcher("numeric"), [("7", target) for target in targets])
    assert [(episode.reward, episode.error.stage) for episode in episodes] == [(None, "scorer")] * 7


async def test_an_explanation_keeps_a_fraction_that_no_decimal_equals():
    (episode,) = await scored(Matcher("numeric"), [("16/81", "3/4")])
    assert episode.explanation == "found 16/81, expected 0.75"
