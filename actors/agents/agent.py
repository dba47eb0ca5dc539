"""`Agent`: the policy that hands each turn to a function or a program with a loop of its own."""

import asyncio
import functools
import importlib
import inspect
import logging
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import anyio.lowlevel

from actors.agents.context import NEEDS_ASYNCIO, AgentContext, context_for
from actors.agents.places import Place, place_for
from actors.agents.programs import Program
from actors.agents.session import FilledContext, Session, provider_keys
from actors.hooks.calling import call_hook
from actors.hooks.threads import run_in_thread
from actors.hooks.validation import recordable
from actors.hooks.wrapper import describe
from actors.models.dialects.chat import read_message
from actors.models.replies import field_of, list_at
from actors.policies.chat import ChatPolicy
from protocol.chat import POLICY, Message, ModelCall, Reply, has_images, is_messages, text_of
from protocol.context import Caller, EpisodeContext, RuntimeResources, current_caller, current_episode
from protocol.errors import ConfigError, FatalError
from protocol.interfaces import Decision, Model, Turn
from protocol.json_data import as_text
from protocol.logs import WATCH_LOG, log
from protocol.records import NO_CALLS, NO_POLICY_CALLS
from protocol.sandboxes import SandboxOptions, SandboxSpec

if TYPE_CHECKING:
    from actors.agents.gateway import Gateway

_UNSEEN = "so nothing that it did was recorded, limited or budgeted"
_FUNCTION_REMEDY = "give its client base_url=context.base_url and api_key=context.api_key"
_PROGRAM_REMEDY = "it must take its address from OPENAI_BASE_URL or ANTHROPIC_BASE_URL"


class Agent:
    """A policy that runs an agent you already have, once for each of the environment's turns.

    The agent calls a loopback gateway as if that were its provider, in chat completions, Responses or
    Messages. Each request goes to `model`, and is limited, budgeted, journalled and recorded.

    A program runs in the episode's sandbox if the environment has one or the run's `sandbox` is given, and a
    preset with no `cwd` always does. Otherwise it has your rights, as do the model's commands.

    Args:
        agent: A function, async or plain, that takes an `AgentContext` and returns the answer. Or a command,
            whose standard output is the answer: it is given the prompt as `{prompt}`, as `{prompt_file}`, or
            else on standard input. Or a preset: `mini-swe-agent`, `codex` or `opencode`.
        model: Answers the agent's requests, whichever model they name. Its settings replace the agent's.
        roles: Other models, each for the requests that name its key. Their replies are never trained on.
        env: Further variables for a program. It inherits none whose name marks it as a secret.
        cwd: A program's working directory. By default this process's, or for a preset a new empty folder.
        mounts: Files and folders that a program needs in a sandbox, besides those that its command names.

    Raises:
        ConfigError: `agent` is none of those, or a setting does not apply to it.

    Example:
        ```python
        from actors import Agent, ChatModel


        async def solve(context):
            draft = await context.model.complete(context.messages)
            check = [*context.messages, draft.message, {"role": "user", "content": "Check that."}]
            return (await context.model.complete(check)).text


        model = ChatModel("my-model", base_url="http://127.0.0.1:8000/v1")
        function = Agent(solve, model=model)
        program = Agent(["python", "my_agent.py", "--task", "{prompt}"], model=model)
        ```
    """

    def __init__(
        self,
        agent: Callable[[AgentContext], Any] | Sequence[str] | str,
        *,
        model: Model,
        roles: Mapping[str, Model] | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        mounts: Sequence[str | os.PathLike[str]] | None = None,
    ) -> None:
        if POLICY in (roles := dict(roles or {})):
            raise ConfigError(
                f"`{POLICY}` is the role of the agent's own model; give the other one another name"
            )
        self._given, self._options = agent, {"roles": roles, "env": env, "cwd": cwd, "mounts": mounts}
        self._models = {POLICY: model, **roles}
        for each in self._models.values():
            if not hasattr(each, "complete"):
                raise ConfigError(
                    f"an Agent needs a model, such as ChatModel(NAME, base_url=...), not {each!r:.80}"
                )
        self._agent = (
            _checked_function(agent, env, cwd, mounts)
            if callable(agent)
            else Program(agent, env or {}, cwd, mounts or ())
        )
        self.runs_program = isinstance(self._agent, Program)
        if isinstance(self._agent, Program) and any(map(self._agent.mentions, provider_keys(self._models))):
            raise ConfigError("the agent's command or env holds the model's key; it needs only the gateway's")
        described = self._agent.description if isinstance(self._agent, Program) else describe(agent)
        self.settings = {"agent": described, **getattr(model, "settings", {})}
        if roles:
            self.settings["roles"] = {name: getattr(each, "settings", {}) for name, each in roles.items()}

    @property
    def user_code(self) -> list[object]:
        """Internal: the function, or the files that the command names."""
        return [*self._agent.named_files().values()] if isinstance(self._agent, Program) else [self._agent]

    def with_model(self, model: Model) -> "Agent":
        """Internal: the same agent on another model."""
        options: dict[str, Any] = self._options
        return Agent(self._given, model=model, **options)

    async def prepare_run(self, resources: RuntimeResources) -> None:
        """Internal: see `PreparesRun`."""
        if await _gateway(resources) is None and self.runs_program:
            raise ConfigError(NEEDS_ASYNCIO)

    async def finish_run(self, resources: RuntimeResources) -> None:
        """Internal: the gateway stays, for the runtime's other runs."""

    def adapt_sandbox(self, spec: SandboxSpec | None, options: SandboxOptions | None) -> SandboxSpec | None:
        """Internal: see `PlaysInSandbox`."""
        return self._agent.adapt_sandbox(spec, options) if isinstance(self._agent, Program) else spec

    def prepare_for(self, specs: Sequence[SandboxSpec], options: SandboxOptions) -> None:
        """Internal: see `PlaysInSandbox`."""
        if isinstance(self._agent, Program):
            self._agent.prepare_for(specs, options)

    async def __call__(self, turn: Turn) -> Decision:
        if (context := current_episode.get()) is None or not context.resources.on_runtime_thread:
            raise ConfigError("an Agent plays only as a run's policy; pass it to run_episodes")
        if (player := turn.memory.get(self)) is None:
            player = turn.memory[self] = _Player(self._agent, context)
            await player.open(self._models, turn.rng.getrandbits(63))
        try:
            return await player.policy(turn)
        except FilledContext:
            return Decision(stop="context_overflow")


def check_agent(agent: Any) -> None:
    """Raises ConfigError unless `agent` is an `Agent`, or could be made one, that can run here. It blocks."""
    if isinstance(agent, Agent):
        agent = agent._agent
    elif callable(agent):
        _checked_function(agent)
    else:
        agent = Program(agent, {}, None, ())
    if isinstance(agent, Program):
        agent.find()


class _Player:
    """The agent in one episode. It stands as the model of a `ChatPolicy`, which knows chats and games."""

    def __init__(self, agent: Callable[[AgentContext], Any] | Program, context: EpisodeContext) -> None:
        self.policy = ChatPolicy(self, action_mode="text")
        self._agent, self._context = agent, context
        self._place: Place | None = None
        self._base_url: str | None = None

    async def open(self, models: Mapping[str, Model], seed: int) -> None:
        context, gateway = self._context, await _gateway(self._context.resources)
        volatile = self._agent.volatile if isinstance(self._agent, Program) else b""
        session = self._session = Session(context, models, seed, gateway.port if gateway else 0, volatile)

        async def close() -> None:
            del self.policy  # It refers back to this, and the session's histories should be freed at once.
            if gateway is not None:
                del gateway.sessions[session.secret]
            if self._place is not None:
                await self._place.close()

        context.after_play.append(close)
        if gateway is not None:
            gateway.sessions[session.secret], self._base_url = session, f"http://127.0.0.1:{gateway.port}/v1"
            self._place = place_for(context, gateway.port) if isinstance(self._agent, Program) else None

    async def complete(self, messages: Sequence[Message], **params: Any) -> Reply:
        context, session, tools = self._context, self._session, params.get("tools", ())
        current_caller.set(Caller())
        calls_before = len(context.calls)
        answer = await session.play(functools.partial(self._run_agent, messages, tools))
        if not (calls := context.calls[calls_before:]):
            self._warn_of_no_calls()
        elif all(call.known_role != POLICY for call in calls):
            context.add_note(f"{NO_POLICY_CALLS}, as it named only the models of its `roles`")
        elif not session.has_shown_image and has_images(messages):
            context.add_note("the task has an image, which the agent never showed to the model")
        if tools and isinstance(self._agent, Program) and context.sandbox is None:
            context.add_note("the environment has tools of its own, which an agent's program cannot call")
        return read_message(self._as_message(answer), ModelCall(""), len(messages))

    async def _run_agent(self, messages: Sequence[Message], tools: Sequence[Any]) -> Any:
        if not isinstance(self._agent, Program):
            return await call_hook(self._agent, context_for(messages, tools, self._session, self._base_url))
        if self._base_url is None or self._place is None:
            raise FatalError(NEEDS_ASYNCIO)
        return await self._agent.run(messages, self._session, self._base_url, self._place)

    def _as_message(self, answer: Any) -> Message:
        answer = recordable(answer.message if isinstance(answer, Reply) else answer, "the agent's answer")
        answer = _from_langchain(answer)
        if answer in (None, ""):
            self._context.add_note("the agent gave no answer")
        if not (is_messages([answer]) and answer["role"] == "assistant"):
            answer = {"role": "assistant", "content": "" if answer is None else as_text(answer)}
        if isinstance(answer.get("content"), str):
            answer["content"] = self._session.scrub(answer["content"])
        message: Message = answer
        return message

    def _warn_of_no_calls(self) -> None:
        remedy = _PROGRAM_REMEDY if isinstance(self._agent, Program) else _FUNCTION_REMEDY
        self._context.add_note(problem := f"{NO_CALLS}, {_UNSEEN}; {remedy}")
        # At once, as the agent may be spending money elsewhere.
        if self._context.run not in (warned := self._context.resources.get(_Warned).runs):
            warned.add(self._context.run)
            log(logging.WARNING, "agent_made_no_call", self._context, logger=WATCH_LOG, problem=problem)


def _from_langchain(answer: Any) -> Any:
    """The text of LangChain's message, or of the last one in a graph's state. Anything else is unchanged."""
    last = [answer, *list_at(answer, "messages")][-1]
    return text_of(last["content"]) if field_of(last, "type") == "ai" and "content" in last else answer


class _Warned:
    def __init__(self) -> None:
        self.runs: set[str] = set()

    async def aclose(self) -> None:
        self.runs.clear()


def _checked_function(function: Callable[..., Any], *for_programs: object) -> Callable[[AgentContext], Any]:
    if any(setting is not None for setting in for_programs):
        raise ConfigError("env, cwd and mounts are for an agent that is a program; leave them out")
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        raise ConfigError(
            f"the agent {describe(function)} must take one argument, as in solve(context)"
        ) from None
    except ValueError:  # It has no signature to check.
        pass
    return function


async def _gateway(resources: RuntimeResources) -> "Gateway | None":
    """The runtime's gateway, started if this is its first use. None on Trio."""
    if not isinstance(anyio.lowlevel.current_token().native_token, asyncio.AbstractEventLoop):
        return None
    if "actors.agents.gateway" not in sys.modules:
        await run_in_thread(importlib.import_module, "actors.agents.gateway")
    from actors.agents.gateway import Gateway

    await (gateway := resources.get(Gateway)).start()
    return gateway
