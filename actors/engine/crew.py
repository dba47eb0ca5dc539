"""What the actors of one run work with."""

from actors.engine.hooks import adapt
from actors.engine.limits import Limits
from actors.engine.plan import Plan
from actors.engine.stages import Stages
from actors.runs.pace import Meter


class Crew:
    """A run's plan, its hooks made ready to await, the shared stages, and its own meter for each."""

    def __init__(self, plan: Plan, stages: Stages) -> None:
        on_thread = stages.threads.call
        self.plan = plan
        self.stages = stages
        self.policy = adapt(plan.policy, on_thread)
        self.scorer = adapt(plan.scorer, on_thread) if plan.scorer is not None else None
        self.group_scorer = adapt(plan.group_scorer, on_thread) if plan.group_scorer is not None else None
        self.meters = new_meters(plan.limits)


def new_meters(limits: Limits) -> dict[str, Meter]:
    return {
        "tasks": Meter(1),
        "episodes": Meter(limits.episodes),
        "env": Meter(limits.env),
        "policy": Meter(limits.policy),
        "scorer": Meter(limits.scorer),
        "recorder": Meter(1),
        "caller": Meter(limits.episodes),
    }
