"""What an agent that is a function is given."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import anyio.from_thread
import anyio.lowlevel

from actors.agents.prompts import as_prompt
from actors.agents.session import Session
from actors.hooks.threads import run_in_thread
from protocol.chat import POLICY, Message, Reply
from protocol.errors import FatalError
from protocol.interfaces import Model
from protocol.json_data import copy_json

if TYPE_CHECKING:
    from actors.sandboxes.base import Sandbox

NEEDS_ASYNCIO = (
    "the agents' gateway needs an asyncio event loop; on Trio, an agent can use only context.model"
)


@dataclass
class AgentContext:
    """What an `Agent`'s function is given for one turn. It never holds the task's target."""

    prompt: str
    """The task as one text. After the first turn it is the whole chat so far, with its speakers named."""
    messages: list[Message]
    """The same as chat messages, with any images."""
    tools: list[dict[str, Any]]
    """The environment's own tools. To use one, return an assistant's message with `tool_calls`."""
    model: Model
    """The run's model, for calls without HTTP. `complete(messages, model=NAME)` calls one of the `roles`."""
    api_key: str = field(repr=False)
    """The key for `base_url`. It works only for this episode."""
    _base_url: str | None

    @property
    def base_url(self) -> str:
        """The gateway's address, which OpenAI's and Anthropic's clients both take as it is."""
        if self._base_url is None:
            raise FatalError(NEEDS_ASYNCIO)
        return self._base_url

    @property
    def sandbox(self) -> "Sandbox":
        """The episode's sandbox. Reading it is an error if the environment has none."""
        from actors.sandboxes.opening import current_sandbox

        return current_sandbox()


def context_for(
    messages: Sequence[Message], tools: Sequence[Any], session: Session, base_url: str | None
) -> AgentContext:
    """The agent gets copies, which it may change."""
    copies = copy_json([*messages]), copy_json([*tools])
    return AgentContext(as_prompt(messages), *copies, _DirectModel(session), session.secret, base_url)


class _DirectModel:
    """`context.model`. A plain function calls it from an event loop of its own, on another thread."""

    def __init__(self, session: Session) -> None:
        self._session, self._loop = session, anyio.lowlevel.current_token()
        self.settings = getattr(session.models[POLICY], "settings", {})

    async def complete(self, messages: Sequence[Message], **params: Any) -> Reply:
        call = functools.partial(self._session.complete, list(messages), params)
        if self._session.context.resources.on_runtime_thread:
            return await call()
        return await run_in_thread(lambda: anyio.from_thread.run(call, token=self._loop))
