"""Runs inside the sandbox: it loads a reply's code, runs the tests, and says how far it got.

Its standard input has the job. Each line that it says begins with the job's random word, so nothing that the
code prints can pass for one. Being in the tests' own process, code that is written to find the word can.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any


class _Unlike:
    """Nothing that a test compares with."""


def _guarded(function: "Callable[..., Any]") -> "Callable[..., Any]":
    def call(*args: "Any", **keywords: "Any") -> "Any":
        result = function(*args, **keywords)
        if (result == _Unlike()) is True:
            raise AssertionError("it returned something that equals anything")
        return result

    return call


def _first_that_compiles(ways: "list[list[str]]") -> "list[CodeType]":
    errors = []
    for sources in ways:
        try:
            return [compile(source, "solution", "exec") for source in sources]
        except (SyntaxError, ValueError) as error:
            errors.append(error)
    raise errors[0]


def _run_defined_tests(defined: "dict[str, Any]") -> None:
    """Those that a script only defines, for unittest or pytest to find."""
    unittest = sys.modules.get("unittest")
    for name, value in defined.items():
        if unittest and isinstance(value, type) and issubclass(value, unittest.TestCase):
            unittest.defaultTestLoader.loadTestsFromTestCase(value).run(result := unittest.TestResult())
            for test, trace in result.errors + result.failures + result.skipped * (not result.testsRun):
                raise AssertionError(f"{test}: {trace.strip().splitlines()[-1]}")
        elif name.startswith("test") and hasattr(value, "__code__") and not value.__code__.co_argcount:
            value()


def _describe(error: BaseException, script: str) -> "tuple[str, bool]":
    """The error with the line of the tests that met it, and whether the tests' own code raised it."""
    trace, line, file = error.__traceback__, "", ""
    while trace is not None:
        if (name := trace.tb_frame.f_code.co_filename) in ("tests", "solution"):
            file = name
        if name == "tests":
            line = script.split("\n")[trace.tb_lineno - 1].strip()
        trace = trace.tb_next
    text = type(error).__name__ + (f": {error!s:.300}" if str(error) else "")
    return " ".join((text + (f", at `{line:.300}`" if line else "")).split()), file == "tests"


def main() -> None:
    word, ways, names, before, script = eval(sys.stdin.read())
    report, write, leave = os.dup(1), os.write, os._exit
    null = os.open(os.devnull, os.O_RDWR)
    if os.fstat(0).st_size:  # The job is in a file, and is not left there to be read.
        os.ftruncate(0, 0)
    os.dup2(null, 0)
    os.dup2(null, 1)
    write(report, f"{word} started\n".encode())
    # Not `__main__`, so that a reply's own demonstration does not run.
    solution = sys.modules["solution"] = type(sys)("solution")
    try:
        exec(compile(before, "tests", "exec"), vars(solution))
        for code in _first_that_compiles(ways):
            exec(code, vars(solution))
        # In a copy, so that a function's calls of itself are not guarded, and do not nest twice as deep.
        scope = dict(vars(solution))
        scope.update((name, _guarded(scope[name])) for name in names if hasattr(scope.get(name), "__code__"))
        given = dict(scope)
        exec(compile(script, "tests", "exec"), scope)
        _run_defined_tests({name: value for name, value in scope.items() if given.get(name) is not value})
        outcome = "passed"
    except BaseException as error:
        text, is_tests_own = _describe(error, script or before)
        outcome = (
            f"{'broken' if is_tests_own and isinstance(error, ModuleNotFoundError) else 'failed'} {text}"
        )
    write(report, f"{word} {outcome}\n".encode(errors="replace"))
    leave(0)  # Without waiting for its threads.


if __name__ == "__main__":
    main()
