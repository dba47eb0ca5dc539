"""Ready tools that act in the episode's sandbox: `bash`, `python`, and reading, writing and editing files."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from actors.envs.tools.tool import SandboxTool, Tool
from actors.sandboxes.opening import current_sandbox
from protocol.errors import ConfigError, InvalidAction
from protocol.images import kind_of
from protocol.sandboxes import CommandResult, require_seconds

_TOOLS_GRACE = 120.0
"""Added to a tool's own timeout, so that the command's comes first and the model sees what was printed."""


def sandbox_tools(*names: str, timeout: float = 60.0) -> list[Tool]:
    """Makes tools for `tool_environment` that act in the episode's sandbox.

    Args:
        *names: Any of `bash`, `python`, `read_file`, `write_file` and `edit_file`. By default all.
        timeout: Seconds after which a command is killed. The model is told, and sees its output until then.

    Raises:
        ConfigError: A name is none of those, or `timeout` is not above 0.

    Example:
        ```python
        from actors import Matcher, Task, sandbox_tools, tool_environment

        tasks = [Task("1", "What is the 1,000th prime?", 7919)]
        env = tool_environment(sandbox_tools("python"), tasks=tasks, scorer=Matcher("numeric"))
        ```
    """
    require_seconds("the tools' timeout", timeout)
    commands = _Commands(timeout)
    functions: list[Callable[..., Any]] = [commands.bash, commands.python, read_file, write_file, edit_file]
    by_name = {function.__name__: function for function in functions}
    if unknown := [name for name in names if name not in by_name]:
        raise ConfigError(f"there is no sandbox tool called {unknown[0]!r:.80}; use {', '.join(by_name)}")
    return [SandboxTool.of(by_name[name], timeout=timeout + _TOOLS_GRACE) for name in names or by_name]


@dataclass(frozen=True, slots=True)
class _Commands:
    timeout: float

    async def bash(self, command: str) -> str:
        """Runs a bash command and returns its output. Each call is a new shell, with no terminal or input.
        Files and background processes last between calls."""
        # Through a variable, as an argument could not hold a long command.
        script = 'c=$(cat); exec </dev/null 2>&1; eval "unset c; $c"'
        return describe_result(await current_sandbox().run(script, stdin=command, timeout=self.timeout))

    async def python(self, code: str) -> str:
        """Runs a Python program and returns what it prints. Files last between calls; variables do not."""
        script = "exec python3 -u - 2>&1"
        return describe_result(await current_sandbox().run(script, stdin=code, timeout=self.timeout))


def describe_result(result: CommandResult) -> str:
    lines = [(result.stdout + result.stderr).rstrip("\n")]
    if result.timed_out:
        lines.append("[The command was killed at its time limit.]")
    elif result.exit_status:
        lines.append(f"[Exit status {result.exit_status}]")
    return "\n".join(filter(None, lines)) or "[No output]"


async def read_file(path: str, first_line: int = 1, last_line: int | None = None) -> Any:
    """Returns a text file's lines, or shows an image. Lines count from 1."""
    content = await current_sandbox().read(path)
    if kind_of(content):
        return content
    lines = content.decode(errors="replace").split("\n")
    return "\n".join(lines[max(first_line, 1) - 1 : last_line]) or "[No text]"


async def write_file(path: str, content: str) -> str:
    """Writes a file, in place of any that is there. Its folder is made if it is missing."""
    await current_sandbox().write(path, content)
    return f"Wrote {path}."


async def edit_file(path: str, old: str, new: str) -> str:
    """Replaces the text `old` in a file with `new`. `old` must occur exactly once, white space included."""
    sandbox, before = current_sandbox(), old.encode()
    content = await sandbox.read(path)
    if not before or (count := content.count(before)) > 1:
        raise InvalidAction(f"`old` occurs more than once in {path}; include more of the text around it")
    if not count:
        raise InvalidAction(f"`old` does not occur in {path}; read the file, and copy the text exactly")
    await sandbox.write(path, content.replace(before, new.encode()))
    return f"Edited {path}."
