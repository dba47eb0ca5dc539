"""A tool environment on an MCP server's tools, as `mcp:COMMAND` or `mcp:URL`."""

import base64
import functools
import logging
import os
import re
from contextlib import aclosing, suppress
from dataclasses import replace
from typing import Any

import anyio

from actors.envs import datasets
from actors.envs.adapters.mcp_connection import CONNECT_SECONDS, Connection, Connections, Server, ServerLost
from actors.envs.tools.env import Toolbox, ToolChat, tool_environment
from actors.envs.tools.tool import Tool
from actors.hooks.threads import run_in_thread
from protocol.chat import Message
from protocol.context import current_episode
from protocol.errors import ConfigError, ContractError, InvalidAction
from protocol.images import image_part
from protocol.interfaces import Environment, Step
from protocol.json_data import as_text
from protocol.logs import LOADING_LOG, log
from protocol.records import Task

MAX_PAGES = 100
"""The most pages of a server's tool list that are read."""

_COMBINERS = ("anyOf", "oneOf", "allOf")


async def load_environment(
    address: str,
    /,
    *,
    tasks: Any,
    tools: list[str] | str | None = None,
    env: list[str] | str | None = None,
    api_key_env: str | None = None,
    per_episode: bool = False,
    system: str | None = None,
    max_turns: int = 20,
    timeout: float = 60.0,  # noqa: ASYNC109 - it is for one call of a tool.
    max_output: int = 16_000,
    parallel: bool = True,
    replayable: bool = False,
    input_column: str | None = None,
    target_column: str | None = None,
    id_column: str | None = None,
    image_column: str | list[str] | None = None,
    template: str | None = None,
    encoding: str | None = None,
) -> Environment:
    """Connects once, to list the server's tools. `tasks` is a data file's path, or the tasks themselves.

    `system` defaults to the server's instructions. An empty one leaves them out.
    """
    server = Server(address, _parse_names(env), api_key_env)
    if isinstance(tasks, str | os.PathLike):
        read = functools.partial(
            datasets.load_environment,
            os.fspath(tasks),
            input_column=input_column,
            target_column=target_column,
            id_column=id_column,
            image_column=image_column,
            template=template,
            encoding=encoding,
        )
        tasks = (await run_in_thread(read)).tasks
    listed, instructions = await _tools_and_instructions(server)
    offered = _select_tools(listed, _parse_names(tools))
    for tool in offered:
        _warn_of_schema(tool)
    chat = tool_environment(
        map(_as_tool, offered),
        tasks=tasks,
        system=instructions if system is None else system,
        max_turns=max_turns,
        timeout=timeout,
        max_output=max_output,
        parallel=parallel,
        replayable=replayable,
    )
    factory = functools.partial(start_chat, toolbox=chat.factory, server=server, per_episode=per_episode)
    return replace(chat, factory=factory, name=f"mcp:{server}")


async def start_chat(task: Task, *, toolbox: Any, server: Server, per_episode: bool) -> "McpChat":
    """The factory. Episodes share the runtime's connection where they can, unless `per_episode` is set."""
    context = current_episode.get()
    if per_episode or context is None or not context.resources.on_runtime_thread:
        return McpChat(toolbox, task, Connection(server), owns_connection=True)
    return McpChat(toolbox, task, await context.resources.get(Connections).get(server), owns_connection=False)


class McpChat(ToolChat):
    """A tool episode whose tools are called over an MCP connection."""

    def __init__(
        self, toolbox: Toolbox, task: Task, connection: Connection, *, owns_connection: bool
    ) -> None:
        tools = {
            name: replace(tool, call=functools.partial(tool.call, connection=connection))  # type: ignore[call-arg]
            for name, tool in toolbox.tools.items()
        }
        super().__init__(replace(toolbox, tools=tools), task)
        self._connection, self._owns_connection = connection, owns_connection

    async def reset(self) -> list[Message]:
        await self._connection.wait_connected()  # Connect before any model call, outside a tool's deadline.
        return await super().reset()

    async def step(self, reply: Message | str) -> Step[list[Message]]:
        step = await super().step(reply)
        if (
            step.info.get("tool_errors") and self._connection.lost_reason
        ):  # Not the model's fault: fail the episode.
            raise ServerLost(self._connection.lost_reason)
        return step

    async def close(self) -> None:
        if self._owns_connection:
            await self._connection.aclose()


async def _tools_and_instructions(server: Server) -> tuple[list[Any], str | None]:
    async def every_page(client: Any) -> tuple[list[Any], str | None]:
        tools, cursor = [], None
        with anyio.move_on_after(CONNECT_SECONDS):
            for _ in range(MAX_PAGES):
                page = await client.list_tools(cursor=cursor)
                tools += page.tools
                if not (cursor := page.next_cursor):
                    return tools, client.instructions
        raise ConfigError(f"{server} did not list its tools in {MAX_PAGES} pages and {CONNECT_SECONDS:g} s")

    try:
        async with aclosing(Connection(server)) as connection:
            tools, instructions = await connection.request(every_page)
            return tools, instructions
    except ServerLost as error:
        needs = "any token (-a api_key_env=NAME)" if server.is_remote else "its variables (-a env=PATH,HOME)"
        raise ConfigError(f"{error}; check what follows mcp:, and {needs}") from None


def _select_tools(listed: list[Any], names: tuple[str, ...]) -> list[Any]:
    known = [tool.name for tool in listed]
    if unknown := set(names).difference(known):
        raise ConfigError(f"the server has no tool called {min(unknown)!r}; it has {', '.join(known)}")
    return [tool for tool in listed if not names or tool.name in names]


def _warn_of_schema(listed: Any) -> None:
    """It is only a warning, because other APIs take such a schema."""
    if keyword := next((each for each in _COMBINERS if each in listed.input_schema), None):
        problem = (
            f"its schema has {keyword} at the top level, which OpenAI's chat completions API refuses; "
            "if you use that API, name the other tools with -a tools=NAMES"
        )
        log(logging.WARNING, "tool_schema", logger=LOADING_LOG, tool=listed.name, problem=problem)


def _as_tool(listed: Any) -> Tool:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", listed.name)[:64]  # MCP allows names that model servers refuse.
    call = functools.partial(_call_tool, listed.name)
    return Tool(name=name, description=listed.description or "", parameters=listed.input_schema, call=call)


async def _call_tool(name: str, arguments: dict[str, Any], *, connection: Connection) -> str | list[Any]:
    result = await connection.request(lambda client: client.call_tool(name, arguments))
    text = "\n".join(map(_part_as_text, result.content))
    if not text and result.structured_content is not None:
        text = as_text(result.structured_content)
    if result.is_error:
        raise InvalidAction(text or "the tool failed")
    if any(images := [*map(_part_as_image, result.content)]):
        return [image or _part_as_text(part) for part, image in zip(result.content, images, strict=True)]
    return text


def _part_as_image(part: Any) -> dict[str, Any] | None:
    """None for an image that is too large or of another kind, too. The model is told that it is left out."""
    encoded = part.data if part.type == "image" else getattr(getattr(part, "resource", None), "blob", None)
    with suppress(ContractError, ValueError):
        return image_part(base64.b64decode(encoded)) if encoded else None
    return None


def _part_as_text(part: Any) -> str:
    text = getattr(getattr(part, "resource", part), "text", None)
    return str(getattr(part, "uri", f"[{part.type} left out]") if text is None else text)


def _parse_names(given: list[str] | str | None) -> tuple[str, ...]:
    return tuple(re.findall(r'[^\s,\[\]"]+', given) if isinstance(given, str) else given or ())
