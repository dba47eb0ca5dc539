"""Choosing which of a model's endpoints gets a request."""

import copy
import itertools
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from actors.models.endpoint import Endpoint
from actors.models.limiter import EndpointLimiter
from actors.models.transport import Route
from protocol.context import EpisodeContext
from protocol.logs import log

CANDIDATES = 17  # A prime, so that the windows shift from one round of a fleet to the next.
FIRST_COOLDOWN = 1.0
LONGEST_COOLDOWN = 30.0
_FAILURES_IN_A_ROW = 3
_SPARE_REQUESTS = 4  # Loads this small differ by chance, which is no reason to give up a cache.


@dataclass(slots=True, eq=False)
class Replica:
    """One endpoint, with its load and its health."""

    endpoint: Endpoint
    route: Route
    limiter: EndpointLimiter
    failures: int = 0
    cooldown: float = 0.0
    """While it is down, the seconds between probes."""
    probe_at: float = 0.0
    last_chosen: int = 0

    def route_to(self, path: str) -> Route:
        """The route to a `path` from the server's root, which is its base URL less `/v1`."""
        route, url = copy.copy(self.route), self.route.url
        root = urlsplit(self.endpoint.base_url).path.removesuffix("/v1")
        route.url = url.with_path(root + path, encoded=True).with_query(url.query)
        return route


class Router:
    """For two or more endpoints. An episode's endpoint is kept in its context, and ends with it."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._replicas = replicas
        self._in_turn = itertools.cycle(replicas)
        self._choices = itertools.count(1)

    def choose(self, context: EpisodeContext | None, failed: Collection[Replica], now: float) -> Replica:
        """`failed` are the endpoints that have failed this call."""
        pinned: Replica | None = context.model_state.get(self) if context is not None else None
        up = []
        for replica in self._replicas if failed else self._candidates(pinned):
            if not replica.cooldown:
                up.append(replica)
            elif not failed and replica.probe_at <= now:
                replica.cooldown = min(2 * replica.cooldown, LONGEST_COOLDOWN)
                replica.probe_at = now + replica.cooldown
                return replica
        # With all of them down, a call keeps trying as it would a lone endpoint.
        usable = up or [replica for replica in self._replicas if not replica.cooldown] or self._replicas
        if failed:
            usable = [replica for replica in usable if replica not in failed] or usable
        best = min(usable, key=_load)
        if pinned is not None and pinned in usable and not _is_far_busier(pinned.limiter, best.limiter):
            return pinned
        best.last_chosen = next(self._choices)
        return best

    def _candidates(self, pinned: Replica | None) -> Sequence[Replica]:
        """In a large fleet, the next few in turn: weighing a thousand would cost more than the call."""
        if len(self._replicas) <= CANDIDATES:
            return self._replicas
        few = list(itertools.islice(self._in_turn, CANDIDATES))
        return few if pinned is None else [*few, pinned]

    def has_another(self, failed: Collection[Replica]) -> bool:
        """Whether `choose` would give one that this call has not tried."""
        up = [replica for replica in self._replicas if not replica.cooldown]
        return any(replica not in failed for replica in up or self._replicas)

    def answered(self, replica: Replica, context: EpisodeContext | None) -> None:
        if replica.cooldown:
            log(logging.INFO, "endpoint_up", endpoint=replica.endpoint.base_url)
        replica.failures, replica.cooldown = 0, 0.0
        if context is not None:
            context.model_state[self] = replica

    def failed(self, replica: Replica, cause: str, now: float) -> None:
        replica.failures += 1
        if not replica.cooldown and replica.failures >= _FAILURES_IN_A_ROW:
            replica.cooldown, replica.probe_at = FIRST_COOLDOWN, now + FIRST_COOLDOWN
            log(logging.WARNING, "endpoint_down", endpoint=replica.endpoint.base_url, error=cause)
            replica.limiter.reject_waiters()


def _load(replica: Replica) -> tuple[float, int, int]:
    return replica.limiter.backlog, replica.limiter.in_flight, replica.last_chosen


def _is_far_busier(pinned: EndpointLimiter, other: EndpointLimiter) -> bool:
    if other.backlog:
        return pinned.backlog > 2 * other.backlog + 1
    return pinned.backlog > 1 or pinned.in_flight > 2 * other.in_flight + _SPARE_REQUESTS
