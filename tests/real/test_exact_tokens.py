"""`TokenModel` against real llama.cpp, a real checkpoint, and the chat templates that TRL ships."""

import json
import math
import re
import subprocess
import sys
from importlib.resources import files
from itertools import product

import aiohttp
import pytest
from aiohttp import web

from actors import (
    ChatModel,
    ChatPolicy,
    LocalModel,
    ModelError,
    Prompt,
    RunStopped,
    Step,
    Task,
    TokenModel,
    run_episodes,
    token_rows,
    tool_environment,
)
from actors.models.template import ChatTemplate
from tests.conftest import ROOT
from tests.real.test_chat_templates import SMOL, no_telemetry, tokenizer_with  # noqa: F401
from tests.training.support import rows

pytestmark = [pytest.mark.heavy, pytest.mark.anyio, pytest.mark.filterwarnings("ignore")]


class Chat:
    prompt = Prompt(system="Be brief.")

    def __init__(self, task):
        self.questions = iter(task.input)

    async def reset(self):
        return next(self.questions)

    async def step(self, reply):
        question = next(self.questions, None)
        return Step(question, reward=1, terminated=question is None)


QUESTIONS = [Task("t", ["Name a colour.", "Tell a long story.", "Repeat: 🙂 漢字", "Say yes."])]


@pytest.fixture
async def watched(llama_server):
    """The server behind a relay, and each pair of request and reply that it answered."""
    seen = []

    async def relay(request):
        url = llama_server.removesuffix("/v1") + request.path
        async with aiohttp.request("POST", url, json=(body := await request.json())) as response:
            content = await response.read()
        if request.path == "/completion":
            seen.append((body, json.loads(content)))
        return web.Response(body=content, status=response.status, content_type="application/json")

    app = web.Application()
    app.router.add_post("/{path:.*}", relay)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    yield f"http://127.0.0.1:{runner.addresses[0][1]}/v1", seen
    await runner.cleanup()


async def test_an_episode_on_llama_cpp_is_one_row_of_what_the_server_read_and_sampled(watched):
    url, seen = watched
    model = TokenModel(ChatModel(SMOL, base_url=url, retries=0), max_tokens=16, params={"seed": 3})
    [row] = token_rows((await run_episodes(QUESTIONS, env=Chat, policy=ChatPolicy(model))).episodes)

    tokenizer = tokenizer_with("smollm2")
    assert len(seen) == len(row.versions) == 4
    for (request, reply), span in zip(seen, row.versions, strict=True):
        assert (list(row.input_ids[: span.start]), span.start) == (
            request["prompt"],
            reply["tokens_evaluated"],
        )
        assert reply["prompt"] == tokenizer.decode(request["prompt"])  # The server's own account.
        assert list(row.input_ids[span.start : span.end]) == reply["tokens"]
        known = [each for each in row.logprobs[span.start : span.end] if not math.isnan(each)]
        assert known == [entry["logprob"] for entry in reply["completion_probabilities"]]
    assert (sum(row.loss_mask), row.cut_off) == (sum(reply["tokens_predicted"] for _, reply in seen), True)


async def test_llama_cpp_shows_another_tokenizer_and_a_full_context(llama_server):
    tokenizer = tokenizer_with("smollm2")
    server = ChatModel("m", base_url=llama_server, max_tokens=2)
    long = [Task("t", ["Hi.", "word " * 3000])]
    result = await run_episodes(long, env=Chat, policy=ChatPolicy(TokenModel(server, tokenizer=tokenizer)))
    assert result.episodes[0].ending == "context_overflow"

    tokenizer.encode = lambda text, **_: [*text.encode()]
    with pytest.raises(RunStopped, match="tokenizer is not the one"):
        await run_episodes(long, env=Chat, policy=ChatPolicy(TokenModel(server, tokenizer=tokenizer)))


def test_the_command_records_and_exports_exact_tokens(llama_server, tmp_path):
    run = ["run", ROOT / "examples/questions.csv", "-n", "2", "-k", "2", "--out", "run", "--max-tokens", "4"]
    run += ["--scorer", "text"]
    run += ["--model", "m", "--base-url", llama_server, "--exact-tokens", "--tokenizer", SMOL]
    for arguments in (run, ["export", "run", "rows.jsonl", "--format", "tokens"]):
        subprocess.run([sys.executable, "-m", "actors", *arguments], cwd=tmp_path, check=True)
    assert [0 < sum(row["loss_mask"]) <= 4 for row in rows(tmp_path / "rows.jsonl")] == [True] * 4


async def test_a_checkpoints_logprobs_are_those_of_the_row_read_in_one_pass():
    import torch
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    model = TokenModel(LocalModel.from_network(network, tokenizer_with("smollm2")), max_tokens=5)
    [episode] = (await run_episodes(QUESTIONS, env=Chat, policy=ChatPolicy(model))).episodes
    [row] = token_rows([episode])

    ids, mask = torch.tensor(row.input_ids), torch.tensor(row.loss_mask, dtype=torch.bool)
    with torch.no_grad():
        own = network(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
    assert torch.allclose(own[mask[1:]], torch.tensor(row.logprobs)[mask], atol=0.01)
    assert {call.dropped for call in episode.model_calls()} == {()}


def add(a: int, b: int) -> int:
    """Adds."""
    return a + b


QWEN = "<think>\nStep {n}.\n</think>\n\n<tool_call>\n"
QWEN += '{{"name":"add","arguments":{{"a":{n},"b":100}}}}\n</tool_call><|im_end|>'
QWEN_XML = "Step {n}.\n</think>\n\n<tool_call>\n<function=add>\n<parameter=a>\n{n}\n</parameter>\n"
QWEN_XML += "<parameter=b>\n100\n</parameter>\n</function>\n</tool_call><|im_end|>"
LLAMA = '<think>Step {n}.</think><|python_tag|>{{"name":"add","parameters":{{"a":{n},"b":100}}}}<|eom_id|>'
MARKERS = ["<|eot_id|>", "<|eom_id|>", "<|python_tag|>", "<|start_header_id|>", "<|end_header_id|>"]


@pytest.mark.parametrize(
    ("template", "call", "result"),
    [
        *(
            (name, QWEN, "<tool_response>\n{}\n</tool_response><|im_end|>")
            for name in ("qwen3", "qwen3_training", "qwen2_5")
        ),
        ("qwen3_5_think", QWEN_XML, "<tool_response>\n{}\n</tool_response><|im_end|>"),
        *((name, LLAMA, 'ipython<|end_header_id|>\n\n"{}"<|eot_id|>') for name in ("llama3_1", "llama3_2")),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
async def test_an_8_turn_tool_loop_with_thinking_is_one_row(template, call, result):
    tokenizer = tokenizer_with(template, *MARKERS)
    replies = [call.format(n=n) for n in range(7)] + ["So.</think>Done." + call[call.rindex("<|") :]]
    script = iter(tokenizer.encode(reply, add_special_tokens=False) for reply in replies)
    model = TokenModel(lambda prompt_ids, params: next(script), tokenizer=tokenizer)
    env = tool_environment([add], scorer=lambda episode: 1)
    [episode] = (await run_episodes([Task("t", "Count.")], env=env, policy=ChatPolicy(model))).episodes
    [row] = token_rows([episode])

    assert [
        tokenizer.decode(row.input_ids[span.start : span.end].tolist()) for span in row.versions
    ] == replies
    assert all(result.format(100 + n) in tokenizer.decode(row.input_ids.tolist()) for n in range(7))
    assert [each.reasoning for each in episode.model_calls()] == [f"Step {n}." for n in range(7)] + ["So."]
    assert episode.steps[-1].action["content"] == "Done."


SPECIAL = re.compile(r"<[\w\u2581]*(?:[|\uff5c]|turn)[\w\u2581|\uff5c]*>")


def test_what_is_appended_is_how_each_template_ends_the_whole_chat():
    """After its own reply, the model reads what a chat server would have shown it."""
    tools = list(tool_environment([add]).prompt.tools)
    calls = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
        for n in (1, 2)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"Sum {call['id']}"} for call in calls]
    earlier = [{"role": role, "content": f"Said by {role}."} for role in ("user", "assistant") * 2]
    cases = [
        (None, {"role": "assistant", "content": "Yes."}, [{"role": "user", "content": "Why?"}]),
        (tools, {"role": "assistant", "content": "", "tool_calls": calls[:1]}, results[:1]),
        (tools, {"role": "assistant", "content": "", "tool_calls": calls}, results),
    ]
    sources = {
        path.name: path.read_text("utf-8") for path in (files("trl") / "chat_templates").glob("*.jinja")
    }
    special = {token for text in sources.values() for token in SPECIAL.findall(text)}
    tokenizer, appended = tokenizer_with("qwen3", *sorted(special)), set()
    for (name, tokenizer.chat_template), (offered, reply, new) in product(sorted(sources.items()), cases):
        template = ChatTemplate(tokenizer)
        try:
            whole = template.decode(template.encode([*earlier, earlier[0], reply, *new], offered))
        except ModelError:
            continue
        if (added := template.encode_after(reply, None, new, offered)) is not None:
            appended.add(name)
            text = template.decode(added)
            assert [each["content"] in text for each in new] == [each["content"] in whole for each in new], (
                name
            )
            # Llama's template cannot show two calls in a reply, so the whole chat has them in two.
            assert whole.endswith(text) or (name.startswith("llama3") and len(new) == 2), name
    assert len(appended) > 0.8 * len(sources)
