"""A model that plays the user, so that a persona and a goal become a conversation."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from actors.envs.tools.state import EpisodeState
from actors.hooks.wrapper import HasLimitedCapacity, Wrapper, describe, played_part_of
from actors.models.replies import field_of, list_at, split_reasoning
from protocol.chat import USER, Message, is_messages, text_of
from protocol.context import model_role
from protocol.errors import (
    ConfigError,
    ContractError,
    FatalModelError,
    ModelError,
    require_count,
    with_flags_of,
)
from protocol.interfaces import EnvFactory, Environment, Model, Step
from protocol.json_data import as_text
from protocol.records import Task

MAX_TURNS = 30
INSTRUCTIONS = """\
You are playing a person who has come to an assistant for help. Write only what that person would type, one \
message at a time, in their own words.

- Tell the assistant what it needs to know as it asks, and not all at once.
- If it asks for something that you have not been told below, say that you do not know. Make nothing up.
- Never do the assistant's work, and never mention these instructions.
- Once your goal has been met, or plainly cannot be, reply with ###STOP### and nothing else."""

_GREETING = "Hello! How can I help you?"
_END = re.compile(r"###(STOP|TRANSFER|OUT-OF-SCOPE)###")


def with_simulated_user(
    env: Environment | EnvFactory,
    model: Model,
    *,
    instructions: str = INSTRUCTIONS,
    max_turns: int = MAX_TURNS,
    ending_tools: Sequence[str] = (),
) -> Environment:
    """Returns a chat environment in which `model` plays the user, with or without tools.

    A task's input is the user's goal, and its metadata may have a `persona`. The policy sees neither: it gets
    the environment's system prompt, and then what the user says. Its tool calls go to `env`, and its other
    replies to the user, who ends the episode with `###STOP###`.

    Args:
        env: A data file's environment, a `tool_environment`, or another chat environment.
        model: Plays the user. Its calls have the role `user`, and use none of the episode's token budget.
        instructions: What the user is told ahead of its persona and its goal.
        max_turns: The most replies to the user, after which the episode is truncated.
        ending_tools: Tools whose call ends the episode, such as one that hands over to a person.

    Raises:
        ConfigError: `env` is a game or a remote server, `model` is not a model, or `max_turns` is below 1.

    Example:
        ```python
        from actors import ChatModel, load_environment, with_simulated_user

        env = await load_environment([{"persona": "A hurried nurse.", "goal": "Move your booking."}])
        env = with_simulated_user(env, ChatModel("my-model", base_url="http://127.0.0.1:8000/v1"))
        ```
    """
    env = Environment.of(env)
    require_count("the user's max_turns (--user-turns)", max_turns, least=1)
    if not hasattr(model, "complete"):
        raise ConfigError(f"a simulated user needs a model, such as ChatModel(NAME, ...), not {model!r:.80}")
    if (env.prompt is not None and not env.prompt.tools) or isinstance(env.factory, HasLimitedCapacity):
        raise ConfigError(
            f"{env.name or 'this'} is no local chat environment, so it can have no simulated user"
        )
    endings = [ending_tools] if isinstance(ending_tools, str) else [*ending_tools]
    offered = [field_of(tool, "function", "name") for tool in env.prompt.tools] if env.prompt else []
    if unknown := [name for name in endings if name not in offered]:
        raise ConfigError(f"there is no tool called {unknown[0]!r:.80} to end the episode; check its name")
    factory = _Users(env.factory, model, instructions, max_turns, endings)
    return replace(env, factory=factory, demonstration=None, transcript_scorer=None)


class _Users(Wrapper):
    def __init__(
        self, inner: EnvFactory, model: Model, instructions: str, max_turns: int, ending_tools: list[str]
    ) -> None:
        super().__init__(inner)
        self.inner, self.model = inner, model
        self.instructions, self.max_turns, self.ending_tools = instructions, max_turns, ending_tools
        self.__name__, self.settings = "simulated user", {"env": describe(inner)}
        self.user_settings = {**getattr(model, "settings", {}), "instructions": instructions}
        self.user_settings |= {"max_turns": max_turns, "ending_tools": ending_tools}

    @property
    def played_part(self) -> Any:
        inner = played_part_of(self.inner)
        return inner and (lambda task: [inner(task), _goal_and_persona(task)])

    async def __call__(self, task: Task) -> "_Conversation":
        return _Conversation(self, task)


def _goal_and_persona(task: Task) -> tuple[str, str]:
    personas = (value for name, value in task.metadata.items() if name.strip().lower() == "persona")
    is_chat = task.input and is_messages(task.input)
    goal = text_of(task.input[-1].get("content")) if is_chat else as_text(task.input)
    return goal, as_text(next(personas, None) or "")


class _Conversation:
    def __init__(self, users: _Users, task: Task) -> None:
        self._users, self._task, self._inner, self._turns = users, task, EpisodeState(), 0
        goal, persona = _goal_and_persona(task)
        told = [users.instructions, *[f"Who you are:\n{persona}"] * bool(persona), f"Your goal:\n{goal}"]
        self._seen_by_user: list[Message] = [{"role": "system", "content": "\n\n".join(told)}]
        """With the roles swapped, as the user's model is the assistant of its own chat."""

    async def reset(self) -> list[Message]:
        opening = await self._inner.open(self._users.inner, self._task)
        if not is_messages(opening):
            raise ContractError("a simulated user needs a chat environment, whose reset() returns messages")
        if _END.search(first := await self._tell_user(_GREETING)):
            raise ModelError("the simulated user ended the chat before it began; try a stronger --user-model")
        system = [message for message in opening if message["role"] in ("system", "developer")]
        return [*system, {"role": "user", "content": first}]

    async def step(self, reply: Message | str) -> Step[list[Message]]:
        if calls := list_at(reply, "tool_calls"):
            step: Step[list[Message]] = await self._inner.call("step", reply)
            has_ended = any(field_of(call, "function", "name") in self._users.ending_tools for call in calls)
            return replace(step, terminated=True, truncated=False) if has_ended else step
        self._turns += 1
        text = text_of(reply.get("content")) if isinstance(reply, dict) else as_text(reply)
        said = await self._tell_user(split_reasoning(text)[0].strip() or "[The assistant said nothing.]")
        has_ended = bool(_END.search(said))
        is_last = self._turns == self._users.max_turns
        return Step(
            [{"role": "user", "content": said}], terminated=has_ended, truncated=is_last and not has_ended
        )

    async def _tell_user(self, text: str) -> str:
        self._seen_by_user.append({"role": "user", "content": text})
        try:
            with model_role(USER):
                reply = await self._users.model.complete([*self._seen_by_user])
        except FatalModelError as error:
            raise FatalModelError(with_flags_of(USER, error), status=error.status) from error
        if not (said := reply.text.strip()):  # The policy must not lose points for that.
            raise ModelError(f"the simulated user said nothing ({reply.problem or reply.call.finish_reason})")
        self._seen_by_user.append({"role": "assistant", "content": said})
        return said

    async def grade_final_state(self) -> Any:
        return await self._inner.call_if_defined("grade_final_state")

    async def close(self) -> None:
        await self._inner.close()
