"""An agent's request in chat-completions form, and what the three APIs need to put it into that form."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from actors.models.dialects import Api
from actors.models.replies import MALFORMED, field_of
from protocol.chat import Content, Message, Reply, is_text_part
from protocol.json_data import as_text, json_object

HINTS = frozenset(
    {"model", "stream", "stream_options", "store", "user", "metadata", "client_metadata", "safety_identifier"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"}
)
"""Fields that cannot change a reply. Several hold an id that is new each time that the agent starts."""


class Refusal(Exception):
    """An HTTP error for the agent. The message names the cause and the remedy."""

    def __init__(self, message: str, status: int = 400, code: str = "invalid_request") -> None:
        super().__init__(message)
        self.status, self.code = status, code


@dataclass(slots=True)
class Request:
    """Every request is translated, for the trace. The last two fields matter if it is also sent that way."""

    api: Api
    body: dict[str, Any]
    """As the agent sent it."""
    messages: list[Message] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    headers: Mapping[str, str] = field(default_factory=dict)
    is_direct: bool = False
    """Whether it came through `context.model`, and not over HTTP."""
    left_out: list[str] = field(default_factory=list)
    """What the translation goes without. Each gets a note."""
    untranslatable: list[str] = field(default_factory=list)
    """What the translation cannot go without. The request is refused."""

    def take_params(self, names: Mapping[str, str], handled: Collection[str]) -> None:
        """Copies the fields that `names` maps to chat-completions names. Any other is left out."""
        for name, value in self.body.items():
            if name in names and value not in (None, []):
                self.params[names[name]] = value
            elif value and name not in handled and name not in HINTS:
                self.left_out.append(f"`{name}`")

    def add(self, role: str, parts: Iterable[dict[str, Any]], **fields: Any) -> None:
        """Adds a message. Many chat templates take only one system message, so those in a row are joined."""
        role, content = "system" if role == "developer" else role, content_of(parts)
        last = self.messages[-1] if self.messages else {}
        if role == "system" == last.get("role") and type(content) is type(last["content"]) is str:
            last["content"] += f"\n\n{content}"
        else:
            self.messages.append({"role": role, "content": content, **fields})

    def add_to_reply(self, text: str = "", call: dict[str, Any] | None = None) -> None:
        """Adds to the assistant's message at the end, which is begun if there is none."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        self.messages[-1]["content"] += text
        if call is not None:
            self.messages[-1].setdefault("tool_calls", []).append(call)

    def last_reply(self) -> Message:
        replies = (message for message in reversed(self.messages) if message["role"] == "assistant")
        return next(replies, {"role": "assistant", "content": ""})


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    """`value`, which the request calls `name`, as a list of objects. Null is an empty one."""
    if value is not None and not (isinstance(value, list) and all(isinstance(each, dict) for each in value)):
        raise Refusal(f"`{name}` must be a list of objects")
    return value or []


def text_at(value: dict[str, Any], name: str, where: str) -> str:
    if not isinstance(text := value.get(name), str):
        raise Refusal(f"each {where} needs `{name}`, as text")
    return text


def parts_of(content: Any) -> list[dict[str, Any]]:
    if isinstance(content, str):
        return [text_part(content)]
    return [text_part(each) if isinstance(each, str) else each for each in _listed(content)]


def _listed(content: Any) -> list[Any]:
    if content is None or (isinstance(content, list) and all(isinstance(p, str | dict) for p in content)):
        return content or []
    raise Refusal("a message's content must be text, or a list of parts")


def text_part(text: Any) -> dict[str, Any]:
    return {"type": "text", "text": as_text(text or "")}


def content_of(parts: Iterable[dict[str, Any]]) -> Content:
    """Plain text if every part is text, which every server takes."""
    parts = [text_part(part["text"]) if is_text_part(part) else part for part in parts]
    return "\n".join(part["text"] for part in parts) if all(map(is_text_part, parts)) else parts


def tool_call(call_id: Any, name: str, arguments: Any) -> dict[str, Any]:
    function = {"name": name, "arguments": as_text(arguments or {})}
    return {"id": str(call_id), "type": "function", "function": function}


def function_tool(name: str, source: Mapping[str, Any], parameters: Any) -> dict[str, Any]:
    given = {
        "description": source.get("description"),
        "parameters": parameters,
        "strict": source.get("strict"),
    }
    return {"type": "function", "function": {"name": name} | {k: v for k, v in given.items() if v}}


def calls_as_written(reply: Reply) -> list[tuple[str, str, str]]:
    """Each tool call's id, name and arguments. Malformed ones are for the agent to deal with, as they are."""
    calls = []
    for parsed, call in zip(reply.tool_calls, reply.message.get("tool_calls", ()), strict=False):
        arguments = call["function"]["arguments"]
        if parsed.arguments is None:
            arguments = as_text(field_of(json_object(arguments), MALFORMED) or arguments)
        calls.append((parsed.id, parsed.name, arguments))
    return calls


def started_at(reply: Reply) -> int:
    return int(reply.call.attempts[0].started) if reply.call.attempts else 0
