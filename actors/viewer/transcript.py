"""An episode as one column of entries, in the order that things happened.

Each entry is a dict whose `kind` says how the page draws it. A tool's result is part of its call's entry.
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from actors.models.replies import arguments_of, field_of
from actors.runs.conversations import ShownConversation, shown_conversations
from actors.viewer.markup import MARKDOWN, Node, tree_of
from protocol.chat import USER, Message, ModelCall, is_messages, is_text_part, text_of
from protocol.json_data import as_text
from protocol.records import Episode, StepRecord
from protocol.traces import Conversation, Trace

Entry = dict[str, Any]

_FAILED_RESULT = re.compile(
    r"\A\s*(?i:error\b|<tool_use_error>)"
    r"|^Traceback \(most recent call last\)"
    r"|^\[(?:Exit status -?[1-9]|The command was killed)"
    r"|(?:<returncode>|\"(?:returncode|exit_code)\": ?|^Exit code:? |^Process exited with code )-?[1-9]",
    re.M,
)
"""A tool's message has no field for failure. These are the words of our own tools and of common agents."""
_SHELL_ARGUMENTS = ("command", "cmd", "script")
_OWN_INFO = {"tool_calls", "tool_errors"}


@dataclass(slots=True)
class Text:
    """Text in a `language`, or with none, shown as it is. `format_entry` fills in its `tree`."""

    text: str
    language: str | None = None
    tree: list[Node] | None = None


def transcript_of(episode: Episode) -> list[Entry]:
    """The entries, not yet formatted, as that is the slow part."""
    builder = _Builder(episode)
    steps = episode.steps
    if not steps or steps[0].prompt is None:  # A model's prompt already shows each observation.
        builder.add_value("observation", episode.initial, user=builder.user)
    for number, step in enumerate(steps, 1):
        builder.add_step(number, step, is_shown_next=number < len(steps) and steps[number].prompt is not None)
    builder.add_trace_of(len(steps) + 1)
    return builder.entries


def format_entry(entry: Any) -> None:
    """Renders the Markdown and the code in an entry."""
    if isinstance(entry, Text):
        entry.tree = tree_of(entry.text, entry.language) if entry.language else None
    elif isinstance(entry, dict | list):
        for item in entry.values() if isinstance(entry, dict) else entry:
            format_entry(item)


def is_chat(value: Any) -> bool:
    """Whether `value` is a list of chat messages. An observation may have a `role` and be none."""
    return bool(value) and is_messages(value) and all("content" in m or "tool_calls" in m for m in value)


class _Builder:
    def __init__(self, episode: Episode) -> None:
        self.entries: list[Entry] = []
        is_simulated = any(call.known_role == USER for call in episode.model_calls())
        self.user = "simulated user" if is_simulated else USER
        self._open_calls: list[dict[str, Any]] = []
        """Those of the latest reply that have no result yet."""
        self._trace = trace = episode.trace or Trace()
        self._traced = {exchange.call for exchange in trace.exchanges}
        self._last_turn = len(episode.steps) + 1
        self._conversations = defaultdict[int, list[tuple[Conversation, ShownConversation]]](list)
        for conversation, shown in zip(trace.conversations(), shown_conversations(episode), strict=True):
            step = min(conversation.exchanges[0].step, self._last_turn)
            self._conversations[step].append((conversation, shown))

    def add_step(self, number: int, step: StepRecord, *, is_shown_next: bool) -> None:
        # A game's prompt opens with the result of the last step's call, which belongs before this step.
        prompt = [message for message in step.prompt or () if not self._answer_call(message)]
        self.entries.append(_step_entry(number, step))
        self.add_trace_of(number)
        for message in prompt:
            self._add_message(message, language=None)
        own = [call for call in step.calls if call.is_policys and call.id not in self._traced]
        reasoning = "\n\n".join(filter(None, (call.reasoning for call in own)))
        if step.reply is not None:
            self.add_value("reply", step.reply, reasoning)
        self.add_value("proposed", step.proposed)
        if step.reply is None:
            self.add_value("action", step.action, reasoning)
        elif step.source != "native":
            self.add_value("played instead", step.action)
        self._add_remarks(step)
        if not is_shown_next:
            self.add_value("observation", step.observation, user=self.user)
        if step.info.keys() - _OWN_INFO:
            self.entries.append({"kind": "info", "value": step.info})

    def _add_remarks(self, step: StepRecord) -> None:
        if step.invalid is not None:
            self.entries.append({"kind": "remark", "text": f"Unusable: {step.invalid}", "failed": True})
        self.entries += ({"kind": "remark", "text": note, "failed": False} for note in step.notes)

    def add_value(self, label: str, value: Any, reasoning: str | None = None, *, user: str = USER) -> None:
        """Adds messages as messages, and anything else under `label`."""
        messages = [value] if isinstance(value, dict) else value
        if is_chat(messages):
            for message in messages:
                if not self._answer_call(message):
                    self._add_message(message, reasoning, label=user if message["role"] == USER else None)
        elif value not in (None, []):
            is_action = label == "action"
            part = Text(value, MARKDOWN if is_action else None) if _is_text(value) else {"value": value}
            role = "assistant" if is_action else "environment"
            self.entries.append(_message_entry(role, label, [part], reasoning))

    def add_trace_of(self, step: int) -> None:
        """Adds what an agent did in one turn. Its longest conversation is the one that did the work."""
        conversations = self._conversations.get(step, [])
        main = max((shown for _, shown in conversations), key=lambda shown: shown.calls, default=None)
        outer_calls = self._open_calls
        for conversation, shown in conversations:
            offered = conversation.exchanges[-1].tools
            tools = [] if offered is None else self._trace.tools[offered]
            title = shown.title
            self.entries.append(
                {"kind": "conversation", "title": title, "tools": tools, "open": shown is main}
            )
            self._add_conversation(shown)
        self._open_calls = outer_calls
        for program in self._trace.programs:
            if min(program.step, self._last_turn) == step:
                title = f"In step {program.step}, the program {program.how_it_ended}"
                self.entries.append({"kind": "program", "title": title, "program": program})

    def _add_conversation(self, shown: ShownConversation) -> None:
        self._open_calls, first = [], len(self.entries)
        for part, reasoning in zip(shown.parts, shown.reasoning, strict=True):
            if isinstance(part, int):
                self.entries.append({"kind": "repeated", "count": part})
            elif not self._answer_call(part):
                self._add_message(part, reasoning)
        for entry in self.entries[first:]:
            entry["in_conversation"] = True

    def _add_message(
        self,
        message: Message,
        reasoning: str | None = None,
        *,
        label: str | None = None,
        language: str | None = MARKDOWN,
    ) -> None:
        role = as_text(message.get("role"))
        parts = _result_parts(message) if role == "tool" else _parts(message.get("content"), language)
        entry = _message_entry(role, label or role, parts, reasoning)
        entry["failed"] = role == "tool" and _has_failed(message)
        if isinstance(calls := message.get("tool_calls"), list) and calls:
            entry["calls"] = [_call_entry(call) for call in calls]
            self._open_calls = list(entry["calls"])
        self.entries.append(entry)

    def _answer_call(self, message: Message) -> bool:
        """Puts a tool's result under its call. Returns False if the message answers none."""
        if message.get("role") == "tool":
            for at, call in enumerate(self._open_calls):
                if call["id"] == message.get("tool_call_id"):
                    call["result"], call["failed"] = _result_parts(message), _has_failed(message)
                    del self._open_calls[at]
                    return True
        return False


def _step_entry(number: int, step: StepRecord) -> Entry:
    return {
        "kind": "step",
        "number": number,
        "label": "inherited" if step.inherited else step.source if step.invalid is None else "invalid",
        "reward": step.reward,
        "seconds": step.ended - step.started,
        "tokens": _tokens_of([call for call in step.calls if call.is_policys]),
    }


def _tokens_of(calls: Sequence[ModelCall]) -> dict[str, int] | None:
    """In the names of a `Spend`. None if no call's tokens are known."""
    usages = (call.usage for call in calls)
    known = [each for each in usages if each and None not in (each.input_tokens, each.output_tokens)]
    if not known:
        return None
    return {
        "input_tokens": sum(each.input_tokens or 0 for each in known),
        "output_tokens": sum(each.output_tokens or 0 for each in known),
        "calls_without_usage": len(calls) - len(known),
    }


def _message_entry(role: str, label: str, parts: list[Any], reasoning: str | None) -> Entry:
    thought = Text(reasoning, MARKDOWN) if reasoning else None
    return {
        "kind": "message",
        "role": role,
        "label": label,
        "parts": parts,
        "reasoning": thought,
        "calls": [],
    }


def _parts(content: Any, language: str | None) -> list[Any]:
    """A message's content as `Text`, and as a `value` for each image or other data."""
    parts: list[Any] = []
    for item in content if isinstance(content, list) else [content]:
        if _is_text(item) or is_text_part(item):
            parts += [Text(text, language)] if (text := text_of(item)) else []
        elif item is not None:
            parts.append({"value": item})
    return parts


def _result_parts(result: Message) -> list[Any]:
    """A JSON object gets `fields`, like a call's arguments, so that a program's output keeps its lines."""
    parts = _parts(result.get("content"), None)
    for at, part in enumerate(parts):
        if isinstance(part, Text) and (fields := _fields_of(part.text)):
            parts[at] = {"text": part.text, "fields": fields}
    return parts


def _fields_of(text: str) -> list[dict[str, Any]]:
    """Empty unless the text is a JSON object of which nothing would be lost."""
    if not text.lstrip().startswith("{"):
        return []
    try:
        decoded = json.loads(text, object_pairs_hook=_without_repeats)
        # Numbers go as text, because JavaScript would round a large one.
        texts = {
            name: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, value in decoded.items()
        }
        "".join([*texts, *texts.values()]).encode()  # An escape may stand for a lone surrogate.
    except (ValueError, RecursionError):
        return []
    return [
        {"name": name, "part": Text(each) if _is_text(each) else {"value": each}}
        for name, each in texts.items()
    ]


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a name is repeated")
    return fields


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and not value.startswith(("data:image/", "image:"))


def _has_failed(result: Message) -> bool:
    return result.get("is_error") is True or bool(_FAILED_RESULT.search(text_of(result.get("content"))))


def _call_entry(call: Any) -> dict[str, Any]:
    name = as_text(field_of(call, "function", "name") or "tool")
    if (arguments := arguments_of(call)) is None:
        arguments = {"not a JSON object": field_of(call, "function", "arguments") or call}
    shown = []
    for key, value in arguments.items():
        part = Text(value, _language_of(name, key, arguments)) if _is_text(value) else {"value": value}
        shown.append({"name": key, "part": part})
    return {"id": field_of(call, "id"), "name": name, "arguments": shown, "result": None}


def _language_of(tool: str, argument: str, arguments: dict[str, Any]) -> str | None:
    """The language of an argument that is code, going by the names that tools commonly use."""
    if argument == "code":
        return as_text(arguments.get("language") or ("bash" if "bash" in tool else "python"))
    if argument in _SHELL_ARGUMENTS:
        return "python" if "python" in tool else "bash"
    if argument in ("sql", "diff", "patch"):
        return "sql" if argument == "sql" else "diff"
    path = arguments.get("path") or arguments.get("file_path")
    if isinstance(path, str) and argument not in ("path", "file_path"):
        return PurePosixPath(path).suffix.removeprefix(".") or None
    return None
