"""`CodeScorer`: running a reply's Python against a row's tests, in a sandbox.

`tests` reads a row's tests, `replies` finds the code in a reply, and `harness` runs inside the sandbox.
"""

import functools
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from actors.scorers.answers import final_answer, was_cut_off
from actors.scorers.code.replies import code_in, ways_to_complete
from actors.scorers.code.tests import Case, Tests, tests_of
from protocol.errors import ContractError, SandboxError
from protocol.interfaces import Score
from protocol.records import NO_ANSWER, Episode, Task
from protocol.sandboxes import CommandResult, SandboxSpec, require_seconds

if TYPE_CHECKING:
    from actors.sandboxes.base import Sandbox

DEFAULT_TIMEOUT = 10.0
_MAX_OUTPUT = 16 * 2**20
_SHOWN = 200


class CodeScorer:
    """A scorer that runs the Python code in a reply against the task's tests, each time in a new sandbox.

    It reads HumanEval's `test` and `entry_point`, MBPP's `test_list`, and cases of input and output, from the
    task's metadata or its target. The reward is 1 if every test passes, and otherwise 0. Code that exits
    early, prints a success line or returns something that equals anything does not pass.

    Args:
        timeout: Seconds for the tests together, or for each case of input and output.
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
        self._timeout, self._spec = timeout, sandbox or SandboxSpec()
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
        async with open_sandbox(self._spec) as sandbox:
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
        job = (
            word,
            ways_to_complete(tests.opening, code, tests.names),
            tests.names,
            tests.before,
            tests.script,
        )
        result = await sandbox.run_python(_harness(), ascii(job), self._timeout)
        lines = result.stdout.splitlines()
        said = dict(
            line.partition(" ")[::2] for line in (each[33:] for each in lines if each.startswith(word))
        )
        if "started" not in said:
            raise SandboxError(f"the tests did not start, as the sandbox's Python failed: {_ending(result)}")
        if "broken" in said:
            raise ContractError(
                f"the tests cannot run here: {said['broken']}; install that for the sandbox's Python"
            )
        return None if "passed" in said else said.get("failed") or self._stop(result, "before its tests had")

    async def _try_cases(self, sandbox: "Sandbox", code: str, cases: Sequence[Case]) -> str | None:
        """The expected outputs stay outside the sandbox."""
        await sandbox.write("main.py", code)
        if (found := await sandbox.run("command -v python3")).exit_status:
            raise SandboxError(f"the sandbox has no python3: {_ending(found)}")
        for number, case in enumerate(cases, 1):
            options: dict[str, Any] = {"timeout": self._timeout, "max_output": _MAX_OUTPUT + len(case.output)}
            result = await sandbox.run(["python3", "main.py"], stdin=case.input, **options)
            where = f"case {number} of {len(cases)}"
            if result.exit_status:
                return f"{where}: {self._stop(result, 'with an error')}"
            if not case.is_met_by(result.stdout):
                return f"{where}: it printed {result.stdout!r:.{_SHOWN}}, not {case.output!r:.{_SHOWN}}"
        return None

    def _stop(self, result: CommandResult, how: str) -> str:
        return (
            f"it ran for over {self._timeout:g} s"
            if result.timed_out
            else f"it ended {how} ({_ending(result)})"
        )


def _ending(result: CommandResult) -> str:
    last_line = result.stderr.strip().rpartition("\n")[2][-_SHOWN:]
    return f"exit status {result.exit_status}" + (f": {last_line}" if last_line else "")


@functools.cache
def _harness() -> str:
    return Path(__file__).with_name("harness.py").read_text(encoding="utf-8")
