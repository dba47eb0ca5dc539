"""The catalogue and the caps, as the viewer's live play sees them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

from actors.policies.chat import ChatPolicy
from actors.service.parts import Parts
from actors.service.refusals import NotAllowed, quoted
from actors.viewer.live import Setup
from actors.viewer.person import PERSON
from protocol.interfaces import Environment, Picture, Policy

Players = Callable[[Environment], Mapping[str, Policy]]
_LISTED_TASKS = 100


class OfferedGames:
    """`players` says who may play an environment. By default they are the catalogue's policies and models."""

    def __init__(self, parts: Parts, players: Players | None = None) -> None:
        self.runtime = parts.runtime
        self._parts = parts
        self._players = players or self._catalogued

    async def pictures(self) -> dict[str, Picture | None]:
        loaded = [await offer.load({}) for offer in self._parts.catalogue.offers.values()]
        return {env.name: env.picture for env in loaded}

    async def menu(self, game: str | None, args: Mapping[str, Any]) -> dict[str, Any]:
        offer = self._parts.catalogue.offer(game)
        return {
            "games": list(self._parts.catalogue.offers),
            "game": offer.name,
            "choices": offer.shown_choices(),
            "tasks": [task.id for task in islice(await offer.tasks(args), _LISTED_TASKS)],
            "policies": [name for name in self._players(await offer.load(args)) if name != PERSON],
        }

    async def set_up(self, game: str, args: Mapping[str, Any], task: int, lanes: list[str]) -> Setup:
        offer, caps = self._parts.catalogue.offer(game), self._parts.caps
        env = await offer.load(args)
        players: dict[str, Policy | None] = {**self._players(env), PERSON: None}
        for name in lanes:
            if name not in players:
                raise NotAllowed(f"nothing called {quoted(name)} plays here; choose {', '.join(players)}")
            if lanes.count(name) > 1:
                raise NotAllowed(f"{name} has two lanes; keep one")
        chosen = {name: players[name] for name in lanes}
        # Its seed is left to the engine, so that a task is the same here as in a run.
        tasks = await offer.tasks(args)
        return Setup(env, tasks[task % len(tasks)], chosen, caps.steps, caps.idle_seconds)

    @contextmanager
    def room(self, lanes: int) -> Iterator[None]:
        """A match counts as a run, and each of its lanes as an open environment."""
        with self._parts.runs.places.held(), ExitStack() as places:
            for _ in range(lanes):
                places.enter_context(self._parts.sessions.places.held())
            yield

    def _catalogued(self, env: Environment) -> dict[str, Policy]:
        players = self._parts.catalogue.policies_of(env)
        for provider in self._parts.catalogue.providers.values():
            default = [provider.default_model] if provider.default_model else []
            for name in provider.models or default:
                model, title = provider.model(name), f"{provider.name}:{name}"
                players[title] = ChatPolicy(model)
                players |= {f"{way} with {title}": make(model) for way, make in env.model_policies.items()}
        return players
