"""The record of an episode in play, and the rules for when it ends."""

import time
from dataclasses import asdict, replace
from typing import Any

from actors.engine.context import RunContext
from actors.engine.model_calls import RunEpisodeContext
from actors.engine.tasks import IndexedTask, derive_seed
from actors.hooks.copies import copy_step, copy_task
from actors.hooks.validation import as_step_record, recordable
from protocol.chat import TokenChain
from protocol.growing import Sealed
from protocol.interfaces import Decision, PolicyState, Prompt, Score, Turn
from protocol.json_data import copy_json, safe_text
from protocol.records import Episode, Failure, Lineage, LiveStep, StepRecord, Task, calls_in_trace, stop_for


class EpisodeBuilder:
    """Collects one episode's steps for its `EnvironmentActor`.

    After `begin`, each turn is `next_turn` and `add_decision`. If the decision has an action, `add_outcome`
    or `add_refusal` follows.
    """

    def __init__(self, run: RunContext, task: IndexedTask, sample: int, context: RunEpisodeContext) -> None:
        self.initial: Any = None
        self.ending: str | None = None
        self.grade: Score | None = None
        self.failure: Failure | None = None
        self.retried: list[Failure] = []
        self._run, self._task, self._sample, self._context = run, task, sample, context
        self._steps: list[StepRecord] = []
        self._history: list[StepRecord] = []
        """Copies of the steps, for the policy."""
        self._most_steps = 0
        self._started = time.time()

    def begin(self, task: Task, prompt: Prompt | None, observation: Any) -> None:
        """Starts a try, with the observation that `reset` returned."""
        config = self._run.config
        self.initial, self._observation = recordable(observation, "the observation"), observation
        seed = derive_seed(config.seed, task.id, self._sample)
        target = task.target if config.policy_is_oracle else None
        self._state = PolicyState(task.id, self._sample, seed, prompt, copy_json(self.initial), target)
        self._invalid_in_a_row, self._token_chain = 0, TokenChain()
        self._report(None)

    def has_ended(self) -> bool:
        """Whether play is over. This is where the turn limit and the episode's budget end it."""
        context = self._context
        if context.refused_for:  # The policy's turn was cut short, even if it then gave an action.
            self.ending = f"{context.refused_for}_budget"
        elif self.ending is None:
            config = self._run.config
            if len(self._steps) >= config.max_turns:
                self.ending = "max_turns"
            elif self._run.budget is not None and (part := context.spent.exhausts(config.episode_budget)):
                self.ending = f"{part}_budget"
        return self.ending is not None

    def next_turn(self) -> Turn:
        self._context.advance(len(self._steps) + 1)
        self._turn_started = time.time()
        if self._run.config.policy_leaves_history_alone:
            return Turn(self._observation, Sealed(self._steps), self._state)
        self._history += map(copy_step, self._steps[len(self._history) :])
        return Turn(self._observation, tuple(self._history), self._state)

    def add_decision(self, decision: Decision) -> None:
        if decision.stop is not None:
            self._context.notes += decision.notes
            self.ending = decision.stop
            return
        if (trace := self._context.trace) is not None:
            if trace.says_no_more_than(decision):
                self._context.trace = None
            else:
                trace.mark_other_models(len(self._steps) + 1, decision, self._context.calls)
        self._decision, self._decided = decision, time.time()
        self._action = recordable(decision.action, "the action")  # Now, as `step` may change the object.
        if decision.invalid is not None:
            self._add_invalid_step()

    def add_outcome(self, outcome: Any) -> None:
        """Takes what the environment's `step` returned."""
        self._decision.action = self._action
        step = self._add_step(outcome)
        self._observation, self._invalid_in_a_row = outcome.observation, 0
        if step.terminated or step.truncated:
            self.ending = "terminated" if step.terminated else "truncated"

    def add_refusal(self, reason: str) -> None:
        """Takes the message of the `InvalidAction` that the environment's `step` raised."""
        reason = safe_text(reason) or "the environment refused the action"
        self._decision = replace(self._decision, action=None, proposed=self._action, invalid=reason)
        self._add_invalid_step()

    def add_replayed(self, step: StepRecord, observation: Any) -> None:
        """Takes a recorded step that has been played again, with the live observation that it gave."""
        self._steps.append(step)
        if step.invalid is None:
            self._observation = observation
        self._report(step)

    @property
    def has_steps(self) -> bool:
        return bool(self._steps)

    def restart(self) -> None:
        """Drops the steps of a try that failed. Their model calls are replayed, or else still counted."""
        calls = [call for step in self._steps if not step.inherited for call in step.calls]
        self._context.restart(calls, turn=0)
        self.initial, self.ending, self.grade, self._steps, self._history = None, None, None, [], []

    def build(self, lineage: Lineage | None) -> Episode:
        """The record so far. An episode that has neither ended nor failed counts as cancelled."""
        calls = self._context.take_extra_calls()
        trace = self._context.trace.trace if self._context.trace else None
        self._context.trace = None  # A hook that could not be cancelled may yet add to it.
        if cut_short := {call.id: self._token_chain.shortened(call) for call in calls_in_trace(calls, trace)}:
            calls = [cut_short.get(call.id, call) for call in calls]
        return Episode(
            task_index=self._task.index,
            sample=self._sample,
            task_id=self._task.recorded.id,
            stop="error" if self.failure else stop_for(self.ending) if self.ending else "cancelled",
            ending=None if self.failure else self.ending,
            error=self.failure,
            retried=self.retried,
            notes=self._context.take_notes(),
            started=self._started,
            ended=time.time(),
            task=self._task.recorded if self._run.config.samples == 1 else copy_task(self._task.recorded),
            initial=self.initial,
            steps=self._steps,
            calls=calls,
            lineage=lineage,
            trace=trace,
            grade=asdict(self.grade) if self.grade else None,
        )

    def _add_invalid_step(self) -> None:
        self._add_step(None)
        self._invalid_in_a_row += 1
        if self._invalid_in_a_row == self._run.config.max_invalid:
            self.ending = "invalid"

    def _add_step(self, outcome: Any) -> StepRecord:
        calls = list(map(self._token_chain.shortened, self._context.calls))
        step = as_step_record(self._decision, outcome, calls, self._turn_started, self._decided)
        self._context.calls.clear()
        self._steps.append(step)
        if len(self._steps) > self._most_steps:
            self._most_steps += 1
            self._run.outages.progress += 1
        self._report(step)
        return step

    def _report(self, step: StepRecord | None) -> None:
        """Gives the run's `on_step` a copy of the step, or of the first observation."""
        if self._run.config.on_step is not None:
            step = step and copy_step(step)
            observation = step.observation if step else copy_json(self.initial)
            self._run.report_step(
                LiveStep(self._task.recorded.id, self._sample, len(self._steps), observation, step)
            )


def empty_record(task: IndexedTask, sample: int) -> Episode:
    """The record of an episode that has no steps."""
    now = time.time()
    return Episode(
        task_index=task.index,
        sample=sample,
        task_id=task.recorded.id,
        stop="cancelled",
        started=now,
        ended=now,
        task=task.recorded,
    )
