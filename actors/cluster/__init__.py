"""More cores or machines: each worker has a runtime and plays whole groups, and the driver records."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from actors.engine.limits import require_count

if TYPE_CHECKING:
    from actors.engine.crew import Crew
    from actors.engine.venue import Settle, Venue


@dataclass(frozen=True, slots=True)
class Workers:
    """`count` processes on this machine or, given a `ray` address, actors on that Ray cluster."""

    count: int
    ray: str | None = None

    def __post_init__(self) -> None:
        require_count("the number of workers (--workers)", self.count, least=1)

    def _venue(self, crew: "Crew", settle: "Settle") -> "Venue":
        from actors.cluster.driver import Driver
        from actors.cluster.links import Processes, RayActors

        return Driver(crew, settle, self.count, Processes() if self.ray is None else RayActors(self.ray))
