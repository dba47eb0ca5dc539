"""A played episode as the reply to /rollout."""

from typing import Any
from urllib.parse import parse_qs, quote

from actors.service.keys import Keys
from actors.service.refusals import RETRY_SOON, Refusal
from actors.service.task_app.rollout import Rollout
from actors.service.task_app.trace import trace
from protocol.records import Episode, StepRecord


def respond(rollout: Rollout, keys: Keys) -> dict[str, Any]:
    """An episode without a score is never passed off as a whole one: it is `aborted`, or it is an error."""
    episode, is_older_form = rollout.episode, rollout.request.run_id is not None
    if episode.reward is None and not episode.steps:
        raise _failure(episode, {})
    url = _correlated_url(rollout, keys)
    steps = _steps(rollout, url)
    total = episode.reward if episode.reward is not None else sum(step.reward for step in episode.steps)
    traced = trace(rollout, steps, total, keys)
    if is_older_form:
        return _older_form(rollout, steps, total, url) | {"trace": traced}
    if episode.reward is None:  # This form has no way to say `aborted`.
        raise _failure(episode, {"trace": traced})
    metrics = {
        "outcome_reward": total,
        "event_rewards": [step.reward for step in episode.steps],
        "outcome_objectives": {"reward": total, **episode.scores},
        "details": _details(rollout),
    }
    inference_url = rollout.player.url or None
    return {
        "trace_correlation_id": rollout.request.id,
        "metrics": metrics,
        "trace": traced,
        "inference_url": inference_url,
    }


def _older_form(rollout: Rollout, steps: list[dict[str, Any]], total: float, url: str) -> dict[str, Any]:
    request, dialect, player = rollout.request, rollout.dialect, rollout.player
    moves = sum(len(dialect.moves(step)) for step in rollout.episode.steps)
    env_id, policy_id = dialect.name, request.policy.policy_id or "policy"
    if not player.is_script:
        env_id = request.env.env_id or request.env.env_name or dialect.name
        policy_id = request.policy.policy_id or request.policy.policy_name or f"{dialect.name}-{player.name}"
    trajectory = {
        "env_id": env_id,
        "policy_id": policy_id,
        "steps": steps,
        "final": {"observation": steps[-1]["obs"], "reward": total},
        "length": len(steps),
        "inference_url": player.url,
        "decision_samples": None,
    }
    metrics = {
        "episode_returns": [total],
        "mean_return": total,
        "num_steps": len(steps),
        "num_episodes": 1,
        "outcome_score": None,
        "events_score": None,
        "details": _details(rollout),
    }
    return {
        "run_id": request.run_id,
        "trajectories": [trajectory],
        "branches": {},
        "metrics": metrics,
        "aborted": rollout.episode.reward is None,
        "ops_executed": moves + player.is_script,
        "trace_correlation_id": request.trace_correlation_id,
        "pipeline_metadata": {"inference_url": url},
    }


def _details(rollout: Rollout) -> dict[str, Any]:
    player, episode = rollout.player, rollout.episode
    details = {} if player.is_script else {"provider": player.name, "model": player.model}
    details["ending"] = episode.ending or "error"
    return details | ({"error": _why_unscored(episode)} if episode.reward is None else {})


def _steps(rollout: Rollout, url: str) -> list[dict[str, Any]]:
    dialect, player, meta = rollout.dialect, rollout.player, {"meta": {"inference_url": url}}
    observation, steps = rollout.episode.initial, []
    for step in rollout.episode.steps:
        observation = observation if step.invalid else step.observation
        source = {} if player.is_script else {"source": player.name}
        is_last = step is rollout.episode.steps[-1]
        steps.append(
            {
                "obs": dialect.observation(observation),
                "tool_calls": [] if step.invalid else [dialect.tool_call(step) | source],
                "reward": step.reward,
                "done": step.terminated or (is_last and rollout.episode.stop == "invalid"),
                "truncated": step.truncated or (is_last and rollout.episode.ending == "max_turns") or None,
                "info": meta if player.is_script else _account(rollout, step) | meta,
            }
        )
    idle = {"tool_calls": [], "reward": 0.0, "done": True, "truncated": None, "info": meta}
    return steps or [{"obs": dialect.observation(observation), **idle}]


def _account(rollout: Rollout, step: StepRecord) -> dict[str, Any]:
    player, config, moves = rollout.player, rollout.request.policy.config, rollout.dialect.moves(step)
    info = {
        "provider": player.name,
        "model": player.model,
        "actions_executed": [move for move, _ in moves],
        "prompt": step.prompt[-1]["content"] if step.prompt else None,
        "reward_deltas": [reward for _, reward in moves],
        "vendor_attempts": _attempts(rollout, step),
    }
    if player.name == "openai":
        info["max_completion_tokens"] = player.params.get("max_tokens")
        info |= {"temperature_requested": config.temperature, "top_p_requested": config.top_p}
    return info | ({"invalid": step.invalid} if step.invalid else {})


def _attempts(rollout: Rollout, step: StepRecord) -> list[dict[str, Any]]:
    """The messages and the reply appear once, in the attempt that succeeded. Headers are not kept."""
    attempts: list[dict[str, Any]] = []
    for call in step.calls:
        params = {name: value for name, value in rollout.player.params.items() if name not in call.dropped}
        request = {"model": call.model, **params}
        for attempt in call.attempts:
            if attempt.error is not None:
                attempts.append({"request": request, "error": attempt.error})
                continue
            choice = {"message": step.reply or step.action, "finish_reason": call.finish_reason}
            usage = call.usage and {
                "prompt_tokens": call.usage.input_tokens,
                "completion_tokens": call.usage.output_tokens,
            }
            response = {"status": attempt.status, "body": {"choices": [choice], "usage": usage}}
            attempts.append({"request": request | {"messages": step.prompt}, "response": response})
    return attempts


def _correlated_url(rollout: Rollout, keys: Keys) -> str:
    """The trainer finds a rollout by the `cid` of this address."""
    query = (rollout.request.policy.config.inference_url or "").partition("?")[2]
    cid = parse_qs(query).get("cid", [rollout.request.trace_correlation_id or rollout.request.id])[0]
    return f"{rollout.player.url or f'local://{rollout.player.name}'}?cid={quote(keys.hidden_in(cid))}"


def _why_unscored(episode: Episode) -> str:
    if episode.error:
        return f"the {episode.error.stage} stage failed with {episode.error.type}: {episode.error.message}"
    if episode.ending == "max_time":
        return "the rollout ran out of time (safety.max_time_s, or the service's cap `rollout_seconds`)"
    return "the scorer gave no reward"


def _failure(episode: Episode, kept: dict[str, Any]) -> Refusal:
    # Not 504: clients replay a 5xx, and the same limit would end it again.
    status = 408 if episode.ending == "max_time" else 500
    if episode.error and episode.error.type.endswith("ModelError"):
        last = [attempt.status for call in episode.calls for attempt in call.attempts][-1:]
        status = last[0] if last and last[0] and last[0] >= 400 else 502
    detail = {"status": status, "body": {"error": {"message": _why_unscored(episode)}}, **kept}
    return Refusal(status, detail, RETRY_SOON if status == 429 else None)
