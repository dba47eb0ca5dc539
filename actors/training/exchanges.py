"""Rebuilding each step of an episode as a model request and its reply.

A model's or an agent's episode gives the requests that were really sent. A scripted policy's gives those that
a model would have been sent.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from actors.models.replies import make_reply
from actors.policies.chat import SWITCHED_TO_SCHEMA, ActionMode, ChatPolicy, GamePrompt
from actors.policies.conversation import chat_messages, game_messages, recent
from protocol.chat import POLICY, Message, ModelCall, Reply, is_messages
from protocol.interfaces import PolicyState, Prompt, Turn
from protocol.json_data import as_text, to_json_data
from protocol.mixes import part_name
from protocol.records import Episode, StepRecord
from protocol.traces import Trace


class RebuildError(Exception):
    """An episode cannot be rebuilt as a conversation. The message is the reason for the export's report."""


@dataclass(frozen=True, slots=True)
class Exchange:
    """One request (`messages` and `tools`) and the reply to it."""

    step: StepRecord | None
    """None if its turn was cut short."""
    messages: list[Message]
    reply: Message
    tools: Any = None
    call: ModelCall | None = None
    """Given if the exchange is from the episode's trace."""


class ExchangeBuilder:
    """Rebuilds the exchanges of one run's episodes.

    Args:
        prompt: The environment's prompt.
        history: How many earlier turns the model saw, or None for all.
        action_mode: How to write a scripted policy's actions as replies.
        by_chat_policy: Whether `ChatPolicy` played the episodes.
        parts: For a mix, the builder for each of its environments.
    """

    def __init__(
        self,
        prompt: Prompt | None,
        *,
        history: int | None,
        action_mode: ActionMode,
        by_chat_policy: bool,
        parts: Mapping[str, "ExchangeBuilder"],
    ) -> None:
        self._parts = parts
        self._prompt = prompt
        self._game = GamePrompt(prompt or Prompt())
        self._history = history
        self._action_mode = action_mode
        self._by_chat_policy = by_chat_policy

    async def build(self, episode: Episode) -> list[Exchange]:
        """Returns the exchanges of the policy's own model, in valid steps. Raises RebuildError."""
        if (own := self._parts.get(part_name(episode.task_id))) is not None:
            return await own.build(episode)
        is_as_played = self._by_chat_policy or (self._history is None and self._action_mode == "auto")
        if episode.trace is None or not is_as_played:
            return await self._from_steps(episode)
        exchanges = _from_trace(episode, episode.trace)
        traced = {exchange.call for exchange in episode.trace.exchanges}

        def has_other_reply(step: StepRecord | None) -> bool:
            calls = step.calls if step else ()
            return any(call.is_policys and call.finish_reason and call.id not in traced for call in calls)

        if any(map(has_other_reply, episode.steps)):  # A `ChatPolicy` played too, as a fallback may.
            exchanges += (each for each in await self._from_steps(episode) if has_other_reply(each.step))
        return exchanges

    async def _from_steps(self, episode: Episode) -> list[Exchange]:
        state = PolicyState(episode.task_id, episode.sample, 0, self._prompt, episode.initial)
        if (self._prompt is None or self._prompt.tools) and episode.initial and is_messages(episode.initial):
            return self._from_chat_env(episode, state)
        if self._by_chat_policy:
            return self._from_chat_policy(episode)
        if any(step.prompt and step.reply for step in episode.steps):
            return _from_custom_policy(episode)
        return await self._from_scripted_policy(episode, state)

    def _from_chat_env(self, episode: Episode, state: PolicyState) -> list[Exchange]:
        tools = list(self._prompt.tools) if self._prompt else None
        steps = [
            step if is_messages([step.action]) else replace(step, action=_assistant_message(step.action))
            for step in episode.steps
        ]
        return [
            Exchange(
                step,
                chat_messages(Turn(None, steps[:index], state), self._history),
                step.action,
                _tools_sent(tools, step),
            )
            for index, step in enumerate(steps)
            if step.invalid is None
        ]

    def _from_chat_policy(self, episode: Episode) -> list[Exchange]:
        tools_for = {system: params.get("tools") for system, params in self._game.by_mode.values()}
        system, seen, exchanges = "", list[StepRecord](), []
        for step in episode.steps:
            if step.prompt and step.reply:
                new = step.prompt
                if new[0]["role"] == "system":
                    system, new = new[0]["content"], new[1:]
                if system not in tools_for:
                    raise RebuildError("played under another prompt than this environment's")
                if step.invalid is None:
                    messages = game_messages(system, recent(seen, self._history), new)
                    tools = _tools_sent(tools_for[system], step)
                    exchanges.append(Exchange(step, messages, step.reply, tools))
            if SWITCHED_TO_SCHEMA not in step.notes:
                seen.append(step)
        return exchanges

    async def _from_scripted_policy(self, episode: Episode, state: PolicyState) -> list[Exchange]:
        """Runs `ChatPolicy` over the episode, with a model that replies with the recorded actions."""
        model = _ScriptedModel(self._game.prompt)
        policy = ChatPolicy(model, action_mode=self._action_mode, history=self._history)
        observation, seen, exchanges = episode.initial, list[StepRecord](), []
        for step in episode.steps:
            if step.invalid is not None:
                continue
            model.action = step.action
            try:
                decision = await policy(Turn(observation, seen, state))
            except (AttributeError, LookupError, TypeError, ValueError) as error:
                raise RebuildError(
                    f"the Prompt's `show` or `write` raised {type(error).__name__} on the record's plain JSON"
                ) from error
            if decision.reply is None or to_json_data(decision.action, "the action") != step.action:
                raise RebuildError(
                    "an action did not read back as itself; the Prompt needs a `write` that its `read` undoes"
                )
            exchanges.append(Exchange(step, model.messages, decision.reply, model.tools))
            seen.append(replace(step, prompt=decision.prompt, reply=decision.reply, source="native"))
            observation = step.observation
        return exchanges


class _ScriptedModel:
    """A model that replies with `action`, and remembers the last request."""

    def __init__(self, prompt: Prompt) -> None:
        self._prompt = prompt
        self._calls = 0
        self.action: Any = None
        self.messages: list[Message] = []
        self.tools: Any = None

    async def complete(self, messages: Sequence[Message], **params: Any) -> Reply:
        self.messages, self.tools = list(messages), params.get("tools")
        written = as_text(self._prompt.write(self.action) if self._prompt.write else self.action)
        if not self.tools:
            return make_reply(ModelCall(""), written)
        self._calls += 1
        return make_reply(ModelCall(""), "", [(f"call{self._calls:05}", self._prompt.tool, written)])


def _from_trace(episode: Episode, trace: Trace) -> list[Exchange]:
    calls, exchanges = {call.id: call for step in episode.steps for call in step.calls}, []
    calls |= {call.id: call for call in episode.calls}
    for each in trace.exchanges:
        step = episode.steps[each.step - 1] if each.step <= len(episode.steps) else None
        if each.role == POLICY and each.call is not None and not (step and step.invalid is not None):
            *messages, reply = trace.messages_of(each)
            tools = None if each.tools is None else trace.tools[each.tools]
            exchanges.append(Exchange(step, messages, reply, tools, calls.get(each.call)))
    return exchanges


def _from_custom_policy(episode: Episode) -> list[Exchange]:
    """Exchanges for a user's own policy. Only a prompt that starts a conversation is known to be complete."""
    asked = [(step, step.prompt, step.reply) for step in episode.steps if step.prompt and step.reply]
    if any(prompt[0]["role"] != "system" for _, prompt, _ in asked[1:]):
        raise RebuildError("its policy does not record how much history the model saw")
    return [Exchange(step, prompt, reply) for step, prompt, reply in asked if step.invalid is None]


def _assistant_message(action: Any) -> Message:
    return {"role": "assistant", "content": as_text(action)}


def _tools_sent(tools: Any, step: StepRecord) -> Any:
    """`tools`, or None if the step's request was sent without them."""
    return None if any("tools" in call.dropped for call in step.calls if call.stage == "policy") else tools
