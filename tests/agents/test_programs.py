"""Agents that are programs: arguments, environment, output, and leaving no process behind."""

import json
import os
import shlex
import signal
import sys
from collections import Counter

import anyio
import pytest

from actors import Agent, ConfigError, Limits, Runtime, Task, final_answer, image_part, open_run, run_episodes
from actors.agents.places import Host
from actors.envs.datasets.chat import ask
from tests.agents.support import KEY, PROGRAM, is_running, model_at, run, tasks, user
from tests.agents.test_agent import PNG, Echo
from tests.providers import Says, provider

pytestmark = pytest.mark.anyio
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
AWKWARD = "-x $(touch made) `touch made`; {prompt_file} \"q\" 'q' \\ é 🙂\r\nend"


async def described(*arguments, prompt="Hi.", model=None, **options):
    policy = Agent([*PROGRAM, "describe", *arguments], model=model or Echo(), **options)
    [episode] = (await run_episodes([Task("1", prompt)], env=ask, policy=policy)).episodes
    return episode.error.message if episode.error else json.loads(final_answer(episode))


async def test_the_prompt_is_one_argument_and_never_meets_a_shell(tmp_path):
    seen = await described("{prompt}", "--task={prompt}", '{"a": 1}', prompt=AWKWARD, cwd=tmp_path)
    assert seen["arguments"] == [AWKWARD, f"--task={AWKWARD}", '{"a": 1}']
    assert (seen["stdin"], seen["cwd"], os.listdir(tmp_path)) == ("", str(tmp_path), [])  # noqa: PTH208


async def test_a_prompt_of_any_size_comes_in_a_file_that_is_removed_or_on_standard_input():
    prompt = "long \0" * 40_000
    [(path, content)] = (await described("{prompt_file}", prompt=prompt))["files"].items()
    assert content == prompt
    assert not await anyio.Path(path).parent.exists()
    assert (await described(prompt=prompt))["stdin"] == prompt


@pytest.mark.parametrize("prompt", ["a\0b", "long" * 600_000], ids=["nul", "long"])
async def test_a_prompt_that_no_argument_can_hold_names_the_remedy(prompt):
    assert "use {prompt_file}" in await described("{prompt}", prompt=prompt)


async def test_an_image_is_a_file_that_the_prompt_names():
    task = Task("1", [user([image_part(PNG), {"type": "text", "text": "What is it?"}])])
    script = "import sys; print(open(sys.argv[1].split()[1][:-1], 'rb').read())"
    policy = Agent([sys.executable, "-c", script, "{prompt}"], model=Echo())
    assert final_answer((await run_episodes([task], env=ask, policy=policy)).episodes[0]) == repr(PNG)


async def test_it_gets_the_gateways_variables_and_no_secret(monkeypatch):
    planted = (
        "OPENAI_API_KEY",
        "GEMINI_API_KEY",
        "HF_TOKEN",
        "AWS_SECRET_ACCESS_KEY",
        "ANTHROPIC_AUTH_TOKEN",
        *("OPENAI_API_KEY2", "OPENAI_API_KEYS", "PGPASSWORD", "GIT_CONFIG_COUNT", "GIT_CONFIG_VALUE_0"),
    )
    for name in planted:
        monkeypatch.setenv(name, "planted")
    for name, value in {"ODD": f"Bearer {KEY}", "MAX_TOKENS": "9", "OPENAI_API_BASE": "planted"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("no_proxy", "example.test")
    async with provider(Says("Hi.")) as server:
        env = (await described(model=model_at(server), env={"SEARCH_API_KEY": "given"}))["env"]
    assert "planted" not in json.dumps(env)
    assert env.keys().isdisjoint({"ODD", *planted[1:]})
    assert (env["MAX_TOKENS"], env["SEARCH_API_KEY"], env["NO_PROXY"]) == (
        "9",
        "given",
        "example.test,127.0.0.1",
    )
    assert env["OPENAI_BASE_URL"] == env["OPENAI_API_BASE"] == env["ANTHROPIC_BASE_URL"] + "/v1"
    assert env["OPENAI_API_KEY"] == env["ANTHROPIC_API_KEY"]


async def test_a_key_that_the_agent_finds_in_a_file_reaches_no_request_or_record(tmp_path):
    await anyio.Path(tmp_path, ".env").write_text(f"OPENAI_API_KEY={KEY}")
    async with provider(Says("Seen.")) as server:
        result = await run([*PROGRAM, "leak", tmp_path / ".env"], model_at(server), out=tmp_path / "run")
        with pytest.raises(ConfigError, match="holds the model's key"):
            Agent(["my-agent", f"--key={KEY}"], model=model_at(server))
    assert final_answer(result.episodes[0]) == "Seen. OPENAI_API_KEY=[key]"
    assert KEY not in json.dumps(server.bodies) + "".join(path.read_text() for path in result.path.iterdir())


@pytest.mark.parametrize(
    ("script", "status", "message"),
    [
        ("echo half; echo oops >&2; exit 3", 3, "the agent exited with status 3: oops"),
        ("kill -9 $$", -9, "the agent was killed by signal 9, and printed nothing"),
        ("echo 'set SEARCH_API_KEY'; exit 1", 1, "which --agent-env SEARCH_API_KEY (env=) undoes"),
    ],
)
async def test_a_crash_fails_the_episode_and_is_recorded(script, status, message, monkeypatch):
    monkeypatch.setenv("SEARCH_API_KEY", "1")
    [episode] = (await run(["sh", "-c", script], Echo())).episodes
    assert episode.error.message.endswith(message)
    assert (episode.reward, episode.trace.programs[0].exit_status) == (None, status)


async def test_only_the_end_of_a_flood_of_output_is_kept():
    script = "import os\nfor fd in (2, 1): os.write(fd, b'\\xff' + b'x' * 3_000_000 + b'end')"
    [episode] = (await run([sys.executable, "-c", script], Echo())).episodes
    [program] = episode.trace.programs
    assert program.stdout == program.stderr == "x" * 3997 + "end"
    assert len(final_answer(episode)) == 2**20
    assert "the agent printed over 1 MiB, so its answer is the end" in episode.notes


@pytest.mark.parametrize(
    ("command", "problem"),
    [("no-such-agent", "there is no program"), ("codex", "npm install -g"), (__file__, "is not executable")],
)
async def test_a_program_that_cannot_run_is_refused_before_any_episode(command, problem, tmp_path):
    with pytest.raises(ConfigError, match=problem):
        await run(Agent(command, model=Echo(), env={"PATH": str(tmp_path)}), None, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def running_in(folder):
    return [pid for pid in os.listdir(folder) if is_running(pid)]  # noqa: PTH208


@on_linux
@pytest.mark.parametrize("ending", ["exit", "deadline", "cancel"])
async def test_nothing_that_a_program_started_outlives_it(ending, tmp_path):
    asked = anyio.Event()

    async def reply(body):
        asked.set()
        return Says("Hi.") if ending == "exit" else await anyio.sleep_forever()

    async with provider(reply) as server, Runtime(Limits(policy_timeout=60)) as runtime:
        policy = Agent([*PROGRAM, "spawn", tmp_path, "{prompt}", "1"], model=model_at(server))
        async with runtime.stream(
            tasks(), env=ask, policy=policy, out=tmp_path.with_suffix(".run")
        ) as episodes:
            await asked.wait()
            if ending == "deadline":  # As the stage's timer does.
                next(iter(runtime._context.policy_stage._calls)).cancel()
            if ending != "cancel":
                await anext(episodes)
    [episode] = open_run(episodes.path).episodes
    assert (len(os.listdir(tmp_path)), running_in(tmp_path)) == (4, [])  # noqa: PTH208
    assert episode.stop == {"exit": "terminated", "deadline": "error", "cancel": "cancelled"}[ending]
    [program] = episode.trace.programs
    assert (program.exit_status, program.stderr[:8]) == (0 if ending == "exit" else None, "started\n")


@on_linux
@pytest.mark.parametrize("workers", [[], ["--workers", "2"]], ids=["alone", "workers"])
async def test_after_kill_9_among_32_agents_no_process_is_left_and_only_calls_in_flight_repeat(
    workers, tmp_path
):
    held, all_held, asked = set(), anyio.Event(), Counter()

    async def reply(body):
        prompt, turn = body["messages"][0]["content"], len(body["messages"]) // 2
        asked[prompt, turn] += 1
        if turn == int(prompt) % 4 and not all_held.is_set():
            held.add((prompt, turn))
            if len(held) == 32:
                all_held.set()
            await anyio.sleep_forever()
        return Says(f"{prompt} {turn}")

    (pids := tmp_path / "pids").mkdir()
    rows = (json.dumps({"question": str(number), "answer": f"{number} 3"}) for number in range(32))
    (tmp_path / "tasks.jsonl").write_text("\n".join(rows))
    async with provider(reply) as server:
        agent = shlex.join([*PROGRAM, "spawn", str(pids), "{prompt}", "4"])
        command = [sys.executable, "-m", "actors", "run", tmp_path / "tasks.jsonl", "--agent-command", agent]
        command += ["--model", "m", "--base-url", server.url, "--scorer", "exact", *workers]
        command += ["--out", tmp_path / "run", "--resume"]
        async with await anyio.open_process(command, stdout=None, stderr=None) as engine:
            try:
                with anyio.fail_after(90):
                    await all_held.wait()
                assert len(running_in(pids)) == 4 * 32
            finally:
                engine.send_signal(signal.SIGKILL)
        with anyio.fail_after(20):
            while running_in(pids):  # noqa: ASYNC110
                await anyio.sleep(0.05)
        run_id = json.loads((tmp_path / "run" / "run.json").read_text())["id"]
        await anyio.run_process(command)

    assert {call for call, count in asked.items() if count > 1} == held
    assert sum(asked.values()) == 32 * 4 + 32
    summary = open_run(tmp_path / "run").summary
    assert (summary.scored, summary.reward.mean, summary.spend.calls) == (32, 1, 32 * 4)
    assert running_in(pids) == []
    assert not list(Host(run_id, "").folder.parent.glob(f"episode-{run_id}-*"))
