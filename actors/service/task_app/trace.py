"""The contract's version 3 trace, with real times: each observation comes before the action it led to."""

from datetime import UTC, datetime
from typing import Any

from actors.service.keys import Keys
from actors.service.task_app.rollout import Rollout


def trace(rollout: Rollout, steps: list[dict[str, Any]], total: float, keys: Keys) -> dict[str, Any]:
    request, time_steps = rollout.request, _time_steps(rollout, steps)
    config = request.policy.config.model_dump(exclude_unset=True)
    metadata = {
        "task": rollout.dialect.name,
        **rollout.setup.facts,
        "seed": request.env.seed or 0,
        "provider": rollout.player.name,
        "env": keys.scrubbed(request.env.model_dump()),
        "policy": keys.scrubbed(request.policy.model_dump(exclude={"config"}) | {"config": config}),
    }
    session = {
        "session_id": request.id,
        "created_at": datetime.fromtimestamp(rollout.episode.started, UTC).isoformat(),
        "metadata": metadata,
        "session_time_steps": time_steps,
        "event_history": [event for step in time_steps for event in step["events"]],
        "markov_blanket_message_history": [
            message for step in time_steps for message in step["markov_blanket_messages"]
        ],
    }
    return {
        "version": 3,
        "session_trace": session,
        "run_id": request.id,
        "policy_id": request.policy.policy_id or request.policy.policy_name,
        "reward": total,
        "episode_returns": [total],
        "mean_return": total,
        "num_steps": len(steps),
    }


def _time_steps(rollout: Rollout, steps: list[dict[str, Any]]) -> list[dict[str, Any]]:
    dialect, episode = rollout.dialect, rollout.episode
    seen, time_steps = episode.initial, []
    for index, step in enumerate(steps):
        record = episode.steps[index] if episode.steps else None
        shown = record.started if record else episode.ended
        messages = [_message("observation", dialect.observation_text(seen), shown, index)]
        if record is not None:
            text = "<noop>" if record.invalid else dialect.action_text(record)
            messages.append(_message("action", text, record.decided, index))
            seen = seen if record.invalid else record.observation
        info = step["info"]
        if rollout.request.run_id is not None:  # That form's trajectory has the model's calls already.
            info = {name: value for name, value in info.items() if name != "vendor_attempts"}
        outcome = {"reward": step["reward"], "truncated": bool(step["truncated"])}
        event = {
            "system_instance_id": f"{dialect.name}.step.{index}",
            "time_record": {"event_time": record.ended if record else episode.ended},
            "terminated": record.terminated if record else True,
            "metadata": {"tool_calls": step["tool_calls"], "info": info},
            **outcome,
        }
        time_steps.append(
            {
                "step_id": f"step_{index}",
                "step_index": index,
                "events": [event],
                "markov_blanket_messages": messages,
                "step_metadata": {"done": step["done"], **outcome},
            }
        )
    return time_steps


def _message(kind: str, text: str, when: float, index: int) -> dict[str, Any]:
    return {
        "content": {"text": text},
        "message_type": kind,
        "time_record": {"event_time": when},
        "metadata": {"step_index": index},
    }
