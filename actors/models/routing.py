"""Which of a model's endpoints gets a request."""

import itertools
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from actors.models.endpoint import Endpoint
from actors.models.gate import Gate
from actors.models.transport import Route
from protocol.logs import log
from protocol.site import Site

CANDIDATES = 17  # A prime, so that the windows shift from one round of a fleet to the next.
FIRST_REST = 1.0
LONGEST_REST = 30.0
_FAILURES_IN_A_ROW = 3
_SPARE_REQUESTS = 4  # Loads this small differ by chance, which is no reason to give up a cache.


@dataclass(slots=True, eq=False)
class Replica:
    """One endpoint, with its load and its health."""

    endpoint: Endpoint
    route: Route
    gate: Gate
    failures: int = 0
    rest: float = 0.0
    """While it is down, the seconds between probes."""
    probe_at: float = 0.0
    last_chosen: int = 0


class Router:
    """For two or more endpoints. An episode's endpoint is noted on its site, so it goes with the episode."""

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._replicas = replicas
        self._in_turn = itertools.cycle(replicas)
        self._choices = itertools.count(1)

    def choose(self, site: Site | None, failed: Collection[Replica], now: float) -> Replica:
        """`failed` are those that this call has tried in vain."""
        home: Replica | None = site.endpoints.get(self) if site is not None else None
        up = []
        for replica in self._replicas if failed else self._candidates(home):
            if not replica.rest:
                up.append(replica)
            elif not failed and replica.probe_at <= now:
                replica.rest = min(2 * replica.rest, LONGEST_REST)
                replica.probe_at = now + replica.rest
                return replica
        # With all of them down, a call keeps trying as it would a lone endpoint.
        usable = up or [replica for replica in self._replicas if not replica.rest] or self._replicas
        if failed:
            usable = [replica for replica in usable if replica not in failed] or usable
        best = min(usable, key=_load)
        if home is not None and home in usable and not _is_far_busier(home.gate, best.gate):
            return home
        best.last_chosen = next(self._choices)
        return best

    def _candidates(self, home: Replica | None) -> Sequence[Replica]:
        """In a large fleet, the next few in turn: weighing a thousand would cost more than the call."""
        if len(self._replicas) <= CANDIDATES:
            return self._replicas
        few = list(itertools.islice(self._in_turn, CANDIDATES))
        return few if home is None else [*few, home]

    def has_another(self, failed: Collection[Replica]) -> bool:
        """Whether `choose` would give one that this call has not tried."""
        up = [replica for replica in self._replicas if not replica.rest]
        return any(replica not in failed for replica in up or self._replicas)

    def answered(self, replica: Replica, site: Site | None) -> None:
        if replica.rest:
            log(logging.INFO, "endpoint_up", endpoint=replica.endpoint.base_url)
        replica.failures, replica.rest = 0, 0.0
        if site is not None:
            site.endpoints[self] = replica

    def failed(self, replica: Replica, cause: str, now: float) -> None:
        replica.failures += 1
        if not replica.rest and replica.failures >= _FAILURES_IN_A_ROW:
            replica.rest, replica.probe_at = FIRST_REST, now + FIRST_REST
            log(logging.WARNING, "endpoint_down", endpoint=replica.endpoint.base_url, error=cause)
            replica.gate.turn_away_waiters()


def _load(replica: Replica) -> tuple[float, int, int]:
    return replica.gate.backlog, replica.gate.in_flight, replica.last_chosen


def _is_far_busier(home: Gate, other: Gate) -> bool:
    if other.backlog:
        return home.backlog > 2 * other.backlog + 1
    return home.backlog > 1 or home.in_flight > 2 * other.in_flight + _SPARE_REQUESTS
