"""The simulated server and disk, and the hooks that the run plays. They keep their own records."""

import asyncio
import contextvars
import errno
import json
import os
import zlib
from collections import Counter

import anyio

from actors import ChatModel, Environment, Score, Step, Task
from actors.models import client
from actors.models.transport import NoResponse, Response, TimedOut
from actors.runs import journal
from actors.runs.writing import RunWriter
from tests.simulation.scenario import Leg
from tests.standin import completion

TENANT = contextvars.ContextVar("tenant", default=None)
TOKENS_PER_CALL = 12
REQUEST_TIMEOUT = 20


class World:
    """With `is_calm`, no hook fails and none tampers with what it is given."""

    def __init__(self, machine, scenario, rng, *, is_calm):
        self.machine, self.scenario, self.rng, self.is_calm = machine, scenario, rng, is_calm
        self.leg, self.leg_began, self.token_budget = Leg(), 0.0, None
        self.is_killed = False
        self.answered = Counter()
        """The server's ledger: how often it answered each (who asked, task, sample, turn)."""
        self.cost = 0.0
        self.in_flight = 0
        self.failed_writes = 0
        self.opened, self.closed = Counter(), Counter()
        self.violations = []
        self.trace = []
        self._refusals = Counter()
        self._hook_faults = {} if is_calm else dict(scenario.hook_faults)

    def install(self, patch):
        world, write_all, append = self, journal._write_all, RunWriter.append

        class Transport:
            async def post(self, route, body, stream, headers):
                return await world._serve(route.url.host, json.loads(body))

            async def aclose(self):
                pass

        def write_journal(descriptor, content):
            if self._trouble("disk"):
                write_all(descriptor, content[: len(content) // 2])
                self._require_room()
            write_all(descriptor, content)

        patch.setattr(client, "Transport", Transport)
        patch.setattr(journal, "_write_all", write_journal)
        patch.setattr(RunWriter, "append", lambda *args: (self._require_room(), append(*args)))
        patch.setattr(os, "fsync", lambda descriptor: self._require_room())
        self.machine.may_start_thread = lambda: not self._trouble("threads") or self.machine.threads < 4

    def begin_leg(self, leg):
        self.leg, self.leg_began, self.is_killed = leg, self.machine.now, False

    @property
    def tokens(self):
        return self.answered.total() * TOKENS_PER_CALL

    def tasks(self):
        return [Task(str(n), {"turns": length}, ["secret"]) for n, length in enumerate(self.scenario.lengths)]

    def hooks(self):
        """A run's options, with new models, as a new process would have."""
        scenario, options = self.scenario, {"timeout": REQUEST_TIMEOUT}
        player = ChatModel("p", base_url="http://player/v1", max_in_flight=scenario.max_in_flight, **options)
        judge = ChatModel("j", base_url="http://judge/v1", **options)

        async def policy(turn):
            self._check_tenant("policy")
            if turn.target is not None:
                self.violations.append("the policy saw the target")
            number = len(turn.history)
            self._fail_once("policy", turn.task_id, turn.sample, is_due=number == turn.initial["turns"] - 1)
            asking = _ask("policy", turn.task_id, turn.sample, number, turn.observation["heard"])
            replies = await _gather(*(player.complete(asking) for _ in range(scenario.fan_out)))
            self._tamper(*(step.observation for step in turn.history), *(step.info for step in turn.history))
            if not self.is_calm:
                replies[0].call.usage.input_tokens = 10**6
            value, serial = replies[0].text.split()
            return {"value": int(value), "serial": serial, "by": turn.sample}

        async def scorer(episode):
            self._check_tenant("scorer")
            if scenario.scorer == "judge":
                await judge.complete(_ask("judge", episode.task_id, episode.sample, 0))
            self._fail_once("scorer", episode.task_id, episode.sample, is_due=True)
            total = sum(step.reward for step in episode.steps) + len(episode.task.target)
            self._tamper(episode.task.target, episode.initial, *(step.action for step in episode.steps))
            return Score(total, success=total % 2 == 0, scores={"turns": len(episode.steps)})

        async def group_scorer(episodes):
            if scenario.group_scorer == "judge":
                await judge.complete(_ask("group", episodes[0].task_id, 0, len(episodes)))
            await anyio.sleep(self.rng.choice([0, 0.5]))
            rewards = [episode.reward + len(episodes) for episode in episodes]
            self._tamper(*(episode.task.input for episode in episodes))
            return rewards

        return {
            "env": Environment(factory=self._env_factory(), replayable=scenario.replayable),
            "policy": policy,
            "scorer": scorer if scenario.scorer else None,
            "group_scorer": group_scorer if scenario.group_scorer else None,
        }

    def _env_factory(self):
        world = self

        class Plain:
            def __init__(self, task):
                if world._trouble("descriptors"):
                    raise OSError(errno.EMFILE, "Too many open files")
                self.task, self.turns, self.left = task, task.input["turns"], task.input["turns"]
                world.opened[self] += 1
                world._tamper(task.input, task.target)

            def reset(self):
                world._check_tenant("env")
                return {"turns": self.turns, "heard": ""}

            def step(self, action):
                world._fail_once("step", self.task.id, action["by"], is_due=self.left == 1)
                self.left -= 1
                seen = {"left": self.left, "heard": action["serial"]}
                return Step(seen, action["value"], terminated=not self.left, info={"left": self.left})

            def close(self):
                world.closed[self] += 1

        class Async(Plain):
            async def reset(self):
                await anyio.sleep(world.rng.choice([0, 0.2]))
                return super().reset()

            async def step(self, action):
                await anyio.sleep(world.rng.choice([0, 0.2]))
                return super().step(action)

            async def close(self):
                super().close()
                await anyio.sleep(world.rng.choice([0, 0.3]))

        async def make(task):
            return Async(task)

        return Plain if self.scenario.has_plain_env else make

    async def _serve(self, host, request):
        text = request["messages"][0]["content"]
        key = tuple(json.loads(text)[:4]) if text.startswith("[") else ("probe", "", 0, 0)
        if self.token_budget is not None and self.tokens >= self.token_budget:
            self.violations.append(f"{key} was sent after the budget was spent")
        self.in_flight += 1
        try:
            status = await self._status(host, key)
        finally:
            self.in_flight -= 1
        self.trace.append((round(self.machine.now, 6), key, status))
        if status != 200:
            return Response(status, {}, b'{"error": {"message": "no"}}')
        if not self.is_killed:
            self.answered[key] += 1
            self.cost += TOKENS_PER_CALL * self.leg.price
        # Identical requests get the same value, which decides the reward, and different serial numbers.
        reply = completion(f"{zlib.crc32(repr(key).encode()) % 7} {len(self.trace)}")
        return Response(200, {}, json.dumps(reply).encode())

    async def _status(self, host, key):
        await asyncio.sleep(0.002)
        if (outage := self._trouble(host)) == "refused":
            raise NoResponse("cannot connect", connected=False)
        if outage == "hang":
            await asyncio.sleep(REQUEST_TIMEOUT)
            raise TimedOut("no reply")
        if outage:
            return int(outage)
        who, task_id, sample, turn = key
        is_last_turn = who == "policy" and turn == self.scenario.lengths[int(task_id)] - 1
        if is_last_turn and (task_id, sample) in self.scenario.poisoned:
            return 500
        if (
            self.rng.random() < self.leg.refusal_rate and self._refusals[key] < 2
        ):  # Too few to use up retries.
            self._refusals[key] += 1
            return self.rng.choice([429, 500, 503])
        await asyncio.sleep(self.rng.choice([0.1, 0.3, 1]))
        return 200

    def _trouble(self, subject):
        seconds = self.machine.now - self.leg_began
        windows = (each for each in self.leg.windows if each.subject == subject)
        return next((each.kind for each in windows if 0 <= seconds - each.start < each.seconds), None)

    def _require_room(self):
        if self._trouble("disk"):
            self.failed_writes += 1
            raise OSError(errno.ENOSPC, "No space left on device")

    def _fail_once(self, hook, task_id, sample, *, is_due):
        if is_due and self._hook_faults.get((task_id, sample)) == hook:
            del self._hook_faults[task_id, sample]
            raise OSError("a passing fault")

    def _check_tenant(self, hook):
        if TENANT.get() != "main":
            self.violations.append(f"the {hook} saw the context variables of {TENANT.get()}")

    def _tamper(self, *containers):
        for container in () if self.is_calm else containers:
            container.clear()


def _ask(*parts):
    return [{"role": "user", "content": json.dumps(parts)}]


async def _gather(*calls):
    """Unlike `asyncio.gather`, it leaves no call running when one fails."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.wait(tasks)
