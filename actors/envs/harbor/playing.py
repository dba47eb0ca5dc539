"""Playing a Harbor task: a terminal in its sandbox, its reference solution, and its verifier."""

import math
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import anyio

from actors.envs.harbor.folders import Healthcheck, TaskFolder
from actors.envs.tools.env import Toolbox, ToolChat
from actors.envs.tools.in_sandbox import describe_result, sandbox_tools
from actors.models.replies import parse_body
from actors.sandboxes.base import OWN_PATH, Sandbox
from actors.sandboxes.opening import current_sandbox, with_host_variables
from protocol.chat import Message
from protocol.context import current_episode
from protocol.errors import ActorsError, SandboxError
from protocol.interfaces import Score, Turn
from protocol.records import Task
from protocol.sandboxes import CommandResult, SandboxSpec

_ROOT = "0"
_REWARDS = "/logs/verifier"
_KEPT_OUTPUT = 4_000
_MAX_TOOL_OUTPUT = 16_000
_HOW_TO_END = " When the task is done, reply without calling this."


class VerifierFailed(ActorsError):
    """A task's tests gave no reward, which is not the same as a reward of 0."""


@dataclass(frozen=True, slots=True)
class Grading:
    reward: str
    """The figure of a reward.json that counts."""
    zero_if_ungraded: bool


class Terminals:
    """The factory, which holds the tasks' folders. Nothing of a folder but its instruction is in a `Task`."""

    def __init__(
        self,
        folders: Mapping[str, TaskFolder],
        system: str | None,
        max_turns: int,
        timeout: float,
        grading: Grading,
    ) -> None:
        [bash] = sandbox_tools("bash", timeout=timeout)
        tools = {bash.name: replace(bash, description=bash.description + _HOW_TO_END)}
        self.toolbox = Toolbox(tools, system, max_turns, timeout, _MAX_TOOL_OUTPUT, parallel=False)
        self._folders, self._grading = folders, grading

    async def __call__(self, task: Task) -> "Terminal":
        return Terminal(self.toolbox, task, self._folders[task.id], self._grading)

    def sandbox_for(self, task: Task) -> SandboxSpec:
        return self._folders[task.id].sandbox

    def sandbox_specs(self) -> Sequence[SandboxSpec]:
        """With the verifier's variables too, so that one that is not allowed is refused before any play."""
        return [
            replace(each.sandbox, env={**each.sandbox.env, **each.verifier.env})
            for each in self._folders.values()
        ]

    def oracle_policy(self) -> "Oracle":
        return Oracle(self._folders)


class Terminal(ToolChat):
    def __init__(self, toolbox: Toolbox, task: Task, folder: TaskFolder, grading: Grading) -> None:
        super().__init__(toolbox, task)
        self._folder, self._grading = folder, grading

    async def reset(self) -> list[Message]:
        sandbox = current_sandbox()
        await _as_root(sandbox, f"mkdir -p -m 777 /logs/agent /logs/artifacts {_REWARDS}")
        if self._folder.files is not None:
            await sandbox.copy_in(self._folder.files, ".")
        if self._folder.healthcheck is not None:
            await _until_healthy(sandbox, self._folder.healthcheck)
        return await super().reset()

    async def grade_final_state(self) -> Score:
        try:
            return await self._verify()
        except VerifierFailed as error:
            if not self._grading.zero_if_ungraded:
                raise VerifierFailed(
                    f"{error}. If the model did that, -a ungraded=zero scores it 0"
                ) from None
            return Score(0.0, success=False, explanation=str(error))

    async def _verify(self) -> Score:
        sandbox, verifier = current_sandbox(), self._folder.verifier
        workdir = shlex.quote(sandbox.spec.workdir or "/")
        try:
            # Whatever the agent has left in these places must not count, and what it removed must not matter.
            await _as_root(
                sandbox,
                f"chmod -R u+rwX /tests /logs; [ -d /logs ] || rm -f /logs; "
                f"[ -d {workdir} ] || rm -f {workdir}; "
                f"rm -rf /tests {_REWARDS} && mkdir -p -m 777 {_REWARDS} {workdir}",
            )
            result = await _run_script(
                self._folder, "tests/test.sh", verifier.env, verifier.user, verifier.timeout_sec
            )
        except OSError as error:
            if "No space left" in str(error):
                return Score(
                    0.0, success=False, explanation="the sandbox's disk was left too full for the tests"
                )
            raise VerifierFailed(f"the tests could not be put into the sandbox: {error}") from None
        output = result.stdout[-_KEPT_OUTPUT:].strip()
        if result.timed_out:
            raise VerifierFailed(
                f"the tests took over {verifier.timeout_sec:g} s; their output ends: {output[-300:]}"
            )
        try:
            rewards = await _read_rewards(sandbox)
        except (OSError, ValueError) as error:
            cause = (
                "wrote no reward" if isinstance(error, FileNotFoundError) else f"wrote a bad reward ({error})"
            )
            raise VerifierFailed(
                f"the tests {cause}; their output ends: {output[-300:] or 'nothing'}"
            ) from None
        reward = rewards.pop(self._grading.reward, None)
        if reward is None and len(rewards) == 1 and self._grading.reward == "reward":
            [reward] = rewards.values()
        if reward is None and (context := current_episode.get()):
            context.add_note(f"no reward is called {self._grading.reward}; choose one with -a reward=NAME")
        return Score(reward, None if reward is None else reward >= 1, rewards, output)


async def _as_root(sandbox: Sandbox, command: str) -> None:
    if (result := await sandbox.run(OWN_PATH + command, cwd="/", user=_ROOT)).exit_status:
        raise OSError(f"`{command}` failed: {result.stderr.strip()[-300:]}")


async def _run_script(
    folder: TaskFolder, script: str, env: Mapping[str, str], user: str | None, seconds: float
) -> CommandResult:
    """Copies the script's folder to the sandbox's root, and runs the script from the working directory."""
    sandbox, name, context = current_sandbox(), script.partition("/")[0], current_episode.get()
    await sandbox.copy_in(folder.path / name, f"/{name}", user=_ROOT)
    await _as_root(sandbox, f"chmod -R a+rX /{name} && chmod a+x /{script}")
    variables = with_host_variables(env, context.sandbox_options().variables if context else ())
    return await sandbox.run(f"/{script} 2>&1", env=variables, user=user or "", timeout=seconds)


async def _read_rewards(sandbox: Sandbox) -> dict[str, float]:
    with suppress(FileNotFoundError):
        rewards = parse_body(await sandbox.read(f"{_REWARDS}/reward.json"))
        if not isinstance(rewards, dict) or not rewards:
            raise ValueError("reward.json must map names to numbers")
        return {name: _number(value) for name, value in rewards.items()}
    return {"reward": _number((await sandbox.read(f"{_REWARDS}/reward.txt")).decode("utf-8-sig"))}


def _number(value: Any) -> float:
    with suppress(TypeError, ValueError):
        if math.isfinite(number := float(value)):
            return number
    raise ValueError(f"{value!r:.40} is not a finite number")


async def _until_healthy(sandbox: Sandbox, check: Healthcheck) -> None:
    grace_ends, failures = anyio.current_time() + check.start_period_sec, 0
    while (result := await sandbox.run(check.command, timeout=check.timeout_sec)).exit_status:
        failures += anyio.current_time() >= grace_ends
        if failures >= check.retries:
            raise SandboxError(f"the task's health check kept failing: {describe_result(result)[-300:]}")
        await anyio.sleep(check.interval_sec)


class Oracle:
    """Runs the task's reference solution, and answers with its output."""

    oracle = True

    def __init__(self, folders: Mapping[str, TaskFolder]) -> None:
        self._folders = folders

    async def __call__(self, turn: Turn) -> Message:
        folder = self._folders[turn.task_id]
        if not await anyio.Path(folder.path, "solution", "solve.sh").is_file():
            raise ActorsError("this task has no solution/solve.sh for the oracle to run")
        result = await _run_script(
            folder, "solution/solve.sh", folder.solution_env, folder.sandbox.user, math.inf
        )
        return {"role": "assistant", "content": describe_result(result)[-_KEPT_OUTPUT:]}


async def do_nothing(turn: Turn) -> Message:
    return {"role": "assistant", "content": "I have done nothing."}
