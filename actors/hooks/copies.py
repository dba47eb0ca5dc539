"""Copies of records, for handing to hooks. Whatever a hook does to its copy, the record stays as it was."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from protocol.chat import Attempt, ModelCall, Usage
from protocol.json_data import copy_json
from protocol.records import Episode, StepRecord, Task
from protocol.traces import Trace

MethodT = TypeVar("MethodT", bound=Callable[..., Any])
_READ_ONLY: set[object] = set()


def read_only(method: MethodT) -> MethodT:
    """Marks one of our own methods as changing none of its arguments, so that it needs no copies."""
    _READ_ONLY.add(method)
    return method


def is_read_only(method: object) -> bool:
    """Whether it is such a method, and nobody has overridden, wrapped or patched it."""
    return getattr(method, "__func__", None) in _READ_ONLY


def copy_call(call: ModelCall) -> ModelCall:
    copy = object.__new__(ModelCall)  # Several times faster than `replace`, and this runs for each call.
    copy.__dict__ = vars(call).copy()
    copy.attempts = [Attempt(**vars(attempt)) for attempt in call.attempts]
    if call.usage is not None:
        copy.usage = Usage(**vars(call.usage))
    if call.tokens or call.logprobs or call.token_ids or call.prompt_token_ids or call.top_logprobs:
        for name in ("tokens", "logprobs", "token_ids", "prompt_token_ids", "versions"):
            if (items := getattr(call, name)) is not None:
                setattr(copy, name, items[:])
        copy.top_logprobs = copy_json(call.top_logprobs)
    return copy


def copy_step(step: StepRecord) -> StepRecord:
    return StepRecord(
        copy_json(step.action),
        copy_json(step.observation),
        step.reward,
        step.terminated,
        step.truncated,
        copy_json(step.info),
        step.source,
        step.invalid,
        copy_json(step.proposed),
        copy_json(step.prompt),
        copy_json(step.reply),
        list(step.notes),
        [copy_call(call) for call in step.calls],
        step.started,
        step.decided,
        step.ended,
        copy_json(step.parsed),
        step.rule,
        step.inherited,
    )


def copy_task(task: Task) -> Task:
    return Task(task.id, copy_json(task.input), copy_json(task.target), copy_json(task.metadata), task.seed)


def copy_trace(trace: Trace) -> Trace:
    exchanges = [replace(exchange, prompt=list(exchange.prompt)) for exchange in trace.exchanges]
    return Trace(copy_json(trace.messages), copy_json(trace.tools), exchanges, list(trace.programs))


def copy_episode(episode: Episode) -> Episode:
    return replace(
        episode,
        scores=dict(episode.scores),
        retried=list(episode.retried),
        notes=list(episode.notes),
        task=copy_task(episode.task),
        initial=copy_json(episode.initial),
        steps=[copy_step(step) for step in episode.steps],
        calls=[copy_call(call) for call in episode.calls],
        own_score=copy_json(episode.own_score),
        grade=copy_json(episode.grade),
        trace=episode.trace and copy_trace(episode.trace),
    )
