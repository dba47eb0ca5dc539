"""The catalogue of what a request may name: environments, policies, agents and model providers.

The operator chooses all of them at start-up. A request picks by name, in any letter case, and can never give
a file, a module or a URL.
"""

import re
from collections.abc import AsyncIterable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import anyio

from actors.agents.agent import Agent, check_agent
from actors.envs.arguments import CliValue
from actors.envs.loading import DEFAULT_NUMBERED_TASKS, NumberedTasks, load_environment, names_data
from actors.envs.sokoban.generator import DIFFICULTIES
from actors.hooks.threads import run_in_thread
from actors.models.chat_model import ChatModel, request_url
from actors.models.endpoint import ALWAYS_PRESETS, PROVIDERS, split_preset
from actors.service.caps import Caps
from actors.service.errors import NotAllowed, ServiceError, quoted
from protocol.errors import ConfigError
from protocol.interfaces import EnvFactory, Environment, Model, Policy, Tasks
from protocol.json_data import as_text
from protocol.records import Task

SEEDED_TASKS = 10_000
"""How many of a stream's tasks a seed can select. A stream must be read in order, and may never end."""
_MAX_CACHED_VARIANTS = 64
_DEFAULT_MODELS = {"groq": "openai/gpt-oss-120b", "openai": "gpt-5.6-sol"}


def name_of(reference: str) -> str:
    """The name by which requests refer to a file or module: `maze` for `games/maze.py` or `games:Maze`."""
    last = Path(reference.strip()).absolute().name.rpartition(":")[2].removesuffix(".py")
    return re.sub(r"[^\w-]+", "-", last).casefold()


@dataclass(slots=True)
class _Variant:
    """An environment loaded with one choice of arguments, and its tasks once they have been read."""

    env: Environment
    tasks: Sequence[Task] | None = None


class ServedEnvironment:
    """One served environment: its fixed arguments, the values that a request may choose, and its tasks."""

    def __init__(
        self,
        name: str,
        source: str | Environment | EnvFactory,
        fixed: Mapping[str, Any],
        choices: Mapping[str, Collection[Any]],
        max_steps: int,
    ) -> None:
        if not isinstance(source, str) and (fixed or choices):
            raise ConfigError(f"{name} is already loaded; to give it arguments, name its file or module")
        if isinstance(source, str) and "image_folder" in {*fixed, *choices} and names_data(source.strip()):
            raise ConfigError(
                f"a served data file's images must be in its folder; move them, and drop {name}.image_folder"
            )
        self.name = name
        self.is_sokoban = isinstance(source, str) and source.strip().lower() == "sokoban"
        self.choices = {**(_sokoban_choices(fixed, max_steps) if self.is_sokoban else {}), **choices}
        self._source = source
        self._fixed = fixed
        self._variants: dict[str, _Variant] = {}
        self._loading = anyio.Lock()

    def validate_args(self, requested: Mapping[str, Any]) -> dict[str, Any]:
        """Checks a request's arguments against the allowed values, or raises NotAllowed.

        It returns the operator's own copy of each value, so nothing that a caller wrote reaches a loader.
        """
        return {name: self._choose(name, requested[name]) for name in sorted(requested)}

    def describe_choices(self) -> dict[str, Any]:
        return {name: _describe_values(values) for name, values in self.choices.items()}

    async def load(self, requested: Mapping[str, Any]) -> Environment:
        return (await self._variant(requested)).env

    async def tasks(self, requested: Mapping[str, Any]) -> Sequence[Task]:
        variant = await self._variant(requested)
        if variant.tasks is None:
            async with self._loading:
                variant.tasks = variant.tasks or await _as_sequence(variant.env.tasks or ())
        if not variant.tasks:
            raise NotAllowed(f"{self.name} has no tasks")
        return variant.tasks

    async def task(self, requested: Mapping[str, Any], seed: int) -> Task:
        """The task at index `seed`, wrapping round. A task without its own seed gets this one."""
        tasks = await self.tasks(requested)
        task = tasks[seed % len(tasks)]
        # Gymnasium and NumPy refuse a seed below 0.
        return task if task.seed is not None else replace(task, seed=seed % 2**63)

    def _choose(self, name: str, value: Any) -> Any:
        if name not in self.choices and name in self._fixed and _is_same_value(self._fixed[name], value):
            return self._fixed[name]
        if (values := self.choices.get(name)) is None:
            settable = ", ".join(self.choices) or "none"
            raise NotAllowed(f"a request may not set {quoted(name)} of {self.name}; it may set: {settable}")
        if isinstance(values, range):
            if type(value) is int and value in values:
                return value
            raise NotAllowed(f"{name} must be a whole number from {values[0]:,} to {values[-1]:,}")
        for known in values:
            if _is_same_value(known, value):
                return known
        raise NotAllowed(f"{name} must be one of {', '.join(map(as_text, values))}")

    async def _variant(self, requested: Mapping[str, Any]) -> _Variant:
        chosen = self.validate_args(requested)
        if (key := repr(chosen)) not in self._variants:
            async with self._loading:
                if key not in self._variants:
                    self._variants[key] = _Variant(await self._load(chosen))
                    if len(self._variants) > _MAX_CACHED_VARIANTS:
                        del self._variants[next(iter(self._variants))]
        return self._variants[key]

    async def _load(self, chosen: Mapping[str, Any]) -> Environment:
        if isinstance(self._source, str):
            return await load_environment(self._source, {**self._fixed, **chosen})
        env = Environment.of(self._source)
        if env.tasks is None:
            env = replace(env, tasks=NumberedTasks(), default_tasks=DEFAULT_NUMBERED_TASKS)
        return replace(env, name=env.name or self.name)


def _describe_values(values: Collection[Any]) -> Any:
    if isinstance(values, range):
        return {"from": values[0], "to": values[-1]}
    return [value.guess() if isinstance(value, CliValue) else value for value in values]


def _is_same_value(known: Any, value: Any) -> bool:
    spellings = [known, known.guess()] if isinstance(known, CliValue) else [known]
    return as_text(value) in map(as_text, spellings)


def _sokoban_choices(fixed: Mapping[str, Any], max_steps: int) -> dict[str, Collection[Any]]:
    choices: dict[str, Collection[Any]] = {"max_steps": range(1, max_steps + 1)}
    if "levels" not in fixed:
        choices["difficulty"] = [difficulty.name for difficulty in DIFFICULTIES]
    return {name: values for name, values in choices.items() if name not in fixed}


async def _as_sequence(tasks: Tasks) -> Sequence[Task]:
    """Makes tasks indexable, reading at most `SEEDED_TASKS` from a stream."""
    if isinstance(tasks, Sequence):
        return tasks
    if not isinstance(tasks, AsyncIterable):
        return await run_in_thread(lambda: list(islice(tasks, SEEDED_TASKS)))
    collected = []
    async for task in tasks:
        collected.append(task)
        if len(collected) == SEEDED_TASKS:
            break
    return collected


class Provider:
    """A model endpoint that the operator configured. Requests may use any model, unless `models` is set."""

    def __init__(
        self, name: str, setting: str | Mapping[str, Any] | None, models: Collection[str] | None
    ) -> None:
        self.name = name
        self.models = None if models is None else list(models)
        self.default_model = self.models[0] if self.models else _DEFAULT_MODELS.get(name)
        self._keywords: dict[str, Any] = (
            dict(setting) if isinstance(setting, Mapping) else {"base_url": setting}
        )
        has_address = bool(self._keywords.get("base_url"))
        self._is_preset = name in (ALWAYS_PRESETS if has_address else PROVIDERS)
        if not (self._is_preset or has_address):
            raise ConfigError(f"say where the provider {name!r} is served, as in --provider {name}=URL")
        # Requests share one model per name: it counts its calls, and remembers what its endpoint rejects.
        self._shared_model = lru_cache(maxsize=128)(self._make_model)
        # Build a model now, so that a missing API key fails at start-up.
        self.url = request_url(self._make_model("any"))

    def model_name(self, requested: str | None) -> str:
        """The requested or default model's name. Raises NotAllowed if it may not be used."""
        name = (requested or "").strip() or self.default_model
        if name is None:
            raise NotAllowed(f"the provider {self.name!r} has no default model; name one as `model`")
        if self.models is not None and name not in self.models:
            raise NotAllowed(f"the provider {self.name!r} offers only {', '.join(self.models)}")
        # A prefix such as `openai:` would make the client send that provider's API key to this endpoint.
        if not self._is_preset and split_preset(name, self.url)[0] is not None:
            raise NotAllowed("a model's name cannot choose its provider; give that as `provider`")
        return name

    def model(self, requested: str | None, **params: float | None) -> ChatModel:
        given = {name: value for name, value in params.items() if value is not None}
        return self._shared_model(self.model_name(requested)).with_params(given)

    def _make_model(self, model: str) -> ChatModel:
        return ChatModel(f"{self.name}:{model}" if self._is_preset else model, **self._keywords)


class Catalogue:
    """Validates the operator's settings, and looks up the names in a request."""

    def __init__(
        self,
        envs: Sequence[str] | Mapping[str, str | Environment | EnvFactory],
        args: Mapping[str, Mapping[str, Any]],
        allow: Mapping[str, Mapping[str, Collection[Any]]],
        policies: Mapping[str, Policy],
        providers: Mapping[str, str | Mapping[str, Any] | None],
        caps: Caps,
        agents: Mapping[str, Any] | None = None,
    ) -> None:
        envs = [envs] if isinstance(envs, str) else envs
        named = _normalize_keys(envs) if isinstance(envs, Mapping) else {name_of(each): each for each in envs}
        if not envs or len(named) < len(envs):
            raise ConfigError("serve at least one environment, and no two of the same name")
        args, allow, providers = _normalize_keys(args), _normalize_keys(allow), _normalize_keys(providers)
        if unknown := (args.keys() - named.keys()) | (allow.keys() - named.keys() - providers.keys()):
            raise ConfigError(
                f"{min(unknown)!r} is given arguments, but {', '.join(named)} is what is served"
            )
        for owner, choices in allow.items():
            for name, values in choices.items():
                if isinstance(values, str) or not values:
                    raise ConfigError(f"list the values that a request may choose for {owner}.{name}")
                if owner not in named and name != "model":
                    raise ConfigError(f"of a provider only `model` can be restricted, not {owner}.{name}")
        self.environments = {
            name: ServedEnvironment(name, source, args.get(name, {}), allow.get(name, {}), caps.steps)
            for name, source in named.items()
        }
        self.policies: dict[str, Policy] = _normalize_keys(policies)
        self.agents = _normalize_keys(agents or {})
        self.providers = {
            name: Provider(name, setting, allow.get(name, {}).get("model"))
            for name, setting in providers.items()
        }

    async def load(self) -> None:
        """Loads each environment now, so that a bad setting, such as a misspelt argument, fails start-up."""
        for agent in self.agents.values():
            await run_in_thread(check_agent, agent)
        for served in self.environments.values():
            await served.load({})
            for name, values in served.choices.items():
                await served.load({name: next(iter(values))})

    def environment(self, name: str | None) -> ServedEnvironment:
        """The environment called `name`, or by default the first."""
        name = name or next(iter(self.environments))
        if (served := self.environments.get(_normalize(name))) is None:
            raise NotAllowed(
                f"there is no environment {quoted(name)} here; choose {', '.join(self.environments)}"
            )
        return served

    def policies_of(self, env: Environment) -> dict[str, Policy]:
        return _normalize_keys(env.baselines) | self.policies

    def policy(self, env: Environment, name: str) -> Policy:
        policies = self.policies_of(env)
        if (policy := policies.get(_normalize(name))) is None:
            raise NotAllowed(
                f"there is no policy {quoted(name)} here; "
                f"the policies are: {', '.join(policies) or 'none'}; "
                f"the providers are: {', '.join(self.providers) or 'none'}"
            )
        return policy

    def agent(self, name: str, model: Model | None) -> Agent:
        if (agent := self.agents.get(_normalize(name))) is None:
            raise NotAllowed(
                f"there is no agent {quoted(name)} here; the agents are: {', '.join(self.agents) or 'none'}"
            )
        if isinstance(agent, Agent):
            return agent if model is None else agent.with_model(model)
        if model is None:
            raise NotAllowed(f"the agent {quoted(name)} has no model of its own; give a `model`")
        return Agent(agent, model=model)

    def is_provider(self, name: str) -> bool:
        """Whether `name` is a configured provider, or a built-in one even if it is not configured."""
        return _normalize(name) in self.providers or _normalize(name) in PROVIDERS

    def provider(self, name: str) -> Provider:
        if provider := self.providers.get(name := _normalize(name)):
            return provider
        if preset := PROVIDERS.get(name):
            remedy = f"start the service with --provider {name}"
            remedy = f"set {preset.key_variable} and {remedy}" if preset.key_variable else remedy
            raise ServiceError(503, f"{name} is not set up here; {remedy}")
        available = ", ".join(self.providers) or "none"
        raise NotAllowed(f"there is no provider {quoted(name)} here; the providers are: {available}")


def _normalize(name: str) -> str:
    return name.strip().casefold()


def _normalize_keys(named: Mapping[str, Any]) -> dict[str, Any]:
    return {_normalize(name): value for name, value in named.items()}
