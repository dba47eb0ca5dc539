import json
import math
import pickle

import pytest

from actors import (
    Agent,
    Budget,
    ChatModel,
    ChatPolicy,
    ConfigError,
    Prompt,
    RunStopped,
    Sampled,
    Task,
    TokenModel,
    export_run,
    image_part,
    model_role,
    rescore_run,
    run_episodes,
    token_rows,
    tool_environment,
)
from actors.models.tokens.model import REWRITTEN
from bench.byte_tokenizer import END
from tests.agents.support import post
from tests.pictures import png
from tests.rl.support import TOKENIZER, Say, Script, model_of, said, trained_text
from tests.training.support import rows

pytestmark = pytest.mark.anyio
HELLO = [{"role": "user", "content": "Hello."}]


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def episode_of(policy, turns=1, env=Say, **options):
    [episode] = (await run_episodes([Task("t", turns)], env=env, policy=policy, **options)).episodes
    return episode


def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


CALL = '<think>Hm.</think><tool_call>{"name":"add","arguments":{"a":1,"b":2}}</tool_call>'


async def test_a_tool_loop_with_reasoning_is_one_row_of_what_was_read_and_sampled():
    script = Script(CALL, CALL, "<think>So.</think>Three.")
    env = tool_environment([add], scorer=lambda episode: 1)
    episode = await episode_of(ChatPolicy(model_of(script)), "Add.", env)
    [row] = token_rows([episode])

    assert list(row.input_ids) == script.prompts[-1] + said("<think>So.</think>Three.").token_ids
    assert trained_text(row) == f"{CALL}<|im_end|>" * 2 + "<think>So.</think>Three.<|im_end|>"
    assert f"{CALL}<|im_end|>\n<|im_start|>tool\n3<|im_end|>\n<|im_start|>assistant\n" in TOKENIZER.decode(
        row.input_ids
    )
    assert list(row.logprobs) == [-0.5 * mask for mask in row.loss_mask]
    calls = list(episode.model_calls())
    assert [(call.finish_reason, call.reasoning) for call in calls] == [("tool_calls", "Hm.")] * 2 + [
        ("stop", "So.")
    ]
    assert episode.steps[-1].action["content"] == "Three."
    assert sum(len(call.prompt_token_ids) + len(call.token_ids) for call in calls) == len(row.input_ids)
    assert (row.cut_off, row.ending, row.temperature) == (False, "terminated", 1)


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_an_agents_conversation_is_one_row_and_its_side_call_another(api):
    async def agent(context):
        key, messages = "input" if api == "responses" else "messages", list(HELLO)
        for turn in range(3):
            await post(context, api, **{key: messages}, temperature=0)
            messages += [{"role": "assistant", "content": "Hi."}, {"role": "user", "content": f"{turn}"}]
            if turn == 1:
                await context.model.complete([{"role": "user", "content": "Name this chat."}])
        return "done"

    script = Script("<think>A.</think>Hi.")
    main, side = token_rows([await episode_of(Agent(agent, model=model_of(script)))])
    assert (trained_text(main).count("<think>"), trained_text(side).count("<think>")) == (3, 1)
    assert {params["temperature"] for params in script.params} == {1}


async def test_a_rewritten_history_starts_a_row_and_the_export_says_what_that_costs(tmp_path):
    script = Script("<think>A.</think>Hi.")
    episode = await episode_of(ChatPolicy(model_of(script), history=1), 3, out=tmp_path / "run")
    report = await export_run(tmp_path / "run", tmp_path / "rows.jsonl", format="tokens")

    first, second = rows(tmp_path / "rows.jsonl")
    assert episode.notes == [REWRITTEN]
    total = len(first["input_ids"]) + len(second["input_ids"])
    assert any(f"cost {len(script.prompts[2])} of the {total} tokens" in each for each in report.warnings)
    for written, row in zip((first, second), token_rows([episode]), strict=True):
        assert (written["input_ids"], written["logprobs"]) == (list(row.input_ids), list(row.logprobs))


async def test_a_message_that_was_changed_in_place_is_sent_as_changed():
    model, messages = model_of(script := Script("Hi.")), [{"role": "user", "content": "Old."}]
    messages += [(await model.complete(messages)).message, *HELLO]
    messages[0]["content"] = "New."
    await model.complete(messages)
    assert "New." in TOKENIZER.decode(script.prompts[1])


async def test_a_reply_that_was_cut_off_is_closed_by_the_template_outside_the_loss():
    [row] = token_rows([await episode_of(ChatPolicy(model_of(Script(said("Hal", ended=False)))), 2)])
    assert (trained_text(row), row.cut_off) == ("HalHal", True)
    assert "Hal<|im_end|>\n<|im_start|>user\nMore." in TOKENIZER.decode(row.input_ids)


async def test_an_aborted_reply_goes_on_from_its_tokens_with_the_version_of_each_span():
    aborts = [
        said(text, ended=False, finish_reason="abort", version=3) for text in ("ab", "", "cd", *"efghij")
    ]
    script = Script(*aborts, said("!", version=4))
    episode = await episode_of(ChatPolicy(model_of(script, max_tokens=20)), budget=Budget(tokens=10**6))
    [row], start = token_rows([episode]), len(script.prompts[0])

    assert episode.steps[0].action == "abcdefghij!"
    assert script.prompts[2] == script.prompts[0] + [*b"ab"]
    assert [params["max_tokens"] for params in script.params[:4]] == [20, 18, 18, 16]
    assert [(each.start - start, each.end - start, each.version) for each in row.versions] == [
        (0, 10, "3"),
        (10, 12, "4"),
    ]


async def test_a_resume_appends_to_the_ids_that_the_journal_replays(tmp_path):
    script, options = Script("<think>A.</think>Hi."), {"out": tmp_path, "resume": True}
    with pytest.raises(RunStopped):
        await episode_of(ChatPolicy(model_of(script)), 4, budget=Budget(tokens=100), **options)
    assert 0 < len(script.prompts) < 4
    [row] = token_rows([await episode_of(ChatPolicy(model_of(script)), 4, **options)])
    assert (len(script.prompts), trained_text(row).count("<think>")) == (4, 4)


async def test_max_context_cuts_a_reply_short_and_then_ends_the_episode():
    async def fill(prompt_ids, params):
        return [97] * min(params["max_tokens"], 10)

    episode = await episode_of(ChatPolicy(model_of(fill, max_context=80)), 9)
    [row] = token_rows([episode])
    assert (episode.ending, len(row.input_ids) <= 80, row.cut_off) == ("context_overflow", True, True)
    assert all(math.isnan(each) == mask for each, mask in zip(row.logprobs, row.loss_mask, strict=True))


async def test_a_missing_tool_call_does_not_change_the_prompt_in_mid_episode():
    class Game(Say):
        prompt = Prompt(schema={"type": "object"})

    script = Script("Erm.", '<tool_call>{"name": "act", "arguments": {}}</tool_call>')
    episode = await episode_of(ChatPolicy(model_of(script)), 2, Game)
    assert [step.invalid is None for step in episode.steps] == [False, True] * 2
    assert len(token_rows([episode])) == 1


@pytest.mark.parametrize("has_role", [True, False])
async def test_a_second_models_tokens_are_never_trained_on(has_role, caplog):
    async def frozen(prompt_ids, params):
        return said("A summary.")

    async def policy(turn):
        with model_role("summariser" if has_role else "policy"):
            await model_of(frozen).complete(HELLO)
        return (await model_of(Script("Mine.")).complete(HELLO)).text

    found = token_rows([await episode_of(policy)])
    assert [trained_text(row) for row in found] == ["Mine.<|im_end|>"] * has_role
    assert ("inside model_role()" in caplog.text) != has_role


async def test_equal_rewards_have_an_advantage_of_exactly_0():
    policy = ChatPolicy(model_of(Script("Hi.")))
    result = await run_episodes([Task("t")], env=Say, policy=policy, samples=6, scorer=lambda episode: 0.1)
    assert [row.advantage for row in token_rows(result.episodes)] == [0] * 6


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        ("text", "return a list of ids"),
        ([[1, 2]], "return a list of ids"),
        (None, "return a list of ids"),
        (Sampled([1, 2], [-1.0]), "1 logprobs for 2 ids"),
        (Sampled([1], ["low"]), "must be numbers"),
        (Sampled([END], finish_reason="done"), "stop, length or abort"),
    ],
)
async def test_a_bad_answer_from_a_function_fails_the_episode_and_says_why(answer, problem):
    episode = await episode_of(ChatPolicy(model_of(lambda ids, params: answer)))
    assert (episode.error.type, problem in episode.error.message) == ("ContractError", True)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: TokenModel("Qwen/Qwen3-8B"), "samples from a ChatModel"),
        (lambda: TokenModel(Script()), "need the model's tokenizer"),
        (lambda: TokenModel(ChatModel("private-name", base_url="http://127.0.0.1:1/v1")), "--tokenizer"),
        (lambda: TokenModel(ChatModel("openai:gpt-5", api_key="k"), tokenizer="x"), "takes no token ids"),
        (lambda: model_of(lambda ids: ids), "prompt's ids and a dict"),
        (lambda: model_of(Script(), temperature=-1), r"temperature \(--temperature\) must be"),
        (lambda: model_of(Script(), max_context=0), "max_context must be"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_once(make, problem):
    with pytest.raises(ConfigError, match=problem):
        make()


async def test_a_tokenizer_that_does_not_load_stops_the_run(tmp_path):
    with pytest.raises(RunStopped, match="there is no directory"):
        await episode_of(ChatPolicy(TokenModel(Script(), tokenizer=tmp_path / "missing")))


async def test_an_image_is_refused_and_not_dropped():
    async def look(turn):
        await model_of(Script("Hi.")).complete([{"role": "user", "content": [image_part(png())]}])

    assert "reads only text" in (await episode_of(look)).error.message


async def test_a_model_can_be_sent_to_a_worker_and_its_settings_recorded():
    server = ChatModel("org/m", base_url="http://127.0.0.1:1/v1", temperature=0.7, params={"logprobs": True})
    model = pickle.loads(pickle.dumps(TokenModel(server, params={"top_p": 0.9})))
    settings = json.loads(json.dumps(model.settings))
    assert (settings["temperature"], settings["top_p"], settings["exact_tokens"]) == (0.7, 0.9, True)


async def test_two_samples_from_one_history_both_see_its_earlier_reasoning():
    async def solve(context):
        first = await context.model.complete(HELLO)
        messages = [*HELLO, first.message, {"role": "user", "content": "Again."}]
        for _ in range(2):
            await context.model.complete(messages)
        return "Done."

    script = Script("<think>Hm.</think>One.", "Two.", "Three.")
    episode = await episode_of(Agent(solve, model=model_of(script)))
    assert script.prompts[1] == script.prompts[2]
    assert "Hm." in TOKENIZER.decode(script.prompts[2])
    assert [trained_text(row)[-16:] for row in token_rows([episode])] == [
        "|>Two.<|im_end|>",
        "Three.<|im_end|>",
    ]


async def test_a_lone_surrogate_or_a_judge_on_the_same_model_leaves_one_row_and_no_note():
    class Odd(Say):
        async def reset(self):
            return "odd \ud83d"

    async def judge(episode):
        await model.complete([*HELLO, {"role": "assistant", "content": "Hi."}, *HELLO])
        return 1

    async def user(episode):
        await model.complete(HELLO)
        return await judge(episode)

    model = model_of(Script("<think>Hm.</think>Hi."))
    episode = await episode_of(ChatPolicy(model), 3, Odd, scorer=user)
    assert (len(token_rows([episode])), REWRITTEN in episode.notes) == (1, False)


@pytest.mark.parametrize(
    ("sampled", "finish_reason"),
    [(said("ab", finish_reason="abort"), "stop"), (said("abc<|im_start|>", ended=False), "length")],
)
async def test_an_abort_on_the_end_token_has_ended_and_another_special_token_at_the_limit_has_not(
    sampled, finish_reason
):
    reply = await model_of(Script(sampled), max_tokens=4).complete(HELLO)
    assert (reply.call.token_ids, reply.call.finish_reason) == (sampled.token_ids, finish_reason)


async def refuse(prompt):
    raise RuntimeError("all connection attempts failed") from ConnectionRefusedError()


async def test_a_function_that_loses_its_connection_is_waited_for_if_it_has_ever_answered():
    episode = await episode_of(ChatPolicy(model_of(Script("One.", refuse, refuse, "Two."))), 2)
    assert ([step.action for step in episode.steps], episode.retried) == (["One.", "Two."], [])
    assert "waited out an outage" in episode.notes[0]
    with pytest.raises(RunStopped, match="check that its server is running"):
        await episode_of(ChatPolicy(model_of(Script(refuse))))


async def test_a_failed_call_that_the_policy_handles_costs_only_its_own_tokens(tmp_path):
    async def crash(prompt):
        raise RuntimeError("out of memory")

    async def careful(turn):
        try:
            return (await model.complete(HELLO)).text
        except RuntimeError:
            return "Pass."

    model = model_of(Script(said("abc", ended=False, finish_reason="abort"), crash, "Hi."))
    episode = await episode_of(careful, 2, out=tmp_path / "run")
    assert [trained_text(row) for row in token_rows([episode])] == ["Hi.<|im_end|>"]
    await rescore_run(tmp_path / "run", scorer=lambda _: 1, out=tmp_path / "again")
    for run in ("run", "again"):
        report = await export_run(tmp_path / run, tmp_path / f"{run}.jsonl", format="tokens")
        assert any("had 3 sampled tokens more" in warning for warning in report.warnings), report.warnings
