"""What the actors share: `RuntimeContext` for all the runs of a runtime, and `RunContext` for one run."""

import inspect
import logging
import secrets
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from anyio.abc import TaskGroup

from actors.engine.budgets import BudgetTracker
from actors.engine.channels import Channel, Mailbox, Stage
from actors.engine.config import RunConfig
from actors.engine.limits import Limits
from actors.engine.outages import Outages
from actors.engine.policy import PolicyActor
from actors.engine.scorer import ScorerActor
from actors.engine.semaphore import FairSemaphore
from actors.hooks.loop import Loop, task_cancel_detector
from actors.hooks.threads import ThreadPool
from actors.hooks.wrapper import runs_program
from actors.runs.pace import PLAY_LIMITS, Meter
from protocol.context import EpisodeContext, RuntimeResources
from protocol.errors import Shortage, explain
from protocol.interfaces import Decision, Score
from protocol.logs import log
from protocol.messages import Decide, ScoreEpisode, ScoreGroup
from protocol.records import LiveStep


class RuntimeContext:
    """The stages, threads and connections of an open runtime. Every task of the engine is in `task_group`."""

    def __init__(self, limits: Limits, task_group: TaskGroup, past_load: dict[str, Meter]) -> None:
        self.limits = limits
        self.task_group = task_group
        self.past_load = past_load
        """Each stage's load from runs that have ended, and from environments that are played in no run."""
        self.loop = Loop()
        self.is_loop_ending = task_cancel_detector()
        """Whether the event loop is cancelling all its tasks, as `asyncio.run` does when it ends."""
        self.episode_slots = FairSemaphore(limits.episodes, reserve_after=0)
        self.play_slots = {
            name: FairSemaphore(getattr(limits, name), reserve_after=0) for name in PLAY_LIMITS
        }
        """Those that an episode may have to hold for all of its play."""
        self.env_stage = Stage("env", limits.env, limits.env_timeout, task_group)
        self.policy_stage = Stage("policy", limits.policy, limits.policy_timeout, task_group)
        self.scorer_stage = Stage("scorer", limits.scorer, limits.scorer_timeout, task_group)
        self.sandbox_stage = Stage("sandbox", limits.sandbox, limits.sandbox_timeout, task_group)
        self.resources = RuntimeResources()
        self.threads = self.resources.get(ThreadPool)
        self._stages = {stage.name: stage for stage in (self.env_stage, self.policy_stage, self.scorer_stage)}
        self._calls_from_threads = Mailbox[tuple[Callable[[], Any], Future[Any]]]()
        task_group.start_soon(self._serve_threads, name="calls from threads")

    def call_from_thread(self, function: Callable[[], Any]) -> Any:
        """From a hook's thread: calls `function` in a task of the runtime, and blocks for its result."""
        outcome = Future[Any]()
        self.loop.call_from_thread(lambda: self._calls_from_threads.send((function, outcome)))
        return outcome.result()

    async def _serve_threads(self) -> None:
        async def call(function: Callable[[], Any], outcome: Future[Any]) -> None:
            try:
                result = function()
                outcome.set_result(await result if inspect.isawaitable(result) else result)
            except Exception as error:
                outcome.set_exception(error)
            finally:
                outcome.cancel()

        while (asked := await self._calls_from_threads.receive()) is not None:
            self.task_group.start_soon(call, *asked)

    def lend_slot(self, context: EpisodeContext) -> None:
        """Lets other runs use the episode's slot in its stage, while its model call waits for an endpoint."""
        self._stages[context.stage].lend_slot(context)

    def take_back_slot(self, context: EpisodeContext) -> None:
        self._stages[context.stage].take_back_slot(context)


class RunContext:
    """One run's settings, its channels to the policy and scorer actors, its meters, budget and outages.

    `stop` stops the run, and takes the reason.
    """

    def __init__(self, config: RunConfig, runtime: RuntimeContext, stop: Callable[[str], None]) -> None:
        self.id = secrets.token_hex(6)
        self.config = config
        self.runtime = runtime
        self.stop = stop
        self.meters = meters = new_meters(config.limits)
        if runs_program(config.policy):
            meters["programs"] = Meter(config.limits.programs)
        if config.has_sandboxes:
            meters["open_sandboxes"] = Meter(config.limits.open_sandboxes)
        self.play_limits = [name for name in PLAY_LIMITS if name in meters]
        self.busiest_workers_cpu = 0.0
        counts_spend = any(each.tokens or each.cost for each in (config.budget, config.episode_budget))
        self.budget = (
            BudgetTracker(config.budget, config.episode_budget, config.prices, stop) if counts_spend else None
        )

        self.outages = Outages(config, runtime.task_group, lambda: self.id, stop)
        self.disk_shortage: Shortage | None = None
        """Set while the journal cannot be written for lack of room."""
        self.until_journalled: Callable[[], Awaitable[None]] | None = None
        """In a worker: waits until the replies so far have reached the driver's journal."""

        policy, scorer = PolicyActor(config.policy), ScorerActor(config.scorer, config.group_scorer)
        tasks, grace = runtime.task_group, config.limits.close_timeout
        self.policy_channel: Channel[Decide, Decision] = Channel(
            policy.decide, runtime.policy_stage, meters["policy"], tasks, grace
        )
        self.scorer_channel: Channel[ScoreEpisode, Score | Exception] = Channel(
            scorer.score_episode, runtime.scorer_stage, meters["scorer"], tasks, grace
        )
        self.group_scorer_channel: Channel[ScoreGroup, list[Score | Exception]] = Channel(
            scorer.score_group, runtime.scorer_stage, meters["scorer"], tasks, grace
        )

    def report_step(self, step: LiveStep) -> None:
        """Calls the run's `on_step`. An error in that is logged, and does not fail the episode."""
        try:
            if self.config.on_step is not None:
                self.config.on_step(step)
        except Exception as error:
            log(logging.WARNING, "on_step_failed", run=self.id, error=explain(error))

    def close(self) -> None:
        for channel in (self.policy_channel, self.scorer_channel, self.group_scorer_channel):
            channel.close()


def new_meters(limits: Limits) -> dict[str, Meter]:
    """A meter for each place where an episode can wait, in the order that it reaches them."""
    return {
        "tasks": Meter(1),
        "episodes": Meter(limits.episodes),
        "sandbox": Meter(limits.sandbox),
        "env": Meter(limits.env),
        "policy": Meter(limits.policy),
        "scorer": Meter(limits.scorer),
        "recorder": Meter(1),
        "caller": Meter(limits.episodes),
    }
