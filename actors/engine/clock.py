"""Timing one leg of a run."""

import time
from dataclasses import replace

from actors.engine.crew import Crew
from actors.runs.pace import Pace, find_bottleneck
from actors.runs.tally import Tally


class LegClock:
    """Starts when it is made, and leaves out what the tally holds from earlier legs."""

    def __init__(self, crew: Crew, tally: Tally) -> None:
        self._crew, self._tally = crew, tally
        self._began, self._cpu_before = time.perf_counter(), time.process_time()
        self._earlier_episodes, self._earlier = tally.finished, replace(tally.spend)

    def pace(self) -> Pace:
        spend, earlier = self._tally.spend, self._earlier
        seconds = time.perf_counter() - self._began
        cpu = max(time.process_time() - self._cpu_before, self._crew.busiest_workers_cpu)
        episodes = self._tally.finished - self._earlier_episodes
        calls = spend.calls - earlier.calls - (spend.replayed_calls - earlier.replayed_calls)
        refused = (spend.refused_requests - earlier.refused_requests) / max(
            1, spend.requests - earlier.requests
        )
        stages = {name: replace(meter) for name, meter in self._crew.meters.items()}
        bottleneck = find_bottleneck(stages, seconds, cpu, refused, spend.held_seconds - earlier.held_seconds)
        return Pace(seconds, cpu, episodes, calls, episodes / seconds, calls / seconds, stages, bottleneck)
