"""Inspect, with its live log, its display and its record of raw API calls turned off."""

from typing import Any

from bench.peers import arguments, keep_to_this_machine, measuring

workload, url, count, at_once = arguments()
home = keep_to_this_machine()

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessageUser, get_model
from inspect_ai.scorer import Score, mean, scorer
from inspect_ai.solver import solver


@solver
def chat() -> Any:
    async def solve(state: Any, generate: Any) -> Any:
        for turn in range(workload.turns):
            if turn:
                state.messages.append(ChatMessageUser(content=workload.message(turn)))
            state.output = await get_model().generate(state.messages)
            state.messages.append(state.output.message)
        return state

    return solve


@scorer(metrics=[mean()])
def replies() -> Any:
    async def score(state: Any, target: Any) -> Any:
        return Score(
            value=sum(message.role == "assistant" and bool(message.text) for message in state.messages)
        )

    return score


def play(base_url: str, episodes: int, in_flight: int) -> float:
    samples = [Sample(id=number + 1, input=workload.message(0)) for number in range(episodes)]
    [log] = inspect_ai.eval(
        inspect_ai.Task(dataset=samples, solver=chat(), scorer=replies()),
        model=get_model("openai-api/standin/stand-in", base_url=base_url),
        max_connections=in_flight,
        max_samples=in_flight,
        log_dir=home.name,
        log_buffer=max(episodes, 100),
        log_realtime=False,
        log_model_api=False,
        display="none",
        score_display=False,
        ctl_server=False,
    )
    return float(log.results.scores[0].metrics["mean"].value * log.results.completed_samples)


play(url, 1, 1)
with measuring() as measured:
    measured["reward"] = play(url, count, at_once)
