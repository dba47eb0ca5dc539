"""The one path of every model call in a run: replay it from the journal, or budget, make and journal it."""

import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import anyio

from actors.engine.agent_slots import AgentSlots
from actors.engine.budgets import BudgetUsage
from actors.engine.context import RunContext
from actors.engine.feed.state import FeedState
from actors.engine.outages import PausableClock
from actors.engine.trace_builder import TraceBuilder
from actors.hooks.copies import copy_call
from actors.hooks.loop import Loop
from actors.hooks.remote import RemoteContext
from actors.hooks.shortages import wait_for_shortage
from actors.hooks.threads import caller_has_left
from actors.runs.journal import EpisodeJournal, calls_not_in
from actors.runs.prices import set_cost
from protocol.chat import ModelCall, Reply
from protocol.context import EpisodeContext, Exchanged, SendRequest, Trouble
from protocol.errors import ActorsError, EpisodeBudgetSpent, SandboxError
from protocol.records import Episode
from protocol.sandboxes import SandboxOptions
from protocol.traces import ProgramRun

SCORING = 2**40
GROUP_SCORING = SCORING + 1
"""The turn numbers under which scorers' calls are journalled: later than any turn of play."""

DIVERGED = "a request differed from the one in the journal, so the episode went on with new model calls"
_TOO_LATE = "the hook that made this model call has been cancelled, or its episode is over"


@dataclass(slots=True)
class _OpenCall:
    record: ModelCall
    """The engine's own copy, which no hook can reach. It is filled in when the call ends."""
    turn: int
    digest: int | None
    """None if the reply cannot be replayed."""
    occurrence: int
    """How many identical requests came before it in its turn."""
    is_in_flight: bool = False
    was_sent: bool = False
    sent_at: tuple[float, ...] = ()
    """By each of the episode's clocks."""
    feed_version: int | None = None
    """None unless it is a feed's call to the model that is being trained."""


class RunEpisodeContext(EpisodeContext):
    """The context of an episode in a run. It adds the journal, the budget and outages to each model call.

    Every answered call goes into the journal, and `close` sees that the episode's record holds each exactly
    once. That is what keeps the totals right across retries and resumes.
    """

    def __init__(self, run: RunContext, name: str, task_index: int, journal: EpisodeJournal | None) -> None:
        super().__init__(run.id, name, run.runtime.resources, run.config.patience)
        self.journal = journal
        self.turn = 0
        self.may_replay = True
        """False during play in an environment that is not `replayable`."""
        self.extra_calls: list[ModelCall] = []
        """Calls that belong to no step."""
        self.has_replayed = journal is not None and bool(journal.lines)
        """Whether the journal may hold calls that the episode's steps do not."""
        self.spent = BudgetUsage()
        """By the policy's model in this try, replays included. It is counted only if the run has a budget."""
        self.refused_for: str | None = None
        """The part of the episode's budget for which a call was refused, if one was."""
        self.trace: TraceBuilder | None = None
        self._agent_slots: AgentSlots | None = None
        self._own_deadlines = self._awaiting_weights = 0
        self._run, self._task_index = run, task_index
        self._open: dict[int, _OpenCall] = {}
        self._asked: dict[int, int] = {}
        self._waits: dict[int, Trouble] = {}
        self._held_up: set[int] = set()
        self._aborts: dict[int, Callable[[], object]] = {}
        self._is_closed = False
        self._clocks = [PausableClock(run.runtime.loop.now)]

    def digest(self, request: Mapping[str, Any]) -> int:
        return self.encoder.digest(request) if self.journal is not None else 0

    def open_call(self, call: ModelCall, digest: int | None) -> Reply | None:
        if self._is_closed:
            raise ActorsError(_TOO_LATE)
        is_probe, occurrence = digest is None, 0
        if digest is None or self.journal is None or not self.may_replay:
            digest = None
        else:
            occurrence = self._asked.get(digest, 0)
            self._asked[digest] = occurrence + 1
            if (replayed := self.journal.lookup(self.turn, digest, occurrence)) is not None:
                self.calls.append(copy_call(replayed.call))
                self.spent.add([replayed.call] * replayed.call.is_policys)
                return replayed
        if self._run.budget is not None:
            self._run.budget.require_price(call)
        record = ModelCall(call.model, "probe" if is_probe else self.stage, id=call.id, role=call.role)
        (self.extra_calls if is_probe else self.calls).append(record)
        self._open[call.id] = _OpenCall(record, self.turn, digest, occurrence)
        return None

    async def may_send(self, call_id: int) -> bool:
        run, tries, feed = self._run, 0, self._run.config.feed
        if (call := self._open.get(call_id)) is not None and call.is_in_flight:
            return True
        if run.until_journalled is not None and self.journal is not None and self.journal.lines:
            await run.until_journalled()
        while run.disk_shortage is not None:  # A reply that could not be journalled might be paid for twice.
            await wait_for_shortage(self, run.disk_shortage, tries := tries + 1)
        if feed is not None and not (call is not None and feed.uses_weights(call.record)):
            feed = None
        if feed is not None and feed.is_updating:
            await self._wait_for_weights(feed, call_id)
        if run.budget is not None:
            self._require_episode_budget()
            if not await run.budget.begin_request():
                return False
        if (call := self._open.get(call_id)) is None:
            self._end_request(None)
            return False
        if feed is not None:
            feed.begin_request(self._task_index, call.record)
            if call.feed_version is None or not call.was_sent:
                call.feed_version = feed.pacer.version
        call.is_in_flight = call.was_sent = True
        self._take_back_slot()
        if call_id in self._held_up and not run.outages.is_down(call.record.model):
            self._set_held_up(call_id, False)
        call.sent_at = tuple([clock.now() for clock in self._clocks])
        return True

    def call_waits(self, call_id: int, was_sent: bool) -> None:
        if (call := self._open.get(call_id)) is None:
            return
        call.was_sent = was_sent
        if call.is_in_flight:
            call.is_in_flight = False
            self._end_request(call)
        self._lend_slot_if_idle()

    def close_call(self, call: ModelCall, reply: Reply | None) -> None:
        if (opened := self._open.pop(call.id, None)) is None:
            return
        run, record = self._run, opened.record
        call.stage = record.stage
        call.role = call.known_role
        if (feed := run.config.feed) is not None and record.is_policys:
            call.feed_version = opened.feed_version
            feed.count_tokens(self._task_index, len(call.token_ids or ()))
        set_cost(call, run.config.prices)
        if run.budget is not None:
            run.budget.charge(call, is_answered=reply is not None)
            self.spent.add([call] * call.is_policys)
        if reply is not None:
            run.outages.model_answered(call.model)
            self._journal(opened, reply)
        elif opened.digest is not None and self._asked.get(opened.digest) == opened.occurrence + 1:
            self._asked[opened.digest] -= 1  # A hook that asks again is to get the same reply on a replay.
        record.__dict__ = vars(copy_call(call))
        if reply is None and (not opened.was_sent or record.stage == "probe"):
            self._forget(record)
        if self._waits:
            self.end_wait(call.id)
        self._take_back_slot()
        if opened.is_in_flight:
            self._end_request(opened)

    def weights_version(self) -> int | None:
        return feed.pacer.version if (feed := self._run.config.feed) else None

    def sandbox_options(self) -> SandboxOptions:
        return self._run.config.sandbox or SandboxOptions()

    async def start_sandbox(self, start: Callable[[], Awaitable[None]]) -> None:
        stage, meter = self._run.runtime.sandbox_stage, self._run.meters["sandbox"]
        caller = EpisodeContext(self.run, self.episode, self.resources)  # A hook may start several at once.
        with self.outside_deadline(), anyio.CancelScope() as deadline:
            await stage.call(caller, meter, deadline, start)
            return
        raise SandboxError(str(stage.timed_out()))

    @contextmanager
    def outside_deadline(self) -> Iterator[None]:
        self._own_deadlines += 1
        self._update_clocks()
        try:
            yield
        finally:
            self._own_deadlines -= 1
            self._update_clocks()

    def begin_wait(self, waiter: int, trouble: Trouble) -> bool:
        outages = self._run.outages
        if self._is_closed or (trouble.kind == "outage" and trouble.subject not in outages.working_models):
            return False
        if (call := self._open.get(waiter)) is not None and call.sent_at:  # The failed request's time.
            for clock, sent_at in zip(self._clocks, call.sent_at, strict=False):
                clock.set_back(sent_at)
            call.sent_at = ()
        if trouble.kind == "outage":
            self.add_note(f"episodes waited out an outage of {trouble.subject}")
        self._waits[waiter] = trouble
        outages.begin((id(self), waiter), trouble, holds_up_play=self.stage != "scorer")
        self._set_held_up(waiter, True)
        self._lend_slot_if_idle()
        return True

    def end_wait(self, waiter: int) -> None:
        if (trouble := self._waits.pop(waiter, None)) is not None:
            self._run.outages.end((id(self), waiter), trouble.subject)
            self._set_held_up(waiter, False)
            self._take_back_slot()

    def add_exchange(self, exchanged: Exchanged) -> None:
        if self.stage == "policy" and not (self.shares_calls or self._is_closed):
            self.trace = self.trace or TraceBuilder()
            self.trace.add(self.turn, exchanged)

    def add_program_run(self, exit_status: int | None, stdout: str, stderr: str) -> None:
        self.trace = self.trace or TraceBuilder()
        self.trace.trace.programs.append(ProgramRun(self.turn, exit_status, stdout, stderr))

    def release_policy_slot(self) -> None:
        stage, meter = self._run.runtime.policy_stage, self._run.meters["policy"]
        stage.release_slot(self, meter)
        self._agent_slots = self._agent_slots or AgentSlots(stage.slots, meter, self._update_clocks)

    @asynccontextmanager
    async def model_slot(self) -> AsyncIterator[None]:
        assert self._agent_slots is not None
        await self._agent_slots.acquire()
        try:
            yield
        finally:
            self._agent_slots.release()

    def paused_seconds(self) -> float:
        return self._clocks[0].lost()

    def start_play_clock(self) -> PausableClock:
        """A clock for the time budget. It also stands still while other episodes hold up the whole run."""
        self._clocks[1:] = [clock := PausableClock(self._run.outages.clock.now)]
        return clock

    def advance(self, turn: int) -> None:
        """Moves on to `turn`. A reply left unreplayed from an earlier turn shows that play has diverged."""
        if turn != self.turn:
            self.turn, self._asked = turn, {}
        if self.journal is not None and self.has_replayed:
            unreplayed = self.journal.first_unreplayed_turn()
            if unreplayed is not None and unreplayed < turn:
                self.notes.append(DIVERGED)
                self.journal.discard_unreplayed()

    def begin_group_scoring(self) -> None:
        """Unlike `advance`, this expects leftover replies: a scorer is skipped if its score is on record."""
        self.turn, self._asked = GROUP_SCORING, {}

    def restart(self, dropped_steps_calls: list[ModelCall], turn: int) -> None:
        """Prepares a retry from `turn`. The journalled calls of the failed try can be replayed."""
        self._abort_open_calls()
        calls = dropped_steps_calls + self.take_calls()
        self.extra_calls += (call.without_tokens() for call in calls if call.journal is None)
        self.turn, self._asked = turn, {}
        self.spent, self.refused_for, self.trace = BudgetUsage(), None, None
        if self.journal is not None:
            self.has_replayed = True
            self.journal.rewind(turn)

    def take_extra_calls(self) -> list[ModelCall]:
        self._abort_open_calls()
        calls, self.extra_calls = self.extra_calls + self.take_calls(), []
        return calls

    def close(self, episode: Episode) -> list[ModelCall]:
        """Ends the episode. Returns the calls that were made for it and that `episode` does not hold yet."""
        self._is_closed, self.state = True, None
        self.model_state.clear()
        calls = self.take_extra_calls()
        if self.journal is not None and self.has_replayed:
            missing = calls_not_in(self.journal.calls(), [*episode.model_calls(), *calls])
            calls += (call.without_tokens() for call in missing)
        return calls

    def from_thread(self) -> EpisodeContext:
        context = _ThreadContext(self.run, self.episode, self.resources, self.patience, invoke=self._invoke)
        context.model_state, context.aborts = self.model_state, self._aborts
        return context

    def _invoke(self, method: str, *args: Any) -> Any:
        """From a hook's thread: calls one of these methods on the event loop, and waits for its result."""
        if self._is_closed:  # The runtime may be gone too, and nothing would answer.
            raise ActorsError(_TOO_LATE)
        return self._run.runtime.call_from_thread(functools.partial(getattr(self, method), *args))

    def _journal(self, opened: _OpenCall, reply: Reply) -> None:
        if self.journal is not None:
            reply.call.journal = "kept"
            if opened.digest is None:
                self.journal.append_spent([reply.call])
            else:
                self.journal.append(opened.turn, opened.digest, opened.occurrence, reply)

    def _forget(self, record: ModelCall) -> None:
        """For a call that cost nothing: it was never sent, or was a probe that got no answer."""
        for calls in (self.calls, self.extra_calls):
            calls[:] = (call for call in calls if call is not record)

    def _lend_slot_if_idle(self) -> None:
        if not any(call.is_in_flight for call in self._open.values()):
            self._run.runtime.lend_slot(self)
            if self._agent_slots is not None:
                self._agent_slots.lend()

    def _take_back_slot(self) -> None:
        self._run.runtime.take_back_slot(self)
        if self._agent_slots is not None:
            self._agent_slots.take_back()

    def _require_episode_budget(self) -> None:
        if self.stage == "policy" and not self.shares_calls:
            self.refused_for = self.spent.exhausts(self._run.config.episode_budget)
            if self.refused_for:
                raise EpisodeBudgetSpent(self.refused_for)

    async def _wait_for_weights(self, feed: FeedState, call_id: int) -> None:
        """An update is not the policy's doing, so the episode's clocks stand still.

        Its slots are lent, as the update may be waiting for an evaluation that needs them.
        """
        self._set_held_up(call_id, True)
        self._lend_slot_if_idle()
        slots = self._run.runtime.episode_slots
        if not self._awaiting_weights:
            slots.lend()
        self._awaiting_weights += 1
        try:
            await feed.until(lambda: not feed.is_updating)
        finally:
            self._awaiting_weights -= 1
            if not self._awaiting_weights:
                slots.take_back()
            self._set_held_up(call_id, call_id in self._waits)

    def _end_request(self, call: _OpenCall | None) -> None:
        if self._run.budget is not None:
            self._run.budget.end_request()
        if (feed := self._run.config.feed) is not None and call is not None and call.feed_version is not None:
            feed.end_request()

    def _set_held_up(self, waiter: int, is_held_up: bool) -> None:
        (self._held_up.add if is_held_up else self._held_up.discard)(waiter)
        self._update_clocks()

    def _update_clocks(self) -> None:
        """As for any policy, a wait for a slot counts against the time budget, and not the deadline."""
        deadline_clock, *others = self._clocks
        is_queued = self._agent_slots is not None and self._agent_slots.is_stalled
        deadline_clock.set_paused(bool(self._held_up or self._own_deadlines or is_queued))
        for clock in others:
            clock.set_paused(bool(self._held_up))

    def _abort_open_calls(self) -> None:
        """Ends the calls of a hook that could not be cancelled: one on a thread, or in a killed process."""
        for abort in list(self._aborts.values()):
            with suppress(RuntimeError):  # The hook's event loop has closed.
                abort()
        for opened in list(self._open.values()):
            self.close_call(opened.record, None)
        for waiter in list(self._waits):
            self.end_wait(waiter)


class _ThreadContext(RemoteContext):
    """For a plain `def` hook, which calls a model from an event loop of its own."""

    aborts: dict[int, Callable[[], object]]

    async def call_model(
        self, call: ModelCall, request: Mapping[str, Any] | None, send: SendRequest
    ) -> Reply:
        with anyio.CancelScope() as scope:
            self.aborts[call.id] = functools.partial(Loop().call_from_thread, scope.cancel)
            try:
                if not caller_has_left():
                    return await super().call_model(call, request, send)
            finally:
                del self.aborts[call.id]
        raise ActorsError(_TOO_LATE)
