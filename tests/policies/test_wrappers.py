import threading

import pytest

from actors import ChatPolicy, ConfigError, Decision, FatalError, RunStopped, Step, Task, run_episodes
from actors.models.local import LocalModel
from actors.policies.batching import batched
from actors.policies.fallback import with_fallback
from actors.policies.guardrails import guarded
from tests.neon.support import Says

pytestmark = pytest.mark.anyio


class Echo:
    def __init__(self, task):
        self.opening = task.input

    async def reset(self):
        return self.opening

    async def step(self, action):
        return Step([{"role": "user", "content": "go on"}])


async def steps_of(policy, opening=0, turns=1):
    result = await run_episodes([Task("t", opening, "secret")], env=Echo, policy=policy, max_turns=turns)
    return result.episodes[0].steps


def raising(error):
    def policy(turn):
        raise error

    return policy


def below_three(observation, action):
    return action + 1 if action < 3 else None


@pytest.mark.parametrize(
    "policy", [raising(KeyError("oops")), lambda turn: Decision(invalid="oops", notes="hm")]
)
async def test_a_fallback_plays_for_a_failure_and_is_left_alone_by_guardrails(policy):
    [step] = await steps_of(guarded(with_fallback(policy, lambda turn: 0), [below_three]))
    assert (step.action, step.source, step.invalid) == (0, "fallback", None)
    assert "oops" in step.notes[-1]


async def test_a_fatal_error_is_hidden_only_on_request():
    with pytest.raises(RunStopped, match="bad key"):
        await steps_of(with_fallback(raising(FatalError("bad key")), lambda turn: 0))
    [step] = await steps_of(with_fallback(raising(FatalError("bad key")), lambda turn: 0, even_if_fatal=True))
    assert step.source == "fallback"


async def test_a_model_that_does_not_load_is_an_error_unless_there_is_a_fallback(tmp_path):
    model = LocalModel(tmp_path / "absent")
    with pytest.raises(RunStopped, match="no directory"):
        await steps_of(ChatPolicy(model))
    (tmp_path / "absent").mkdir()
    [step] = await steps_of(with_fallback(ChatPolicy(model), lambda turn: 0))
    assert "no directory" in step.notes[0]  # The first failure is remembered.
    assert (step.source, step.calls, model.status["available"]) == ("fallback", [], False)


@pytest.mark.parametrize(
    ("proposed", "last_resort", "played", "source"),
    [
        (3, None, 3, "native"),
        (2, None, 3, "guardrail"),
        (1, None, 3, "guardrail"),
        (0, None, 0, "native"),
        (0, lambda seen: 9, 9, "guardrail"),
    ],
)
async def test_a_replacement_must_pass_the_rules_too(proposed, last_resort, played, source):
    [step] = await steps_of(guarded(lambda turn: proposed, [below_three], last_resort=last_resort))
    assert (step.action, step.source) == (played, source)
    assert (step.proposed, step.rule) == (
        (proposed, "below_three") if source == "guardrail" else (None, None)
    )


async def test_only_an_oracle_inside_a_wrapper_sees_the_target():
    def oracle(turn):
        return turn.target

    def blind(turn):
        return Decision(invalid=f"saw {turn.target}")

    oracle.oracle = True
    [step] = await steps_of(guarded(with_fallback(blind, oracle), []))
    assert (step.action, step.notes) == ("secret", ["fallback: saw None"])


@pytest.mark.parametrize("wrap", [lambda p: guarded(p, []), lambda p: with_fallback(p, p), batched])
async def test_a_plain_def_stays_off_the_loop(wrap):
    [step] = await steps_of(wrap(lambda _: [threading.get_ident()]))
    assert step.action not in (threading.get_ident(), [threading.get_ident()])


async def test_in_a_chat_the_history_holds_the_message_that_was_played():
    def polite(observation, action):
        return action | {"content": "please"} if action["content"] == "now" else None

    model = Says("now")
    await steps_of(guarded(ChatPolicy(model), [polite]), [{"role": "user", "content": "ask"}], turns=2)
    assert [message["content"] for message in model.asked[1][0]] == ["ask", "please", "go on"]


def test_settings_describe_every_layer():
    inner = guarded(with_fallback(ChatPolicy(LocalModel("a/b")), max), [below_three]).settings
    assert (inner["guardrails"], inner["policy"]["fallback"]) == (["below_three"], "max")
    assert inner["policy"]["policy"]["model"] == "hf:a/b"


@pytest.mark.parametrize(
    "make",
    [
        lambda: with_fallback(max, "random"),
        lambda: guarded(max, [steps_of]),
        lambda: batched(max, size=0),
        lambda: batched(max, wait=-1),
        lambda: LocalModel("hf:"),
        lambda: LocalModel("a/b", params={"top_p": 2}),
        lambda: LocalModel("a/b", params={"beams": 2}),
    ],
)
def test_what_cannot_work_is_refused_at_once(make):
    with pytest.raises(ConfigError):
        make()
