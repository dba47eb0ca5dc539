"""All that a request may name: environments, policies and model endpoints. Names ignore letter case."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from actors.models.endpoint import PROVIDERS
from actors.service.caps import Caps
from actors.service.offers import Offer
from actors.service.providers import Provider
from actors.service.refusals import NotAllowed, Refusal, quoted
from protocol.errors import ConfigError
from protocol.interfaces import EnvFactory, Environment, Policy


def name_of(reference: str) -> str:
    """What requests call a file or a module: `games/maze.py` is `maze`, and `games:Maze` is too."""
    last = Path(reference.strip()).absolute().name.rpartition(":")[2].removesuffix(".py")
    return re.sub(r"[^\w-]+", "-", last).casefold()


class Catalogue:
    def __init__(
        self,
        envs: Sequence[str] | Mapping[str, str | Environment | EnvFactory],
        args: Mapping[str, Mapping[str, Any]],
        allow: Mapping[str, Mapping[str, Collection[Any]]],
        policies: Mapping[str, Policy],
        providers: Mapping[str, str | Mapping[str, Any] | None],
        caps: Caps,
    ) -> None:
        envs = [envs] if isinstance(envs, str) else envs
        named = _folded(envs) if isinstance(envs, Mapping) else {name_of(each): each for each in envs}
        if not envs or len(named) < len(envs):
            raise ConfigError("serve at least one environment, and no two of the same name")
        args, allow, providers = _folded(args), _folded(allow), _folded(providers)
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
        self.offers = {
            name: Offer(name, source, args.get(name, {}), allow.get(name, {}), caps.steps)
            for name, source in named.items()
        }
        self.policies: dict[str, Policy] = _folded(policies)
        self.providers = {
            name: Provider(name, setting, allow.get(name, {}).get("model"))
            for name, setting in providers.items()
        }

    async def load(self) -> None:
        """Raises ConfigError now for what would fail every request, a misspelt argument included."""
        for offer in self.offers.values():
            await offer.load({})
            for name, values in offer.choices.items():
                await offer.load({name: next(iter(values))})

    def offer(self, name: str | None) -> Offer:
        """By default the first."""
        name = name or next(iter(self.offers))
        if (offer := self.offers.get(_fold(name))) is None:
            raise NotAllowed(f"there is no environment {quoted(name)} here; choose {', '.join(self.offers)}")
        return offer

    def policies_of(self, env: Environment) -> dict[str, Policy]:
        return _folded(env.baselines) | self.policies

    def policy(self, env: Environment, name: str) -> Policy:
        policies = self.policies_of(env)
        if (policy := policies.get(_fold(name))) is None:
            raise NotAllowed(
                f"nothing called {quoted(name)} plays here; "
                f"the policies are: {', '.join(policies) or 'none'}; "
                f"the providers are: {', '.join(self.providers) or 'none'}"
            )
        return policy

    def is_provider(self, name: str) -> bool:
        return _fold(name) in self.providers or _fold(name) in PROVIDERS

    def provider(self, name: str) -> Provider:
        if provider := self.providers.get(name := _fold(name)):
            return provider
        if preset := PROVIDERS.get(name):
            remedy = f"set {preset.key_variable} and start the service with --provider {name}"
            raise Refusal(503, f"{name} is not set up here; {remedy}")
        offered = ", ".join(self.providers) or "none"
        raise NotAllowed(f"there is no provider {quoted(name)} here; the providers are: {offered}")


def _fold(name: str) -> str:
    return name.strip().casefold()


def _folded(named: Mapping[str, Any]) -> dict[str, Any]:
    return {_fold(name): value for name, value in named.items()}
