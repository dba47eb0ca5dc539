"""`tool_environment`, and playing one of its episodes. A tool call's error is returned to the model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import anyio

from actors.envs.datasets.chat import initial_messages
from actors.envs.tools.results import result_content, shortened
from actors.envs.tools.state import EpisodeState, current_state, tools_of
from actors.envs.tools.tool import SandboxTool, Tool
from actors.models.replies import arguments_of, field_of
from actors.scorers.answers import unscored
from protocol.chat import Content, Message
from protocol.errors import ConfigError, FatalError, InvalidAction, SandboxError, explain, require_count
from protocol.interfaces import Environment, Prompt, Scorer, Step, Tasks
from protocol.records import Task
from protocol.sandboxes import SandboxSpec

MAX_CALLS = 32
"""The most tool calls in one reply. Later ones are refused."""


def tool_environment(
    tools: Iterable[Tool | Callable[..., Any]] = (),
    *,
    tasks: Tasks | None = None,
    scorer: Scorer | None = None,
    system: str | None = None,
    max_turns: int = 20,
    timeout: float = 60.0,
    max_output: int = 16_000,
    parallel: bool = True,
    replayable: bool = False,
    state: type | None = None,
    sandbox: SandboxSpec | Callable[[Task], SandboxSpec] | None = None,
) -> Environment:
    """Makes a chat environment in which a model calls tools until it answers.

    An episode opens with the task's input, and ends with the first reply that calls no tool. If a call fails,
    the model is told why and the episode goes on. A tool that raises `FatalError` stops the run.

    Args:
        tools: Typed functions, async or plain, or `Tool` objects. All episodes share them. One may return an
            image (its bytes, a PIL image or an `image_part`), or a list of text and images.
        tasks: The environment's tasks. Each `input` is text or a list of messages.
        scorer: Grades an episode. Without one, episodes have their final grade, or else are unscored.
        system: A system prompt.
        max_turns: The most replies in an episode, after which it is truncated with no answer.
        timeout: Seconds for one tool call.
        max_output: The most characters of a result that the model sees. The middle is left out.
        parallel: Whether the calls of one reply run concurrently. If false, they run in order.
        replayable: Set it if the tools have no side effects. A resume may then repeat an unfinished
            episode's tool calls, and so reuse the model replies that it paid for. It is implied if all the
            tools are from `sandbox_tools`.
        state: A class that is made from each episode's task. Its public methods are further tools. If it has
            `reset`, `grade_final_state` or `close`, those are called as an environment's are.
        sandbox: Each episode's sandbox, or a function from the task to it. `sandbox_tools` imply the default.

    Returns:
        An environment for `ChatPolicy` to play.

    Raises:
        ConfigError: There are no tools, two share a name, one cannot be described to a model, or a limit is
            not positive.

    Example:
        ```python
        from actors import Matcher, Task, tool_environment


        def add(a: int, b: int) -> int:
            '''Adds two integers.'''
            return a + b


        env = tool_environment([add], tasks=[Task("1", "What is 2 + 2?", 4)], scorer=Matcher("numeric"))
        ```
    """
    by_name: dict[str, Tool] = {}
    given = [each if isinstance(each, Tool) else Tool.of(each) for each in tools]
    for tool in [*given, *(tools_of(state) if state else ())]:
        if by_name.setdefault(tool.name, tool) is not tool:
            raise ConfigError(f"two tools are called {tool.name}; rename one with Tool.of(..., name=...)")
    if not by_name:
        raise ConfigError("a tool environment needs at least one tool")
    require_count("max_turns", max_turns, least=1)
    require_count("max_output", max_output, least=1)
    if not timeout > 0:
        raise ConfigError(f"timeout must be seconds above 0, not {timeout!r}")
    toolbox = Toolbox(by_name, system, max_turns, timeout, max_output, parallel, state)
    in_sandbox = [isinstance(tool, SandboxTool) for tool in by_name.values()]
    return Environment(
        factory=toolbox,
        tasks=tasks,
        scorer=scorer or (None if hasattr(state, "grade_final_state") else unscored),
        sandbox=sandbox or (SandboxSpec() if any(in_sandbox) else None),
        prompt=Prompt(tools=toolbox.definitions()),
        replayable=replayable or (all(in_sandbox) and state is None),
    )


@dataclass(frozen=True, slots=True)
class Toolbox:
    """The factory: the tools and limits that all episodes share. `run.json` records its name and settings."""

    tools: dict[str, Tool]
    system: str | None
    max_turns: int
    timeout: float
    max_output: int
    parallel: bool
    state: type | None = None

    @property
    def settings(self) -> dict[str, Any]:
        options = ("system", "max_turns", "timeout", "max_output", "parallel")
        return {"tools": self.definitions(), **{name: getattr(self, name) for name in options}}

    @property
    def played_part(self) -> Callable[[Task], Any] | None:
        """Tools are not given the task, and `state` is."""
        return attrgetter("input") if self.state is None else None

    @property
    def user_code(self) -> list[object]:
        return [self.state, *(tool.call for tool in self.tools.values())]

    def definitions(self) -> list[dict[str, Any]]:
        """The tools as a chat-completions request lists them."""
        functions = (
            {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
            for tool in self.tools.values()
        )
        return [{"type": "function", "function": function} for function in functions]

    async def __call__(self, task: Task) -> "ToolChat":
        return ToolChat(self, task) if self.state is None else _StatefulChat(self, task)

    async def run_calls(self, calls: list[Any]) -> list[tuple[Content, bool]]:
        """Runs a reply's tool calls. Returns each one's result, in order, and whether it is an error."""
        refusal: tuple[Content, bool] = f"Error: one reply may make at most {MAX_CALLS} calls", True
        results = [refusal] * len(calls)
        fatal: list[FatalError | SandboxError] = []

        async def run_one(index: int) -> None:
            try:
                content, failed = await self._call(calls[index]), False
            except (FatalError, SandboxError) as error:  # If raised here, they would form a group.
                fatal.append(error)
                running.cancel_scope.cancel()
                return
            except (Exception, SystemExit) as error:
                content, failed = f"Error: {explain(error)}", True
            results[index] = shortened(content, self.max_output), failed

        async with anyio.create_task_group() as running:
            for index in range(min(len(calls), MAX_CALLS)):
                if self.parallel:
                    running.start_soon(run_one, index)
                elif not fatal:
                    await run_one(index)
        if fatal:
            raise fatal[0]
        return results

    async def _call(self, call: Any) -> Content:
        name = field_of(call, "function", "name")
        if (tool := self.tools.get(str(name))) is None:
            raise InvalidAction(f"there is no tool called {name!r:.80}; use one of {', '.join(self.tools)}")
        if (arguments := arguments_of(call)) is None:
            raise InvalidAction("the arguments were not a JSON object; call again with valid JSON")
        seconds = tool.timeout or self.timeout
        with anyio.move_on_after(seconds):
            return await result_content(await tool.call(arguments))
        raise InvalidAction(f"{tool.name} did not finish within {seconds:g} s")


class ToolChat:
    """The environment of one episode. A step runs the tool calls of one reply."""

    def __init__(self, toolbox: Toolbox, task: Task) -> None:
        self._toolbox = toolbox
        self._task = task
        self._turns = 0

    async def reset(self) -> list[Message]:
        return initial_messages(self._task, self._toolbox.system)

    async def step(self, reply: Message | str) -> Step[list[Message]]:
        self._turns += 1
        if not (calls := field_of(reply, "tool_calls")):
            return Step([], terminated=True)
        results = await self._toolbox.run_calls(calls)
        messages = [
            {"role": "tool", "tool_call_id": field_of(call, "id"), "content": content}
            for call, (content, _) in zip(calls, results, strict=True)
        ]
        info = {"tool_calls": len(calls), "tool_errors": sum(failed for _, failed in results)}
        return Step(messages, truncated=self._turns == self._toolbox.max_turns, info=info)


class _StatefulChat(ToolChat):
    def __init__(self, toolbox: Toolbox, task: Task) -> None:
        super().__init__(toolbox, task)
        self._state = EpisodeState()

    async def reset(self) -> list[Message]:
        assert self._toolbox.state is not None
        await self._state.open(self._toolbox.state, self._task)
        return await super().reset()

    async def step(self, reply: Message | str) -> Step[list[Message]]:
        current_state.set(self._state)
        return await super().step(reply)

    async def grade_final_state(self) -> Any:
        return await self._state.call_if_defined("grade_final_state")

    async def close(self) -> None:
        await self._state.close()
