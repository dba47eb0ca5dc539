"""Making an `Agent` from the flags."""

import os
from collections.abc import Callable, Sequence
from typing import Any

from actors.agents.agent import Agent
from actors.agents.presets import PRESETS
from actors.usercode.importing import import_reference, names_code
from protocol.errors import ConfigError
from protocol.interfaces import Model

AGENT_NAME = "agent"
"""The policy name that stands for --agent or --agent-command."""


def find_agent(reference: str) -> Any:
    """What --agent names: a preset, or a function or an `Agent` in a file or a module."""
    if reference.strip().lower() in PRESETS:
        return reference
    if not names_code(reference):
        raise ConfigError(
            f"--agent takes FILE.py:FUNCTION or a preset ({', '.join(PRESETS)}), not {reference!r:.80}; "
            "for any other program, use --agent-command"
        )
    module, found = import_reference(reference)
    agent = getattr(module, "agent", None) if found is None else found
    if not callable(agent) or isinstance(agent, type):
        raise ConfigError(
            f"{reference} names no agent; write FILE.py:FUNCTION for a function that takes a context, "
            "or run a script with --agent-command 'python FILE.py {prompt}'"
        )
    return agent


def make_agent(agent: Any, model: Model | None, **options: Any) -> Agent:
    """`options` are those of `Agent`. One that was made in the user's code keeps its own."""
    if isinstance(agent, Agent):
        if any(options.values()):
            raise ConfigError(
                "--agent names an Agent, which has its own settings; leave the other --agent- flags out"
            )
        return agent if model is None else agent.with_model(model)
    if model is None:
        raise ConfigError("an agent's calls go to the run's model; add --model NAME")
    return Agent(agent, model=model, **options)


def parse_variables(pairs: Sequence[str] | None) -> dict[str, str] | None:
    """--agent-env, in which a bare NAME passes on this process's value."""
    variables = {}
    for name, has_value, value in (pair.partition("=") for pair in pairs or ()):
        if not name or not (has_value or name in os.environ):
            raise ConfigError("--agent-env takes NAME=VALUE, or the NAME of a variable that is set")
        variables[name] = value if has_value else os.environ[name]
    return variables or None


def parse_roles(pairs: Sequence[str] | None, make_model: Callable[[str], Model]) -> dict[str, Model]:
    roles = {}
    for name, _, model in (pair.partition("=") for pair in pairs or ()):
        if not (name and model) or name in roles:
            raise ConfigError(
                "--agent-role takes NAME=MODEL, once for each model name that the agent asks for"
            )
        roles[name] = make_model(model)
    return roles
