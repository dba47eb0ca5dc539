"""What every group of routes works with."""

import os
from pathlib import Path

from actors.engine.runtime import Runtime
from actors.service.caps import Caps, Places
from actors.service.catalogue import Catalogue
from actors.service.keys import Keys
from actors.service.runs import RunManager
from actors.service.sessions import Sessions
from actors.service.sign_in import Tickets


class Parts:
    def __init__(
        self, runtime: Runtime, keys: Keys, catalogue: Catalogue, caps: Caps, runs: str | os.PathLike[str]
    ) -> None:
        self.is_open = False
        self.runtime = runtime
        self.keys = keys
        self.tickets = Tickets()
        self.catalogue = catalogue
        self.caps = caps
        self.requests = Places("requests", caps.requests)
        self.rollouts = Places("rollouts", caps.rollouts)
        self.sessions = Sessions(runtime, caps)
        self.runs = RunManager(runtime, catalogue, caps, Path(runs).expanduser().absolute())

    @property
    def places(self) -> tuple[Places, ...]:
        return self.requests, self.rollouts, self.sessions.places, self.runs.places
