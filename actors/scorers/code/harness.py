"""Runs inside the sandbox: it loads a reply's code, runs the tests, and says how far it got.

Its standard input has the job. Each line that it says begins with the job's random word, so nothing that the
code prints can pass for one. Being in the tests' own process, code that is written to find the word can.
"""

import _signal  # type: ignore[import-not-found]
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any


class _Unlike:
    """Nothing that a test compares with."""


class _Guarded:
    """A function as the tests see it. While it runs it has its own name back, so recursion costs no more."""

    def __init__(self, function: "Any", scope: "dict[str, Any]", name: str) -> None:
        self.__wrapped__, self._scope, self._name = function, scope, name

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: "Any", **keywords: "Any") -> "Any":
        before, self._scope[self._name] = self._scope.get(self._name), self.__wrapped__
        try:
            result = self.__wrapped__(*args, **keywords)
        except BaseException as error:
            if type(error).__name__ in ("SkipTest", "Skipped"):
                raise AssertionError("it tried to skip the test") from None
            raise
        finally:
            self._scope[self._name] = before
        if _equals_anything(result):
            raise AssertionError("it returned something that equals anything")
        return result


def _equals_anything(value: object) -> bool:
    try:
        return bool(value == _Unlike())
    except Exception:  # As an array's comparison has no truth of its own.
        return False


def _first_that_compiles(ways: "list[list[str]]") -> "list[CodeType]":
    errors = []
    for sources in ways:
        try:
            return [compile(source, "solution", "exec") for source in sources]
        except (SyntaxError, ValueError) as error:
            errors.append(error)
    raise errors[0]


def _run_defined_test(test: "Any") -> None:
    """A function or a class that the script only defines, for unittest or pytest to find."""
    unittest = sys.modules.get("unittest")
    if not isinstance(test, type):
        if hasattr(started := test(), "__await__"):
            __import__("asyncio").run(started)
    elif unittest and issubclass(test, unittest.TestCase):
        unittest.defaultTestLoader.loadTestsFromTestCase(test).run(result := unittest.TestResult())
        all_skipped = len(result.skipped) >= result.testsRun
        for case, trace in result.errors + result.failures + result.skipped * all_skipped:
            raise AssertionError(f"{case}: {(trace.strip().splitlines() or ['skipped'])[-1]}")
    else:
        for name in (each for each in dir(test) if each.startswith("test") and callable(getattr(test, each))):
            if set_up := getattr(instance := test(), "setup_method", None):
                set_up(*[getattr(instance, name)][: set_up.__code__.co_argcount - 1])
            _run_defined_test(getattr(instance, name))


def _describe(error: BaseException, script: str) -> str:
    """The error, with the line of the tests that met it."""
    trace, line = error.__traceback__, ""
    while trace is not None:
        if trace.tb_frame.f_code.co_filename == "tests":
            line = script.split("\n")[trace.tb_lineno - 1].strip()
        trace = trace.tb_next
    text = type(error).__name__ + (f": {error!s:.300}" if str(error) else "")
    return " ".join((text + (f", at `{line:.300}`" if line else "")).split())


def _test(job: "dict[str, Any]") -> None:
    # Not `__main__`, so that a reply's own demonstration does not run.
    scope = vars(sys.modules.setdefault("solution", type(sys)("solution")))
    exec(compile(job["before"], "imports", "exec"), scope)
    for code in _first_that_compiles(job["ways"]):
        exec(code, scope)
    for name in job["names"]:
        if callable(scope.get(name)) and not isinstance(scope[name], type):
            scope[name] = _Guarded(scope[name], scope, name)
    scope["_guarded"] = lambda function: _Guarded(function, {}, "")
    exec(compile(job["script"], "tests", "exec"), scope)
    for name in job["defined_tests"]:
        _run_defined_test(scope[name])


def main() -> None:
    job = eval(sys.stdin.read())
    word, report, write, leave = job.pop("word"), os.dup(1), os.write, os._exit
    null = os.open(os.devnull, os.O_RDWR)
    if os.fstat(0).st_size:  # The job is in a file, and is not left there to be read.
        os.ftruncate(0, 0)
    os.dup2(null, 0)
    os.dup2(null, 1)
    for module in job["needs"]:
        __import__(module)
    write(report, f"{word} started\n".encode())
    _signal.setitimer(_signal.ITIMER_PROF, job["seconds"])
    try:
        _test(job)
        outcome = "passed"
    except BaseException as error:
        outcome = f"failed {_describe(error, job['script'])}"
    write(report, f"{word} {outcome}\n".encode(errors="replace"))
    leave(0)  # Without waiting for its threads.


if __name__ == "__main__":
    main()
