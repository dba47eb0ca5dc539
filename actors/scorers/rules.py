"""The rule behind each matcher's name: how it reads a target, and how it compares an answer with one."""

from collections.abc import Mapping
from decimal import Context, Decimal, Inexact
from fractions import Fraction
from typing import Any, NamedTuple

from actors.scorers.choices import options_in, options_in_prompt, target_letter
from actors.scorers.math_answers import answered_expression, target_expression
from actors.scorers.math_equality import MAX_SECONDS, MathEquality
from actors.scorers.numbers import answered_number, target_number
from actors.scorers.patterns import RegexSearcher, compile_pattern
from actors.scorers.picks import chosen_letter
from actors.scorers.texts import TextAnswer, contains, normalise
from protocol.json_data import as_text
from protocol.records import Task

MAX_SEARCHED = 50_000
"""How many characters, from an answer's end, every rule but `exact` and `contains` searches."""

_RELATIVE_EPSILON = Fraction(1, 10**14)


class Answer(NamedTuple):
    text: str
    task: Task
    cut_off: bool
    """The reply reached its token limit, so its last number or letter is no answer unless it is marked."""

    @property
    def end(self) -> str:
        return self.text[-MAX_SEARCHED:]


class Outcome(NamedTuple):
    found: Any
    """What the answer gives, or None if it gives nothing."""
    right: bool | None
    """None if the rule could not decide."""
    scores: Mapping[str, float] = {}
    remark: str = ""


class Rule:
    """`exact`, and the defaults of the other rules."""

    blocks = False
    """Whether `compare` waits on another process, and so needs a thread."""
    needs_target = True
    target_hint = ""
    """What a target must be, for the error about one that cannot be read."""
    no_answer = Outcome(None, False)

    def read_target(self, target: Any, task: Task) -> Any:
        """Returns the target in the form that `compare` takes, or None if it cannot be read."""
        return normalise(as_text(target))

    def compare(self, answer: Answer, wanted: list[Any]) -> Outcome:
        return Outcome(answer.text, normalise(answer.text) in wanted)

    def right_reply(self, target: Any, task: Task) -> str | None:
        """Writes a readable target as a model would answer it. None if a target is not an answer."""
        return as_text(target)


class Contains(Rule):
    def compare(self, answer: Answer, wanted: list[Any]) -> Outcome:
        normalised = normalise(answer.text)
        return Outcome(answer.text, any(contains(normalised, target) for target in wanted))


class Text(Rule):
    no_answer = Outcome(None, False, {"f1": 0.0})

    def read_target(self, target: Any, task: Task) -> str:
        return TextAnswer(as_text(target).strip()).text or as_text(target).strip()

    def compare(self, answer: Answer, wanted: list[str]) -> Outcome:
        said = TextAnswer(answer.end)
        if answer.cut_off and not said.is_marked:
            return self.no_answer
        return Outcome(said.text, any(map(said.gives, wanted)), {"f1": max(map(said.f1, wanted))})


class Numeric(Rule):
    target_hint = "one number, or mark it with ####; for an expression, use --scorer math"

    def __init__(self, tolerance: float) -> None:
        self._tolerance = Fraction(str(tolerance))

    def read_target(self, target: Any, task: Task) -> Fraction | int | None:
        return target_number(as_text(target).strip())

    def compare(self, answer: Answer, wanted: list[Fraction]) -> Outcome:
        number = answered_number(answer.end, marked_only=answer.cut_off)
        return Outcome(number, number is not None and any(self._is_near(number, each) for each in wanted))

    def _is_near(self, number: Fraction, target: Fraction) -> bool:
        both_whole = number.denominator == target.denominator == 1
        rounding = 0 if both_whole else abs(target) * _RELATIVE_EPSILON
        return abs(number - target) <= self._tolerance + rounding


class Math(Rule):
    blocks = True
    target_hint = "a number or an expression in LaTeX"

    def __init__(self) -> None:
        self.equality = MathEquality()

    def read_target(self, target: Any, task: Task) -> str | None:
        return None if isinstance(target, dict) else target_expression(as_text(target).strip())

    def compare(self, answer: Answer, wanted: list[str]) -> Outcome:
        if not (found := answered_expression(answer.end, marked_only=answer.cut_off)):
            return self.no_answer
        undecided = False
        for target in wanted:
            if equal := self.equality.are_equal(target, found):
                return Outcome(found, True)
            undecided |= equal is None
        if undecided:
            return Outcome(found, None, remark=f"math-verify could not compare them in {MAX_SECONDS:g} s")
        return Outcome(found, False)

    def right_reply(self, target: Any, task: Task) -> str:
        return rf"\boxed{{{self.read_target(target, task)}}}"


class Choice(Rule):
    target_hint = "a letter or one of the options"

    def read_target(self, target: Any, task: Task) -> str | None:
        return target_letter(target, options_in(task.metadata))

    def compare(self, answer: Answer, wanted: list[str]) -> Outcome:
        options = options_in(answer.task.metadata)
        if not options:
            listed = options_in_prompt(answer.task.input)
            # A list that stops short of the target's letter is not the question's options.
            options = listed if ord(max(wanted)) - ord("A") < len(listed) else []
        letter = chosen_letter(answer.end, options, marked_only=answer.cut_off)
        return Outcome(letter, letter in wanted)

    def right_reply(self, target: Any, task: Task) -> str:
        return f"Answer: {self.read_target(target, task)}"


class Regex(Rule):
    blocks = True

    def __init__(self, pattern: str | None) -> None:
        self._pattern = compile_pattern(pattern) if pattern else None
        self._searcher = RegexSearcher()
        self.needs_target = self._pattern is None or self._pattern.groups > 0

    def read_target(self, target: Any, task: Task) -> str:
        text = as_text(target).strip()
        return normalise(text) if self._pattern else compile_pattern(text).pattern

    def compare(self, answer: Answer, wanted: list[str]) -> Outcome:
        for pattern in [self._pattern.pattern] if self._pattern else wanted:
            if (found := self._searcher.last_match(pattern, answer.end)) is not None:
                return Outcome(found, not (self._pattern and wanted) or normalise(found) in wanted)
        return self.no_answer

    def right_reply(self, target: Any, task: Task) -> None:
        return None  # No reply can be written from a pattern.


def format_value(value: Any) -> str:
    """Writes what a rule found or read, for an explanation."""
    if isinstance(value, str):
        return repr(value if len(value) <= 80 else f"{value[:77]}...")
    context = Context()
    decimal = context.divide(Decimal(value.numerator), value.denominator)
    # Rounding could make a wrong answer look like the target, so 1/3 stays a fraction.
    is_short_fraction = 1 < value.denominator < 10**9 and abs(value.numerator) < 10**context.prec
    return str(value if context.flags[Inexact] and is_short_fraction else decimal)
