"""Other people's agents, unchanged, on the gateway."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from actors import Agent, Budget, ChatModel, Task, final_answer, load_environment, open_run, run_episodes
from actors.envs.datasets.chat import ask
from tests.conftest import ROOT
from tests.providers import Call, Says, Silence, provider
from tests.real.conftest import CACHE
from tests.real.offline_agent import KEY, SHELLS, TOKENS

pytestmark = pytest.mark.heavy

OWN_API = {
    "on_openai_chat": "chat",
    "on_openai_responses": "responses",
    "on_anthropic": "messages",
    "on_agents_sdk": "responses",
    "on_langgraph": "chat",
    "mini-swe-agent": "chat",
    "codex": "responses",
    "opencode": "chat",
}
TRANSLATED = [
    ("on_openai_chat", "messages"),
    ("on_openai_responses", "chat"),
    ("on_anthropic", "chat"),
    ("on_agents_sdk", "messages"),
    ("codex", "chat"),
    ("opencode", "responses"),
]


def play_offline(name, api, out):
    """The agent gets a cleared environment, a scratch home, and no network but the test's servers."""
    if not (unshare := shutil.which("unshare")):
        pytest.skip("these agents are run only in a network namespace, which needs Linux")
    node = Path(shutil.which("node")).resolve().parent
    path = os.pathsep.join(map(str, [CACHE / "agents" / "bin", node, "/usr/bin", "/bin"]))
    ended = subprocess.run(
        [
            unshare,
            "--map-root-user",
            "--net",
            sys.executable,
            "-m",
            "tests.real.offline_agent",
            name,
            api,
            out,
        ],
        env={"PATH": path, "HOME": str(out), "PROVIDER": KEY},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert ended.returncode == 0, ended.stderr
    return open_run(out / "run"), json.loads((out / "server.json").read_text())


@pytest.mark.parametrize(("name", "api"), [*OWN_API.items(), *TRANSLATED])
def test_an_agent_finishes_a_task_with_tools_and_resumes_in_the_middle(name, api, tmp_path):
    run, server = play_offline(name, api, tmp_path)
    [episode], spend = run.episodes, run.summary.spend

    assert episode.error is None
    assert final_answer(episode) == "It is 7."
    assert (server["before"], server["turns"]) == (2, 3)
    assert (spend.calls, spend.replayed_calls) == (3, 2)
    assert (spend.input_tokens, spend.output_tokens) == (3 * TOKENS.input, 3 * TOKENS.output)
    # The stand-in takes only the fields in OpenAI's SDK, and this one is Codex's own.
    assert [refusal for refusal in server["refused"] if "client_metadata" not in refusal] == []

    [conversation] = episode.trace.conversations()
    roles = [message["role"] for message in conversation.messages]
    assert roles[-5:] == ["assistant", "tool", "assistant", "tool", "assistant"]
    assert len(episode.trace.messages) == len(roles)
    assert [program.exit_status for program in episode.trace.programs] == [0]
    assert all(KEY.encode() not in path.read_bytes() for path in (tmp_path / "run").iterdir())


FIX = "sed -i 's/total=1/total=0/; s/total \\* number/total + number/' sum.sh"
PATCH = """apply_patch '*** Begin Patch
*** Update File: sum.sh
@@
-total=1
+total=0
@@
-    total=$((total * number))
+    total=$((total + number))
*** End Patch'"""


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("name", "command"),
    [("mini-swe-agent", FIX), ("codex", PATCH), ("opencode", FIX)],
    ids=lambda each: each[:14],
)
async def test_a_preset_solves_a_terminal_task_inside_its_sandbox(name, command, monkeypatch):
    """The sandbox gives it a cleared environment, a scratch home, and no network but the gateway."""

    def fixer(body):
        tools = {tool["function"]["name"] for tool in body["tools"]}
        shell, submit = (
            next(each for each in SHELLS if each in tools),
            "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
        )
        if body["messages"][-1]["role"] != "tool":
            return Says("Fixing.", calls=[Call(shell, {SHELLS[shell]: command})])
        return Says("Fixed.", calls=[Call("bash", {"command": submit})] * (submit in json.dumps(body)))

    monkeypatch.setenv("PATH", f"{CACHE / 'agents' / 'bin'}{os.pathsep}{os.environ['PATH']}")
    env = await load_environment(f"harbor:{ROOT}/examples/terminal_tasks/fix-script")
    async with provider(fixer) as server:
        policy = Agent(name, model=ChatModel("my-model", base_url=server.url))
        result = await run_episodes(env=env, policy=policy, sandbox="bubblewrap")
    [episode] = result.episodes
    assert episode.error is None
    assert (episode.reward, final_answer(episode), server.turns) == (1, "Fixed.", 2)


@pytest.mark.anyio
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_an_sdk_agent_runs_on_llama_cpp(llama_server, api):
    from openai import AsyncOpenAI

    told = []

    async def solve(context):
        async with AsyncOpenAI(base_url=context.base_url, api_key=context.api_key) as client:
            messages = context.messages
            for _ in range(2):
                told.append(await client.chat.completions.create(model="gpt-4o", messages=messages))
                messages = [
                    *messages,
                    told[-1].choices[0].message,
                    {"role": "user", "content": "Say it again."},
                ]
        return told[-1].choices[0].message.content

    model = ChatModel("smol", base_url=llama_server, api=api, temperature=0, max_tokens=24)
    tasks = [Task("1", "What is the capital of France?")]
    result = await run_episodes(tasks, env=ask, policy=Agent(solve, model=model))

    [episode], spend = result.episodes, result.summary.spend
    assert "Paris" in told[0].choices[0].message.content
    assert final_answer(episode) == told[1].choices[0].message.content.strip()
    assert spend.input_tokens == sum(each.usage.prompt_tokens for each in told) > 0
    assert spend.output_tokens == sum(each.usage.completion_tokens for each in told) > 0
    assert [len(each.messages) for each in episode.trace.conversations()] == [4]


@pytest.mark.anyio
@pytest.mark.parametrize("as_program", [False, True])
async def test_the_example_agent_uses_its_tool(as_program):
    from examples import calculator_agent

    agent = [sys.executable, calculator_agent.__file__, "{prompt}"] if as_program else calculator_agent.solve
    script = (
        Says(calls=[Call("multiply", {"numbers": [6, 7]})]),
        lambda body: Says(body["messages"][-1]["content"]),
    )
    async with provider(*script) as server:
        policy = Agent(agent, model=ChatModel("m", base_url=server.url))
        result = await run_episodes([Task("1", "What is 6 times 7?")], env=ask, policy=policy)
    assert final_answer(result.episodes[0]) == "42"


def sdk_call(sdk, context, **options):
    """The SDK's client, and a function that makes one call with it."""
    import anthropic
    import openai

    options |= {"base_url": context.base_url, "api_key": context.api_key}
    if sdk == "anthropic":
        client = anthropic.AsyncAnthropic(**options)
        return client, lambda: client.messages.create(model="any", max_tokens=99, messages=context.messages)
    client = openai.AsyncOpenAI(**options)
    return client, lambda: client.chat.completions.create(model="any", messages=context.messages)


@pytest.mark.anyio
@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
async def test_an_sdks_retry_joins_the_call_in_flight(sdk, monkeypatch):
    from actors.agents.session import Session

    silence, submit, tries = Silence(after=0), Session.submit, []

    def answer_once_it_has_retried(session, request, *, is_retry):
        tries.append(is_retry)
        if is_retry:
            silence.until.set()
        return submit(session, request, is_retry=is_retry)

    async def solve(context):
        client, call = sdk_call(sdk, context, timeout=1, max_retries=5)
        async with client:
            return (await call()).model

    monkeypatch.setattr(Session, "submit", answer_once_it_has_retried)
    async with provider(Says("Late.", fault=silence)) as server:
        policy = Agent(solve, model=ChatModel("m", base_url=server.url))
        result = await run_episodes([Task("1", "Hi.")], env=ask, policy=policy)
    assert tries[:2] == [False, True]
    assert (final_answer(result.episodes[0]), server.turns, result.summary.spend.calls) == ("m", 1, 1)


@pytest.mark.anyio
@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
async def test_an_sdk_does_not_retry_a_spent_budget(sdk):
    errors = []

    async def solve(context):
        client, call = sdk_call(sdk, context)
        async with client:
            try:
                for _ in range(60):
                    await call()
            except Exception as error:
                errors.append(error)
                raise

    async with provider(Says("More.")) as server:
        policy = Agent(solve, model=ChatModel("m", base_url=server.url))
        result = await run_episodes(
            [Task("1", "Hi.")], env=ask, policy=policy, episode_budget=Budget(tokens=30)
        )
    [error], [episode] = errors, result.episodes
    assert (error.status_code, error.request.headers["x-stainless-retry-count"]) == (400, "0")
    assert (server.turns, episode.ending, episode.reward) == (3, "token_budget", 0)
