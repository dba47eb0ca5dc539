"""Reading a task's tests, in the layouts of public benchmarks. They are parsed here, and never run."""

import ast
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from actors.scorers.code.scripts import packages_in, parsed, read_script
from protocol.chat import is_messages, text_of
from protocol.errors import ConfigError
from protocol.json_data import as_text
from protocol.records import Task

SCRIPT_COLUMNS = ("test", "test_list", "tests", "test_code")
CASE_COLUMNS = (
    *("input_output", "test_cases", "tests", "public_tests", "private_tests", "generated_tests"),
    *("public_test_cases", "private_test_cases"),
)
_TOLERANCE = 1e-6
_DECIMAL = re.compile(r"-?\d+\.\d+(e[-+]?\d+)?")
_USUAL_IMPORTS = "\n".join(
    f"from {module} import *\nimport {module}"
    for module in ("typing", "collections", "functools", "itertools", "heapq", "math", "builtins")
)
"""Problems that give a method to fill in are written for sites that have these ready."""
_CALL_CASES = """
def _same(got, expected):
    if isinstance(got, (list, tuple)) and isinstance(expected, list):
        return len(got) == len(expected) and all(map(_same, got, expected))
    if isinstance(got, dict) and isinstance(expected, dict):
        got = {{str(key): value for key, value in got.items()}}
        return got.keys() == expected.keys() and all(_same(got[key], expected[key]) for key in got)
    if isinstance(got, (int, float)) and isinstance(expected, float):
        return abs(got - expected) <= {tolerance} * max(1, abs(expected))
    return type(got) in (str, int, bool, float, type(None)) and got == expected

_function = getattr(Solution(), {name!r}) if "Solution" in globals() else {name}
for _number, (_arguments, _expected) in enumerate({cases!a}, 1):
    _got = _function(*_arguments)
    assert any(_same(_got, each) for each in _expected), "case %d returned %.200r" % (_number, _got)
"""


@dataclass(frozen=True, slots=True)
class Case:
    """A program's standard input, and what it should print."""

    input: str
    output: str

    def is_met_by(self, printed: str) -> bool:
        """White space within and after lines does not count, and decimals may differ by a millionth."""
        got, expected = (
            [line.split() for line in text.strip().splitlines()] for text in (printed, self.output)
        )
        return [*map(len, got)] == [*map(len, expected)] and all(
            _is_same_word(*words)
            for lines in zip(got, expected, strict=True)
            for words in zip(*lines, strict=True)
        )


def _is_same_word(got: str, expected: str) -> bool:
    if got != expected and _DECIMAL.fullmatch(expected):
        with suppress(ValueError):
            return math.isclose(float(got), float(expected), rel_tol=_TOLERANCE, abs_tol=_TOLERANCE)
    return got == expected


@dataclass(frozen=True, slots=True)
class Tests:
    """Either a script to run after the code, or `cases`."""

    script: str = ""
    before: str = ""
    """Run ahead of the code."""
    names: Sequence[str] = ()
    """The functions that the tests call and the reply is to define."""
    opening: str = ""
    """The task's prompt, if it is code that the reply may continue."""
    cases: Sequence[Case] = ()
    defined_tests: Sequence[str] = ()
    """The functions and classes that the script leaves to a test runner."""
    needs: Sequence[str] = ()
    """The packages that the task itself imports."""


def tests_of(task: Task) -> Tests:
    """Raises ConfigError if the task has none, or they cannot be read."""
    row = {name.strip().lower(): _decoded(value) for name, value in task.metadata.items()}
    for source in (row, row | dict.fromkeys(("tests",), _decoded(task.target))):
        if tests := _from_cases(source) or _from_script(source, task):
            return tests
    raise ConfigError(
        "the code scorer needs tests, and there are none; give the row `test` and `entry_point` as HumanEval "
        "does, `test_list` as MBPP does, or `test_cases` with an `input` and an `output` each"
    )


def _decoded(value: Any) -> Any:
    """A table's cell may hold a list or an object, as JSON or as Python writes it. Integers stay exact."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                return read(value.strip())
    return value


def code_lines(value: Any) -> str:
    """Code that is given as text or as a list of lines."""
    if isinstance(value := _decoded(value), list) and all(isinstance(each, str) for each in value):
        return "\n".join(value)
    return value if isinstance(value, str) else ""


def _from_script(row: Mapping[str, Any], task: Task) -> Tests | None:
    if not (
        script := "\n".join(filter(None, (code_lines(row.get(name)) for name in SCRIPT_COLUMNS)))
    ).strip():
        return None
    script = f"{code_lines(row.get('test_setup_code'))}\n{script}".replace("\r\n", "\n").replace("\r", "\n")
    entry, before = as_text(row.get("entry_point") or "").strip(), code_lines(row.get("test_imports"))
    read, opening = read_script(script, entry), _opening(row, task, entry)
    needs = packages_in("\n".join([before, opening, script]))
    return Tests(read.source, before, read.names, opening, defined_tests=read.defined_tests, needs=needs)


def _opening(row: Mapping[str, Any], task: Task, entry: str) -> str:
    shown = text_of(task.input[-1].get("content")) if task.input and is_messages(task.input) else task.input
    for text in (row.get("complete_prompt"), row.get("prompt"), shown) if entry else ():
        if isinstance(text, str) and f"def {entry}" in text and parsed(f"{text.rstrip()}\n    pass"):
            return text
    return ""


def _from_cases(row: Mapping[str, Any]) -> Tests | None:
    found = {name: row[name] for name in CASE_COLUMNS if row.get(name)}
    if isinstance(found.get("private_test_cases"), str):
        raise ConfigError(
            "its `private_test_cases` are pickled, which is not safe to read; decode them to JSON"
        )
    if not (pairs := [pair for value in found.values() for pair in _pairs(value)]):
        return None
    holders = (row, row.get("input_output"), row.get("metadata"), row.get("tests"))
    names = (
        each.get(key) for each in holders if isinstance(each, Mapping) for key in ("fn_name", "func_name")
    )
    if not (name := next(filter(None, names), None)):
        return Tests(cases=[Case(_as_stream(given), _as_stream(wanted)) for given, wanted in pairs])
    if not str(name).isidentifier():
        raise ConfigError(f"its function's name, {name!r:.80}, is not one that Python allows")
    script = _CALL_CASES.format(name=name, cases=[_as_call(*pair) for pair in pairs], tolerance=_TOLERANCE)
    return Tests(script, _USUAL_IMPORTS, [name])


def _pairs(value: Any) -> Iterator[tuple[Any, Any]]:
    """From a list of cases, or from an object with a list of inputs and a list of outputs."""
    if isinstance(value, Mapping):
        inputs, outputs = (value.get(name + "s", value.get(name)) for name in ("input", "output"))
        if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
            raise ConfigError("its cases need a list of inputs, and as many outputs")
        yield from zip(inputs, outputs, strict=True)
    elif isinstance(value, list):
        for case in (each for each in value if isinstance(each, Mapping)):
            wanted = next((name for name in ("output", "expected_output", "expected") if name in case), None)
            if "input" not in case or wanted is None:
                raise ConfigError("each of its cases needs an `input` and an `output`")
            yield case["input"], case[wanted]


def _as_stream(value: Any) -> str:
    return (
        "\n".join(map(as_text, value)) if isinstance(value, list) else as_text("" if value is None else value)
    )


def _as_call(given: Any, wanted: Any) -> tuple[list[Any], list[Any]]:
    """A call's arguments, and the results that count as right."""
    if not isinstance(given, str):  # APPS wraps some results in a list.
        unwrapped = wanted if isinstance(wanted, list) and len(wanted) == 1 else []
        return given if isinstance(given, list) else [given], [wanted, *unwrapped]
    try:  # LiveCodeBench has JSON text, with an argument to a line.
        return [*map(json.loads, given.strip().splitlines())], [json.loads(as_text(wanted))]
    except ValueError:
        raise ConfigError(
            "a case that calls a function needs its arguments as a list, or as lines of JSON"
        ) from None
