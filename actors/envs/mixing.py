"""`mix`: several environments as one."""

import math
from collections.abc import AsyncIterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from actors.hooks.calling import call_hook
from actors.hooks.wrapper import InnerPolicy, Wrapper, describe
from actors.runs.settings import describe_prompt
from protocol.errors import ConfigError
from protocol.interfaces import Decision, EnvFactory, Environment, Score, Scorer, Tasks, Turn, ValidatedTasks
from protocol.mixes import MIX, MixedTasks, part_name, part_of
from protocol.records import Episode, Task

Parts = Mapping[str, Environment]


def mix(parts: Mapping[str, tuple[Environment | EnvFactory, float]]) -> Environment:
    """Joins environments into one. Each keeps its own tasks, prompt, scorers and sandbox.

    A feed draws from each in proportion to its weight, for ever. Any other run plays each task once, in
    that order, so its mean is over tasks and is not weighted. A task's id becomes `NAME/ID`, and its metadata
    gains `mix`, which holds the name.

    Args:
        parts: An `(environment, weight)` pair for each name. A weight of 0 leaves that one out.

    Raises:
        ConfigError: A part is not such a pair, has no tasks or is itself a mix, a name holds `/`, or no
            weight is above 0.

    Example:
        ```python
        from actors import load_environment, mix

        sokoban, neon = await load_environment("sokoban"), await load_environment("neon")
        both = mix({"boxes": (sokoban, 3), "city": (neon, 1)})
        ```
    """
    weighted = {name: _checked(name, part) for name, part in parts.items()}
    weighted = {name: part for name, part in weighted.items() if part[1]}
    if not weighted:
        raise ConfigError("a mix needs a part whose weight is above 0")
    envs = {name: env for name, (env, _) in weighted.items()}
    first, *others = envs.values()
    shared = [name for name in first.baselines if all(name in env.baselines for env in others)]
    return Environment(
        factory=_Factory(envs),
        tasks=_Tasks(weighted),
        scorer=_Scorer(envs) if any(env.scorer for env in envs.values()) else None,
        group_scorer=_GroupScorer(envs) if any(env.group_scorer for env in envs.values()) else None,
        baselines={name: _Baseline(envs, name) for name in shared},
        name=MIX,
        args={name: _described(env, weight) for name, (env, weight) in weighted.items()},
        parts=envs,
    )


def _checked(name: str, part: Any) -> tuple[Environment, float]:
    if not isinstance(name, str) or not name or "/" in name:
        raise ConfigError(f"a part of a mix is named by text without a slash, not {name!r:.80}")
    if not (
        isinstance(part, tuple) and len(part) == 2 and (callable(part[0]) or isinstance(part[0], Environment))
    ):
        raise ConfigError(f"the mix's part {name!r} must be (environment, weight), not {part!r:.80}")
    env, weight = Environment.of(part[0]), part[1]
    if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise ConfigError(f"the weight of {name!r} must be a number from 0 up, not {weight!r:.80}")
    if env.tasks is None:
        raise ConfigError(f"the mix's part {name!r} brings no tasks; use Environment(factory=..., tasks=...)")
    if env.parts:
        raise ConfigError(f"the mix's part {name!r} is itself a mix; list its parts beside the others")
    return env, weight


def _described(env: Environment, weight: float) -> dict[str, Any]:
    """What a resume must find unchanged."""
    own = {"env": env.name or describe(env.factory), "args": env.args, "commit": env.commit}
    return own | {"prompt_digest": describe_prompt(env.prompt), "weight": weight}


class _Tasks(MixedTasks):
    def of_part(self, name: str) -> "_NamedTasks":
        return _NamedTasks(name, self.parts[name][0].tasks or ())

    async def validate_tasks(self, most: int | None, scorer: Scorer | None) -> int:
        for env, _ in self.parts.values():
            if isinstance(env.tasks, ValidatedTasks):
                await env.tasks.validate_tasks(most or env.default_tasks, env.scorer)
        count = 0
        async for _ in self:
            if (count := count + 1) == most:
                break
        return count

    def __aiter__(self) -> "_InTurn":
        return _InTurn(self)


class _InTurn:
    """The iterators here are classes, as a run leaves its tasks' iterator unclosed."""

    def __init__(self, tasks: _Tasks) -> None:
        self._sources = {name: aiter(tasks.of_part(name)) for name in tasks.parts}
        self._left = {name: env.default_tasks or math.inf for name, (env, _) in tasks.parts.items()}
        self._ended: set[str] = set()
        self._order = tasks.order(self._ended)

    def __aiter__(self) -> "_InTurn":
        return self

    async def __anext__(self) -> Task:
        for name in self._order:
            self._left[name] -= 1
            if self._left[name] >= 0 and (task := await anext(self._sources[name], None)) is not None:
                return task
            self._ended.add(name)
        raise StopAsyncIteration


class _NamedTasks:
    def __init__(self, name: str, tasks: Tasks) -> None:
        self._name, self._tasks = name, tasks
        self._source: Any = None

    def __aiter__(self) -> "_NamedTasks":
        started, tasks = _NamedTasks(self._name, self._tasks), self._tasks
        started._source = aiter(tasks) if isinstance(tasks, AsyncIterable) else iter(tasks)
        return started

    async def __anext__(self) -> Task:
        is_async = isinstance(self._tasks, AsyncIterable)
        task = await anext(self._source, None) if is_async else next(self._source, None)
        if task is None:
            raise StopAsyncIteration
        if not isinstance(task, Task) or not isinstance(task.id, str):
            raise ConfigError(f"the mix's part {self._name!r} gave {task!r:.80}; it must give Task(id='...')")
        return replace(task, id=f"{self._name}/{task.id}", metadata={"mix": self._name, **task.metadata})


class _Factory(Wrapper):
    """A run goes straight to the part's own factory. This is for whatever else makes an environment."""

    def __init__(self, parts: Parts) -> None:
        super().__init__(*(env.factory for env in parts.values()))
        self._parts = {name: Environment(factory=env.factory) for name, env in parts.items()}

    def __call__(self, task: Task) -> Any:
        env, own = part_of(self._parts, task)
        return env.factory(own)


def _as_played(parts: Parts, episode: Episode) -> tuple[Environment, Episode]:
    env, task = part_of(parts, episode.task)
    return env, replace(episode, task=task, task_id=task.id)


class _Scorer(Wrapper):
    def __init__(self, parts: Parts) -> None:
        super().__init__(*filter(None, (env.scorer for env in parts.values())))
        self._parts = {
            name: Environment(factory=env.factory, scorer=env.scorer) for name, env in parts.items()
        }
        self.settings = {"parts": {name: describe(env.scorer) for name, env in parts.items()}}

    async def __call__(self, episode: Episode) -> Any:
        env, episode = _as_played(self._parts, episode)
        if env.scorer is not None:
            return await call_hook(env.scorer, episode)
        return Score(**episode.grade) if episode.grade else math.fsum(step.reward for step in episode.steps)


class _GroupScorer(Wrapper):
    def __init__(self, parts: Parts) -> None:
        super().__init__(*filter(None, (env.group_scorer for env in parts.values())))
        self._parts = {
            name: Environment(factory=env.factory, group_scorer=env.group_scorer)
            for name, env in parts.items()
        }
        self.settings = {"parts": {name: describe(env.group_scorer) for name, env in parts.items()}}

    async def __call__(self, episodes: Sequence[Episode]) -> Any:
        envs, own = zip(*(_as_played(self._parts, episode) for episode in episodes), strict=True)
        if envs[0].group_scorer is None:
            return [episode.reward for episode in episodes]
        return await call_hook(envs[0].group_scorer, own)


class _Baseline(Wrapper):
    """Each part's own policy of one name."""

    def __init__(self, parts: Parts, name: str) -> None:
        super().__init__(*(env.baselines[name] for env in parts.values()))
        self._policies = {part: InnerPolicy(env.baselines[name]) for part, env in parts.items()}

    async def __call__(self, turn: Turn) -> Decision:
        return await self._policies[part_name(turn.task_id)].decide(turn)
