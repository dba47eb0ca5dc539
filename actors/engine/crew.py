"""What the actors of one run work with."""

import logging
import secrets
from collections.abc import Callable

from actors.engine.budgets import Purse
from actors.engine.hooks import adapt
from actors.engine.limits import Limits
from actors.engine.plan import Plan
from actors.engine.stages import Stages
from actors.runs.pace import Meter
from protocol.errors import explain
from protocol.live import LiveStep
from protocol.logs import log


class Crew:
    """A run's plan, its hooks made ready to await, the shared stages, and its own meter for each."""

    def __init__(self, plan: Plan, stages: Stages, stop: Callable[[str], None]) -> None:
        on_thread = stages.threads.call
        self.run_id = secrets.token_hex(6)
        self.stop = stop
        self.plan = plan
        self.stages = stages
        self.policy = adapt(plan.policy, on_thread)
        self.scorer = adapt(plan.scorer, on_thread) if plan.scorer is not None else None
        self.group_scorer = adapt(plan.group_scorer, on_thread) if plan.group_scorer is not None else None
        self.meters = new_meters(plan.limits)
        self.busiest_workers_cpu = 0.0
        counts_spend = plan.prices or plan.budget.tokens or plan.episode_budget.tokens
        self.purse = Purse(plan.budget, plan.episode_budget, plan.prices, stop) if counts_spend else None

    def announce(self, step: LiveStep) -> None:
        try:
            if self.plan.on_step is not None:
                self.plan.on_step(step)
        except Exception as error:  # An onlooker's mistake is no reason to lose the episode.
            log(logging.WARNING, "on_step_failed", run=self.run_id, error=explain(error))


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
