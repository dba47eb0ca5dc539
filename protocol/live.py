"""What can be seen of an episode while it is in play."""

from dataclasses import dataclass
from typing import Any

from protocol.records import StepRecord


@dataclass(frozen=True, slots=True)
class LiveStep:
    """Step `number` of an episode. Number 0 is its reset, which has no `step` and comes again on a retry."""

    task_id: str
    sample: int
    number: int
    observation: Any
    step: StepRecord | None
