"""Live matches: one or more policies play the same task, and the page is sent their steps turn by turn.

Each policy has a lane, which is its own copy of the game. Lanes play on the engine at full speed, so
latencies are the policy's own and no engine slot is held for display. Only the events are sent in lock-step.
"""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import anyio
import anyio.to_thread

from actors.engine.config import RunOptions
from actors.engine.outages import WAITING
from actors.engine.run import stop_stream
from actors.engine.runtime import Runtime
from actors.hooks.wrapper import describe
from actors.racing import Race, start_race
from actors.viewer.human import PERSON, HumanPolicy, MoveRequest, fields_by_choice
from actors.viewer.outcomes import cause_of, explanation_of, outcome_of
from actors.viewer.pictures import draw
from actors.viewer.run_views import model_of
from protocol.interfaces import Environment, Picture, Policy, action_json_schema
from protocol.records import Episode, LiveStep, StepRecord, Task

SendEvent = Callable[[str, dict[str, Any]], Awaitable[None]]
_LaneUpdate = LiveStep | Episode | MoveRequest
_QUIET_SECONDS = 0.5
"""How long a lane may keep the match waiting before the page is told."""


@dataclass(frozen=True, slots=True)
class MatchSetup:
    """A validated match. `lanes` maps each name to its policy, or to None for the human's lane."""

    env: Environment
    task: Task
    lanes: Mapping[str, Policy | None]
    options: RunOptions
    """Each lane's `max_turns`, and its budget."""
    move_timeout: float


class MatchProvider(Protocol):
    """What the viewer's host lets a page play. A method raises an ActorsError to reject a request."""

    @property
    def runtime(self) -> Runtime: ...

    async def pictures(self) -> Mapping[str, Picture | None]:
        """Each environment's picture function, by the name that its runs record."""

    async def menu(self, game: str | None, args: Mapping[str, Any], task: int) -> dict[str, Any]: ...

    async def set_up(self, game: str, args: Mapping[str, Any], task: int, lanes: list[str]) -> MatchSetup: ...

    def reserve(self, lanes: int) -> AbstractContextManager[object]:
        """Holds capacity for the length of a match. The host may cancel the block."""

    def redact(self, text: str) -> str:
        """Hides the host's keys in a message that may repeat what a page sent."""


class Match:
    """One match. `pause` is the delay, in seconds, between the turns that are sent to the page."""

    def __init__(self, setup: MatchSetup, pause: float, send_event: SendEvent) -> None:
        self._setup, self._pause, self._send_event = setup, pause, send_event
        self.human = HumanPolicy(lambda request: self._queue_update(PERSON, request), setup.move_timeout)
        self._race: Race
        self._resumed: anyio.Event | None = None

    @asynccontextmanager
    async def started(self, runtime: Runtime, seed: int) -> AsyncIterator[None]:
        """Starts every lane. Leaving the block stops them."""
        setup = self._setup
        env = replace(setup.env, tasks=[setup.task], default_tasks=None)
        policies = {name: self.human if policy is None else policy for name, policy in setup.lanes.items()}
        # The queues are unbounded, because `on_step` cannot wait. `max_turns` bounds each lane's updates.
        self._updates = {
            name: anyio.create_memory_object_stream[_LaneUpdate](math.inf) for name in setup.lanes
        }
        with ExitStack() as channels:
            for ends in self._updates.values():
                for end in ends:
                    channels.enter_context(end)
            async with start_race(
                runtime,
                env,
                policies,
                on_lane_step=self._queue_update,
                # The limit on refused moves is there to stop a model that is stuck. A person tries again.
                own_options={PERSON: RunOptions(max_invalid=setup.options["max_turns"])},
                **setup.options | RunOptions(seed=seed),
            ) as self._race:
                yield

    def drop(self, name: str) -> None:
        """Stops one lane, so that the others need not wait for it."""
        for lane in self._race.lanes:
            if lane.name == name:
                stop_stream(lane.run, "you stopped waiting for it")

    def set_paused(self, is_paused: bool) -> None:
        """Holds back the next turn, for no longer than a person may take over a move."""
        if self._resumed is not None:
            self._resumed.set()
        self._resumed = anyio.Event() if is_paused else None

    async def send_events(self) -> None:
        """Sends the match's events, one turn of each lane at a time, until every lane has ended."""
        await self._send_event("meta", self._meta())

        async def follow() -> None:
            await self._race.finish(self._queue_update)
            for sending, _ in self._updates.values():
                sending.close()

        async with anyio.create_task_group() as following:
            following.start_soon(follow)
            # The human's lane goes first, so that they cannot see another lane's move before making theirs.
            playing = sorted(self._setup.lanes, key=lambda name: name != PERSON)
            while playing:
                playing = [name for name in playing if await self._send_turn(name)]
                if playing and PERSON not in playing:
                    await anyio.sleep(self._pause)
                with anyio.move_on_after(self._setup.move_timeout):
                    while playing and self._resumed is not None:
                        await self._resumed.wait()
                self._resumed = None
        stopped = {lane.name: str(lane.stopped) for lane in self._race.lanes if lane.stopped}
        await self._send_event("result", {"places": list(self._race.places().items()), "stopped": stopped})

    def _meta(self) -> dict[str, Any]:
        setup, prompt = self._setup, self._setup.env.prompt
        return {
            "task_id": setup.task.id,
            "lanes": [
                {"name": name, "model": model_of(describe(each))} for name, each in setup.lanes.items()
            ],
            "schema": action_json_schema(prompt),
            "fields": fields_by_choice(prompt) if PERSON in setup.lanes else None,
            "rules": prompt and prompt.system,
        }

    def _queue_update(self, lane: str, update: _LaneUpdate) -> None:
        self._updates[lane][0].send_nowait(update)

    async def _send_turn(self, lane: str) -> bool:
        """Sends the events of the lane's next turn. Returns whether the lane has more to send."""
        while (update := await self._next_update(lane)) is not None:
            if isinstance(update, MoveRequest):
                await self._send_event("your_turn", {"lane": lane, "briefing": update.briefing})
                update.shown.set()
            elif isinstance(update, Episode):
                await self._send_event("done", {"lane": lane, **_result_fields(update)})
                return False
            elif lane == PERSON and update.step is not None and update.step.invalid is not None:
                await self._send_event("move_refused", {"lane": lane, "message": update.step.invalid})
            else:
                await self._send_step(lane, update)
                if update.step is None or not (update.step.terminated or update.step.truncated):
                    return True
        await self._send_event("done", {"lane": lane, "outcome": "cancelled", "reward": None, "scores": {}})
        return False

    async def _next_update(self, name: str) -> _LaneUpdate | None:
        """None if the lane has stopped. The page is told of a policy that is slow, and of any outage."""
        lane = next(lane for lane in self._race.lanes if lane.name == name)
        began = anyio.current_time()
        while True:
            with anyio.move_on_after(math.inf if name == PERSON else _QUIET_SECONDS):
                return await anext(self._updates[name][1], None)
            outages = [each for each in lane.run.summary.warnings if each.startswith(WAITING)]
            seconds = anyio.current_time() - began
            await self._send_event("waiting", {"lane": name, "seconds": seconds, "outages": outages})

    async def _send_step(self, lane: str, live: LiveStep) -> None:
        step, setup = live.step, self._setup
        info = step.info if step else {}
        picture = await anyio.to_thread.run_sync(draw, setup.env.picture, live.observation, info, setup.task)
        fields = {"lane": lane, "turn": live.number, "observation": live.observation, "picture": picture}
        if step is None:
            await self._send_event("reset", fields)
        else:
            await self._send_event("step", fields | {"step": _without_bulk(step)})


def _without_bulk(step: StepRecord) -> StepRecord:
    return replace(step, observation=None, calls=[call.without_tokens() for call in step.calls])


def _result_fields(episode: Episode) -> dict[str, Any]:
    return {
        "outcome": outcome_of(episode),
        "reward": episode.reward,
        "scores": episode.scores,
        "ending": episode.ending,
        "cause": None if episode.error else cause_of(episode),
        "explanation": explanation_of(episode),
    }
