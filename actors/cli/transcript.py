"""Formatting an episode as a readable transcript."""

from collections import Counter
from collections.abc import Container, Iterator
from typing import Any

from actors.cli.image_names import image_line, with_image_names
from actors.runs.conversations import shown_conversations
from actors.runs.summary import plural
from protocol.chat import Message, images_in, is_messages, is_text_part, text_of
from protocol.json_data import as_text
from protocol.records import Episode, StepRecord, episode_name

_LABEL_WIDTH = 12


def transcript(episode: Episode) -> Iterator[str]:
    own = [step for step in episode.steps if not step.inherited]
    counts = Counter("invalid" if step.invalid is not None else step.source for step in own)
    if episode.steps and not counts["native"]:
        yield "Warning: no move in this episode was the policy's own."
    yield f"Episode {episode_name(episode.task_id, episode.sample)}"
    if lineage := episode.lineage:
        yield from _labelled(
            f"{lineage.kind} of", f"sample {lineage.sample} of run {lineage.run or 'unknown'}"
        )
    if episode.task.target is not None:
        yield from _labelled("target", with_image_names(episode.task.target))
    # A model's prompt already shows each observation, so only the last needs showing by itself.
    steps = episode.steps
    if not steps or steps[0].prompt is None:
        yield from _value("start", episode.initial)
    yield from _trace(episode)
    traced = {exchange.call for exchange in episode.trace.exchanges} if episode.trace else set()
    for number, step in enumerate(steps, 1):
        marks = ["inherited"] * step.inherited + [step.source] * (step.source != "native")
        yield f"\nStep {number}" + (f" ({', '.join(marks)})" if marks else "")
        yield from _step(
            step, shown_next=number < len(steps) and steps[number].prompt is not None, traced=traced
        )
    yield ""
    yield from _outcome(episode)
    kinds = ("native", "fallback", "guardrail", "invalid")
    yield from _labelled("steps", ", ".join(f"{counts[kind]:,} {kind}" for kind in kinds))


def _trace(episode: Episode) -> Iterator[str]:
    for conversation in shown_conversations(episode):
        yield f"\n{conversation.title}"
        yield from _value("tools", ", ".join(conversation.tools) or None)
        for part, reasoning in zip(conversation.parts, conversation.reasoning, strict=True):
            yield from _value("reasoning", reasoning)
            if isinstance(part, int):
                yield from _labelled("...", f"{plural(part, 'message')} as above")
            else:
                yield from _value("message", part)
    for program in episode.trace.programs if episode.trace else ():
        yield f"\nIn step {program.step}, the program {program.how_it_ended}"
        yield from _value("stdout", program.stdout or None)
        yield from _value("stderr", program.stderr or None)


def _step(step: StepRecord, *, shown_next: bool, traced: Container[int | None]) -> Iterator[str]:
    yield from _value("prompt", step.prompt)
    for call in step.calls:
        yield from _value("reasoning", None if call.id in traced else call.reasoning)
    yield from _value("reply", step.reply)
    if step.parsed not in (step.action, step.proposed):
        yield from _value("parsed", step.parsed)
    yield from _value("proposed", step.proposed)
    yield from _value("rule", step.rule)
    yield from _value("invalid", step.invalid)
    yield from _value("action", step.action)
    if step.calls:
        yield from _labelled("latency", f"{(step.decided - step.started) * 1000:,.2f} ms")
    for note in step.notes:
        yield from _labelled("note", note)
    if step.invalid is None:
        if not shown_next:
            yield from _value("observation", step.observation)
        yield from _labelled("reward", f"{step.reward:g}")
        yield from _value("reason", step.info.get("reason"))


def _outcome(episode: Episode) -> Iterator[str]:
    ending = f" ({episode.ending})" if episode.ending not in (None, episode.stop) else ""
    reward = "no reward" if episode.reward is None else f"reward {episode.reward:g}"
    success = {True: ", a success", False: ", not a success", None: ""}[episode.success]
    yield f"Stop: {episode.stop}{ending} after {plural(len(episode.steps), 'step')}; {reward}{success}"
    for name, score in episode.scores.items():
        yield from _labelled("score", f"{name} {score:g}")
    yield from _value("explanation", episode.explanation)
    for note in episode.notes:
        yield from _labelled("note", note)
    for failure in episode.retried:
        yield from _labelled("retried", f"in {failure.stage}, {failure.type}: {failure.message}")
    if error := episode.error:
        yield from _labelled("error", f"in {error.stage}, {error.type}: {error.message}\n{error.traceback}")


def _value(label: str, value: Any) -> Iterator[str]:
    messages = [value] if isinstance(value, dict) else value
    if messages and is_messages(messages) and all(map(_is_chat, messages)):
        for message in messages:
            yield from _labelled(as_text(message["role"]), _message_text(message))
    elif images_in(messages):
        yield from _labelled(label, _content_text(messages))
    elif isinstance(value, dict) and value:
        value = with_image_names(value)
        # Text of several lines, such as a board, needs lines of its own to be legible.
        pictures = {key: item for key, item in value.items() if isinstance(item, str) and "\n" in item}
        rest = ", ".join(f"{key}={_short(item)}" for key, item in value.items() if key not in pictures)
        yield from _labelled(label, "\n".join([*pictures.values(), rest]))
    elif value is not None:
        yield from _labelled(label, with_image_names(value))


def _is_chat(message: Message) -> bool:
    """Whether `message` is a chat message. An observation with a `role` must keep its other fields."""
    calls = message.get("tool_calls") or []
    return (
        ("content" in message or bool(calls))
        and isinstance(calls, list)
        and all(isinstance(call, dict) and isinstance(call.get("function"), dict) for call in calls)
    )


def _short(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else as_text(value)


def _message_text(message: Message) -> str:
    lines = [_content_text(message["content"])] if message.get("content") else []
    for call in message.get("tool_calls") or ():
        function = call["function"]
        lines.append(f"{function.get('name')}({as_text(function.get('arguments'))})")
    return "\n".join(lines)


def _content_text(content: Any) -> str:
    if not images_in(content):
        return as_text(with_image_names(content))
    return "\n".join(
        image_line(part)
        or (text_of(part).strip("\n") if is_text_part(part) else as_text(with_image_names(part)))
        for part in content
    )


def _labelled(label: str, value: Any) -> Iterator[str]:
    for line in as_text(value).rstrip("\n").split("\n"):
        yield f"  {label:<{_LABEL_WIDTH}} {line}".rstrip()
        label = ""
