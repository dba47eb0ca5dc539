"""The policy that asks a chat model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol, get_args, runtime_checkable

from actors.hooks.copies import is_read_only, read_only
from actors.models.caching import history_grows
from actors.models.chat_model import ChatModel
from actors.models.schemas import can_be_strict
from actors.policies.conversation import (
    after_text,
    answer_to,
    chat_messages,
    game_messages,
    inherited_steps_text,
    invalid_reply_text,
    is_chat_turn,
    recent,
)
from actors.policies.parsing import parsed_object, read_action
from protocol.chat import PROVIDER_FIELDS, Message, Reply, as_content, without_provider_fields
from protocol.context import Caller, current_caller
from protocol.errors import ConfigError, ContextOverflow, ContractError, InvalidAction
from protocol.interfaces import Decision, Model, Prompt, Turn, action_json_schema
from protocol.json_data import as_text

ActionMode = Literal["auto", "tool", "schema", "text"]

NO_TOOLS_ON_SERVER = "the server's chat template has no tools, so actions were asked for by JSON schema"
SWITCHED_TO_SCHEMA = (
    "the model made no tool call although one was required, so the episode went on by JSON schema; "
    "pass --action-mode schema to save that call"
)
TOOLS_IGNORED = (
    "the model made no tool call although one was required; if the server ignores tools, "
    "pass --action-mode schema"
)
TOOLS_UNSEEN = "the server's chat template has no tools, so the model never saw them; serve one that has"
_KEPT_PROMPTS = 32
_PLAIN_TEXT = Prompt()
_OWN_FIELDS = ("tools", "tool_choice", "response_format")


@runtime_checkable
class MayIgnoreTools(Protocol):
    """A model that can tell whether it would accept `tools` and then never show them to the network."""

    async def ignores_tools(self) -> bool: ...


class ChatPolicy:
    """A policy that asks a chat model.

    In a chat environment, whose observations are messages, the action is the model's message. In a game, the
    environment's `Prompt` says how an observation is shown and how the action is read from the reply.

    Args:
        model: A `ChatModel`, a `LocalModel` or any other `Model`.
        action_mode: How a game's action is asked for: by `tool` call, by JSON `schema`, or as JSON in `text`.
            `auto` asks by tool call, and by schema if the server turns out to ignore tools.
        history: How many earlier turns the model sees: None for all of them, 0 for none.
        send_seed: Whether to send a seed, drawn from `turn.rng`, with each request.

    Raises:
        ConfigError: `model` has no `complete` method, or a setting is not one of the above.
    """

    def __init__(
        self,
        model: Model,
        *,
        action_mode: ActionMode = "auto",
        history: int | None = None,
        send_seed: bool = False,
    ) -> None:
        if not hasattr(model, "complete"):
            raise ConfigError(
                f"ChatPolicy needs a model, such as ChatModel(NAME, base_url=...), not {model!r}"
            )
        if action_mode not in get_args(ActionMode):
            raise ConfigError(f"action_mode is one of {', '.join(get_args(ActionMode))}, not {action_mode!r}")
        if history is not None and (not isinstance(history, int) or history < 0):
            raise ConfigError(f"history is a number of turns from 0 up, or None for all, not {history!r}")
        self._model = model
        self._knows_provider_fields = isinstance(model, ChatModel)
        self._mode = action_mode
        self._history = history
        self._send_seed = send_seed or getattr(model, "needs_seed", False)
        self._games: list[GamePrompt] = []
        given = getattr(model, "settings", {})
        self._set_by_user = {name: given[name] for name in _OWN_FIELDS if given.get(name) is not None}
        self.settings = {
            **given,
            "action_mode": action_mode,
            "history": history,
            "send_seed": send_seed,
        }

    def leaves_history_alone(self) -> bool:
        """Internal: whether a turn's history reaches no code of the user's, which could change it."""
        return is_read_only(self.__call__) and is_read_only(self._model.complete)

    @read_only
    async def __call__(self, turn: Turn) -> Decision:
        params = {"seed": turn.rng.getrandbits(31)} if self._send_seed else {}
        try:
            if is_chat_turn(turn):
                return await self._chat(turn, params)
            return await self._play(turn, params)
        except ContextOverflow as overflow:
            if all(
                step.inherited for step in turn.history
            ):  # The model has not played, so nothing is scored.
                raise ContextOverflow(self._first_overflow(overflow), status=overflow.status) from None
            note = "the model's context filled up; a shorter --history or a larger window plays on"
            return Decision(stop="context_overflow", notes=[note])

    async def _chat(self, turn: Turn, params: dict[str, Any]) -> Decision:
        notes = []
        if turn.prompt is not None:
            params["tools"] = list(turn.prompt.tools)
            if not turn.history and await self._server_ignores_tools():
                notes.append(TOOLS_UNSEEN)
        may_go_on = bool(turn.history) or "tools" in params
        reply = await self._complete(chat_messages(turn, self._history), params, may_go_on=may_go_on)
        if reply.call.finish_reason == "length":
            notes.append("a reply was cut off at the token limit; raise --max-tokens")
        if reply.problem:
            return Decision(invalid=reply.problem, reply=reply.message, notes=notes)
        return Decision(reply.message, notes=notes)

    async def _play(self, turn: Turn, params: dict[str, Any]) -> Decision:
        prompt = turn.prompt or _PLAIN_TEXT
        game = self._game_for(prompt)
        notes = []
        if (state := turn.memory.get(self)) is None:
            state = turn.memory[self] = _State("tool" if self._mode == "auto" else self._mode)
            if self._mode == "auto" and game.schema is not None and await self._server_ignores_tools():
                state.mode = "schema"
                notes.append(NO_TOOLS_ON_SERVER)
            for index, step in enumerate(turn.history):  # A fork goes on as its source would have.
                if step.inherited and SWITCHED_TO_SCHEMA in step.notes:
                    state.mode, state.left_out = "schema" if self._mode == "auto" else self._mode, index
        system, mode_params = game.by_mode[state.mode]

        show = prompt.show or as_content
        content = as_content(show(turn.observation))
        if (
            turn.history
            and turn.history[-1].inherited
            and (before := inherited_steps_text(turn, show, self._history))
        ):
            content = after_text(before, content)
        elif turn.history and turn.history[-1].invalid is not None:
            content = after_text(f"{invalid_reply_text(turn.history[-1].invalid)}\n\n", content)
        elif turn.history and turn.history[-1].source != "native":
            played = as_text(turn.history[-1].action)
            content = after_text(f"Your move was not played. Played instead: {played}\n\n", content)
        steps = turn.history
        if state.left_out is not None:
            steps = [*steps[: state.left_out], *steps[state.left_out + 1 :]]
        steps = recent(steps, self._history)
        new = answer_to(next((step.reply for step in reversed(steps) if step.reply), None), content)
        reply = await self._complete(game_messages(system, steps, new), mode_params | params, may_go_on=True)
        if system and system != state.recorded_system:
            state.recorded_system = system
            new = [{"role": "system", "content": system}, *new]

        parsed = parsed_object(reply, prompt, game.schema)
        try:
            action = read_action(reply, prompt, game.schema)
        except InvalidAction as invalid:
            # With exact tokens the model surely saw the tools, and another prompt would begin another row.
            if (
                "tools" in mode_params
                and not self.settings.get("exact_tokens")
                and _ignored_tools(turn, reply)
            ):
                notes.append(SWITCHED_TO_SCHEMA if self._mode == "auto" else TOOLS_IGNORED)
                if self._mode == "auto":
                    # Only for this episode, or results would depend on which episode ran first.
                    # The reply stays out of the history, as it may have rambled until the context was full.
                    state.mode, state.left_out = "schema", len(turn.history)
            elif reply.call.finish_reason == "length":
                notes.append("a reply was cut off before its action; raise --max-tokens")
            return Decision(invalid=str(invalid), prompt=new, reply=reply.message, notes=notes, parsed=parsed)
        return Decision(action, prompt=new, reply=reply.message, notes=notes, parsed=parsed)

    def _game_for(self, prompt: Prompt) -> "GamePrompt":
        """A mix has several prompts, so the latest few are kept."""
        for game in self._games:
            if game.prompt is prompt:
                return game
        self._games = [GamePrompt(prompt), *self._games[:_KEPT_PROMPTS]]
        return self._games[0]

    async def _complete(self, messages: list[Message], params: dict[str, Any], *, may_go_on: bool) -> Reply:
        for name, chosen in self._set_by_user.items():
            if name in params:
                params[name] = [*params[name], *chosen] if name == "tools" else chosen
        if not self._knows_provider_fields:  # It would not know to keep them from another provider.
            messages[:] = map(without_provider_fields, messages)  # In place, so that it stays `Sealed`.
        growth = history_grows.set(may_go_on and self._history is None)
        caller = current_caller.set(Caller(messages))
        try:
            reply = await self._model.complete(messages, **params)
        finally:
            current_caller.reset(caller)
            history_grows.reset(growth)
        if not hasattr(reply, "call"):
            raise ContractError(f"the model's complete() returned {reply!r:.80}; return record_call's Reply")
        if PROVIDER_FIELDS in reply.message:  # Only a ChatModel gives those, so this model wraps one.
            self._knows_provider_fields = True
        return reply

    def _first_overflow(self, overflow: ContextOverflow) -> str:
        remedy = "shorten the prompt, or serve the model with a longer context"
        for name in ("max_tokens", "max_completion_tokens"):
            if (longest := self.settings.get(name)) is not None:
                remedy = f"lower {name} (--max-tokens), which reserves {longest} tokens of it, {remedy}"
        return f"the episode's first request does not fit the model's context ({overflow}); {remedy}"

    async def _server_ignores_tools(self) -> bool:
        return isinstance(self._model, MayIgnoreTools) and await self._model.ignores_tools()


@dataclass(slots=True)
class _State:
    """How the model is being asked in one episode."""

    mode: str
    left_out: int | None = None
    """The index of a step that the model is not shown."""
    recorded_system: str = ""


class GamePrompt:
    """A game's `Prompt`, with the schema and the requests that follow from it, worked out once."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.schema = action_json_schema(prompt)
        if self.schema is not None and self.schema.get("type", "object") != "object":
            raise ConfigError(
                "a Prompt's schema must describe an object, as a tool's arguments are one; "
                "make the value a property, and take it out with `read`"
            )

    @cached_property
    def by_mode(self) -> dict[str, tuple[str, dict[str, Any]]]:
        """For each mode, the system message and the request's parameters."""
        prompt, schema = self.prompt, self.schema
        if schema is None:
            return dict.fromkeys(("tool", "schema", "text"), (prompt.system, {}))
        by_call = f"{prompt.system}\n\nAnswer by calling {prompt.tool}.".lstrip()
        by_json = (
            f"{prompt.system}\n\n{prompt.description} Answer with one JSON object that follows this schema:\n"
            f"{as_text(schema)}"
        ).lstrip()
        function = {"name": prompt.tool, "description": prompt.description, "parameters": schema}
        json_schema = {"name": prompt.tool, "schema": schema, "strict": can_be_strict(schema)}
        return {
            "tool": (
                by_call,
                {"tools": [{"type": "function", "function": function}], "tool_choice": "required"},
            ),
            "schema": (by_json, {"response_format": {"type": "json_schema", "json_schema": json_schema}}),
            "text": (by_json, {}),
        }


def _ignored_tools(turn: Turn, reply: Reply) -> bool:
    if reply.tool_calls or reply.problem or reply.call.finish_reason == "tool_use_failed":
        return False
    if reply.call.reasoning and not reply.text:  # It ran out of tokens while thinking.
        return False
    return not any(step.reply and "tool_calls" in step.reply for step in turn.history)
