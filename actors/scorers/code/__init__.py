"""`CodeScorer`: running a reply's Python against a row's tests, in a sandbox.

`tests` and `scripts` read a row's tests, `replies` finds a reply's code, and `harness` runs in the sandbox.
"""

import functools
import os
import secrets
import signal
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import anyio

from actors.scorers.answers import final_answer, was_cut_off
from actors.scorers.code.replies import code_in, ways_to_complete
from actors.scorers.code.tests import Case, Tests, tests_of
from protocol.context import current_episode
from protocol.errors import SandboxError
from protocol.interfaces import Score
from protocol.records import NO_ANSWER, Episode, Task
from protocol.sandboxes import CommandResult, SandboxSpec, require_seconds

if TYPE_CHECKING:
    from actors.sandboxes.base import Sandbox

DEFAULT_TIMEOUT = 10.0
_MAX_OUTPUT = 16 * 2**20
_SHOWN = 200
_WAITING_FACTOR, _START_SECONDS, _A_DAY = 5, 5.0, 86_400.0
"""The timeout counts CPU time, so a busy host costs no points. These bound code that only waits."""
_OUT_OF_CPU_TIME = 128 + signal.SIGPROF
_RUN_MAIN = (
    "import _signal; _signal.setitimer(_signal.ITIMER_PROF, {seconds}); del _signal; __file__ = 'main.py'; "
    "exec(compile(open(__file__, 'rb').read(), __file__, 'exec'))"
)


class CodeScorer:
    """A scorer that runs the Python code in a reply against the task's tests, each time in a new sandbox.

    It reads HumanEval's `test` and `entry_point`, MBPP's `test_list`, and cases of input and output, from the
    task's metadata or its target. The reward is 1 if every test passes, and otherwise 0. Code that exits
    early or prints a success line does not pass.

    Args:
        timeout: Seconds of CPU time for the tests together, or for each case of input and output.
        sandbox: What to run the code in. By default `SandboxSpec()`.

    Raises:
        ConfigError: `timeout` is not above 0.

    Example:
        ```python
        from actors import CodeScorer, Task

        task = Task("1", "Write double(n).", metadata={"test_list": ["assert double(2) == 4"]})
        scorer = CodeScorer(timeout=3)
        ```
    """

    def __init__(self, *, timeout: float = DEFAULT_TIMEOUT, sandbox: SandboxSpec | None = None) -> None:
        require_seconds("the code scorer's timeout (--code-timeout)", timeout)
        self._spec = sandbox or SandboxSpec()
        self._cpu_seconds, self._wall_seconds = (
            min(timeout, _A_DAY),
            _WAITING_FACTOR * timeout + _START_SECONDS,
        )
        self.__name__ = "code"
        self.settings: dict[str, Any] = {"timeout": timeout} | ({"sandbox": sandbox} if sandbox else {})

    def sandbox_specs(self) -> Sequence[SandboxSpec]:
        """Internal: see `UsesSandboxes`."""
        return [self._spec]

    def check_task(self, task: Task) -> None:
        """Raises ConfigError if the task has no tests that can be run."""
        tests_of(task)

    async def __call__(self, episode: Episode) -> Score:
        from actors.sandboxes.opening import open_sandbox

        tests = tests_of(episode.task)
        if not (code := code_in(final_answer(episode), tests.names)):
            return Score(0.0, success=False, explanation=NO_ANSWER)
        async with open_sandbox(self._spec) as sandbox, _a_core():
            if tests.cases:
                failure = await self._try_cases(sandbox, code, tests.cases)
            else:
                failure = await self._run_tests(sandbox, code, tests)
        if failure and was_cut_off(episode):
            failure += "; the reply was cut off at the token limit"
        return Score(float(not failure), success=not failure, explanation=failure or "every test passed")

    async def _run_tests(self, sandbox: "Sandbox", code: str, tests: Tests) -> str | None:
        """Returns why the code failed, or None. The harness says a random word only after the last test."""
        word = secrets.token_hex(16)
        job = {name: getattr(tests, name) for name in ("names", "before", "script", "defined_tests", "needs")}
        job |= {
            "word": word,
            "ways": ways_to_complete(tests.opening, code, tests.names),
            "seconds": self._cpu_seconds,
        }
        result = await sandbox.run_python(_harness(), ascii(job), self._wall_seconds)
        lines = result.stdout.splitlines()
        said = dict(
            line.partition(" ")[::2] for line in (each[33:] for each in lines if each.startswith(word))
        )
        if "started" not in said:
            raise SandboxError(
                f"the tests cannot run with the sandbox's Python ({_ending(result)}); install what they need"
            )
        return None if "passed" in said else said.get("failed") or self._stop(result, "before its tests had")

    async def _try_cases(self, sandbox: "Sandbox", code: str, cases: Sequence[Case]) -> str | None:
        """The expected outputs stay outside the sandbox."""
        await sandbox.write("main.py", code)
        if (found := await sandbox.run(["python3", "-c", ""])).exit_status:
            raise SandboxError(f"the sandbox has no python3 that works: {_ending(found)}")
        argv = ["python3", "-c", _RUN_MAIN.format(seconds=self._cpu_seconds)]
        for number, case in enumerate(cases, 1):
            most = _MAX_OUTPUT + len(case.output)
            result = await sandbox.run(argv, stdin=case.input, timeout=self._wall_seconds, max_output=most)
            where = f"case {number} of {len(cases)}"
            if result.exit_status:
                return f"{where}: {self._stop(result, 'with an error')}"
            if not case.is_met_by(result.stdout):
                return f"{where}: it printed {result.stdout!r:.{_SHOWN}}, not {case.output!r:.{_SHOWN}}"
        return None

    def _stop(self, result: CommandResult, how: str) -> str:
        if result.exit_status == _OUT_OF_CPU_TIME:
            return f"it ran for over {self._cpu_seconds:g} s"
        if result.timed_out:
            return f"it had not ended after {self._wall_seconds:g} s"
        return f"it ended {how} ({_ending(result)})"


class _Cores:
    """A runtime's resource. More tests at once than cores would only make each wait, towards its deadline."""

    def __init__(self) -> None:
        usable = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
        self.slots = anyio.Semaphore(len(usable))

    async def aclose(self) -> None:
        """It holds nothing open."""


def _a_core() -> AbstractAsyncContextManager[object]:
    if (context := current_episode.get()) is None or not context.resources.on_runtime_thread:
        return nullcontext()
    return context.resources.get(_Cores).slots


def _ending(result: CommandResult) -> str:
    last_line = result.stderr.strip().rpartition("\n")[2][-_SHOWN:]
    return f"exit status {result.exit_status}" + (f": {last_line}" if last_line else "")


@functools.cache
def _harness() -> str:
    return Path(__file__).with_name("harness.py").read_text(encoding="utf-8")
