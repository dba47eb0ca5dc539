"""Sandboxes in a run: the stage, final grading, the ready tools, state, and resuming."""

import sqlite3
import sys
from dataclasses import replace

import anyio
import pytest

from actors import (
    Agent,
    Budget,
    ChatPolicy,
    CommandResult,
    ConfigError,
    Environment,
    Limits,
    RunStopped,
    Sandbox,
    SandboxError,
    SandboxSpec,
    Score,
    Step,
    Task,
    Workers,
    current_sandbox,
    final_answer,
    isolated_env,
    open_run,
    run_episodes,
    sandbox_tools,
    tool_environment,
)
from actors.envs.datasets.chat import ask
from tests.agents.support import PROGRAM, model_at, tasks
from tests.providers import Call, Says, provider
from tests.sandboxes.conftest import sleepers, until

pytestmark = pytest.mark.anyio


class Counter:
    """Its state is the number of steps taken, and it never ends by itself."""

    def __init__(self, task):
        self.count, self.grades = 0, 0

    def reset(self):
        return 0

    def step(self, action):
        self.count += 1
        return Step(self.count, reward=100)

    def grade_final_state(self):
        self.grades += 1
        return Score(self.count, explanation=f"graded {self.grades} time")


async def two_steps_then(turn):
    if len(turn.history) == 2 and turn.task_id == "hang":
        await anyio.sleep_forever()
    if len(turn.history) == 2 and turn.task_id == "raise":
        raise RuntimeError("the policy broke")
    return "go"


@pytest.mark.parametrize("env", [Counter, isolated_env(Counter)])
async def test_the_final_state_is_graded_once_however_play_ends(env, tmp_path):
    options = {"max_turns": 3, "episode_budget": Budget(seconds=3), "out": tmp_path / "run"}
    given = [Task(name, 0) for name in ("play", "hang", "raise")]
    await run_episodes(given, env=env, policy=two_steps_then, **options)
    episodes = open_run(tmp_path / "run").episodes
    assert [(each.ending, each.reward, each.grade["reward"]) for each in episodes] == [
        ("max_turns", 3, 3),
        ("time_budget", 2, 2),
        (None, None, 2),
    ]
    assert {each.grade["explanation"] for each in episodes} == {"graded 1 time"}


async def test_a_scorer_reads_the_grade_and_a_grader_that_fails_gives_no_zero():
    class Broken(Counter):
        def grade_final_state(self):
            raise RuntimeError("no grade")

    options = {
        "policy": two_steps_then,
        "max_turns": 1,
        "scorer": lambda episode: episode.grade["reward"] / 2,
    }
    [halved] = (await run_episodes(tasks(), env=Counter, **options)).episodes
    [failed] = (await run_episodes(tasks(), env=Broken, **options)).episodes
    assert (halved.reward, failed.reward, failed.error.stage) == (0.5, None, "env")


def calling(*calls):
    """A script for a provider: each call in a reply of its own, and then an answer."""

    def answer(body):
        done = sum(message["role"] == "tool" for message in body["messages"])
        return Says(calls=[Call(*calls[done])]) if done < len(calls) else Says("Done.")

    return answer


def results_of(episode):
    return [message["content"] for step in episode.steps for message in step.observation]


async def test_the_ready_tools(backend):
    script = calling(
        ("write_file", {"path": "a/b.py", "content": "x = 1\nprint(x, x)\n"}),
        ("edit_file", {"path": "a/b.py", "old": "x", "new": "y"}),
        ("edit_file", {"path": "a/b.py", "old": "= 1", "new": "= 2"}),
        ("read_file", {"path": "a/b.py", "last_line": 1}),
        ("read_file", {"path": "missing"}),
        ("bash", {"command": "python3 a/b.py; read line; echo oops >&2; exit 4"}),
        ("python", {"code": "import a.b"}),
        ("bash", {"command": "echo begun; sleep 50"}),
    )
    async with provider(script) as server:
        env = tool_environment(sandbox_tools(timeout=3), tasks=tasks())
        result = await run_episodes(env=env, policy=ChatPolicy(model_at(server)), sandbox=backend)
    wrote, twice, edited, read, missing, *ran = results_of(result.episodes[0])
    assert (wrote, edited, read) == ("Wrote a/b.py.", "Edited a/b.py.", "x = 2")
    assert "more than once" in twice
    assert "no such file" in missing
    assert ran == ["2 2\noops\n[Exit status 4]", "2 2", "begun\n[The command was killed at its time limit.]"]


class Shop:
    closed = 0

    def __init__(self, task):
        self._database = sqlite3.connect(":memory:")
        self._database.execute("create table orders (item)")

    def order(self, item: str) -> int:
        """Orders an item, and returns the number of orders."""
        self._database.execute("insert into orders values (?)", [item])
        return self.grade_final_state()

    def grade_final_state(self):
        return self._database.execute("select count(*) from orders").fetchone()[0]

    def close(self):
        self._database.close()
        Shop.closed += 1


async def test_tools_hold_state_for_one_episode(monkeypatch):
    monkeypatch.setattr(Shop, "closed", 0)
    async with provider(calling(*[("order", {"item": "bolt"})] * 2)) as server:
        env = tool_environment(state=Shop, tasks=tasks(5))
        result = await run_episodes(env=env, policy=ChatPolicy(model_at(server)))
    assert [(results_of(each), each.reward) for each in result.episodes] == [(["1", "2"], 2)] * 5
    assert ([tool["function"]["name"] for tool in server.bodies[0]["tools"]], Shop.closed) == (["order"], 5)


async def test_a_resume_replays_the_commands_in_a_fresh_sandbox(backend, tmp_path):
    script = calling(*[("bash", {"command": "echo line >> file; wc -l < file"})] * 3)
    async with provider(script) as server:
        env = tool_environment(sandbox_tools("bash"), tasks=tasks())
        options = {"policy": ChatPolicy(model_at(server)), "sandbox": backend, "out": tmp_path / "run"}
        with pytest.raises(RunStopped):
            await run_episodes(env=env, **options, budget=Budget(tokens=20))
        before, result = server.turns, await run_episodes(env=env, **options, resume=True)
    assert results_of(result.episodes[0]) == ["1", "2", "3"]
    assert 0 < before == result.summary.spend.replayed_calls < server.turns == 4


async def test_leaving_a_run_removes_its_sandboxes(backend, mark):
    async with provider(calling(("bash", {"command": f"sleep {mark}"}))) as server:
        env = tool_environment(sandbox_tools("bash"), tasks=tasks(3))

        async def play():
            await run_episodes(env=env, policy=ChatPolicy(model_at(server)), sandbox=backend)

        async with anyio.create_task_group() as running:
            running.start_soon(play)
            await until(lambda: len(sleepers(mark)) == 3)
            running.cancel_scope.cancel()
    assert not sleepers(mark)


class Hosted(Sandbox):
    """A plugin's back end. Its working directory says how it misbehaves."""

    async def start(self):
        if self.spec.workdir == "/hangs":
            await anyio.sleep_forever()
        await anyio.sleep(0.05 * (self.spec.workdir == "/slow"))

    async def execute(self, command):
        if self.spec.workdir == "/breaks":
            raise SandboxError("the machine went away")
        return CommandResult(0, b"hosted")

    async def close(self):
        pass


class Swallows:
    def __init__(self, task):
        pass

    async def reset(self):
        try:
            return (await current_sandbox().run("true")).stdout
        except SandboxError:
            return "hidden"

    async def step(self, action):
        return Step("", terminated=True)


HOSTED = {
    "env": Environment(factory=Swallows, sandbox=lambda task: SandboxSpec(workdir=task.input)),
    "policy": two_steps_then,
    "sandbox": f"{__name__}:Hosted",
}


async def test_a_broken_sandbox_fails_its_episode_and_is_never_a_zero():
    given = [Task(name, name) for name in ("/works", "/breaks", "/hangs")]
    works, *failed = (await run_episodes(given, **HOSTED, limits=Limits(sandbox_timeout=0.5))).episodes
    assert (works.initial, works.reward) == ("hosted", 0)
    assert [(each.error.stage, each.reward) for each in failed] == [("sandbox", None)] * 2


@pytest.mark.parametrize("limit", ["sandbox", "open_sandboxes"])
async def test_sandboxes_can_be_named_as_the_bottleneck(limit):
    given = [Task(str(number), "/slow") for number in range(12)]
    result = await run_episodes(given, **HOSTED, limits=Limits(**{limit: 1}))
    assert result.summary.pace.bottleneck.stage == limit


async def test_with_no_back_end_a_run_is_refused_before_it_starts(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "/nowhere")
    env = tool_environment(sandbox_tools(), tasks=tasks())
    with pytest.raises(ConfigError, match="there is no sandbox here"):
        await run_episodes(env=env, policy=two_steps_then, out=tmp_path / "run")


@pytest.mark.parametrize("workers", [None, Workers(2)])
async def test_an_agents_program_inside_reaches_the_gateway_and_nothing_else(backend, workers, monkeypatch):
    monkeypatch.setenv("PLANTED", "the secret")
    python = sys.executable if backend.backend == "bubblewrap" else "python3"
    async with provider(Says("Hello.")) as server:
        script = (
            f'{python} "$1" chat "$2" 2; echo "$PLANTED"; '
            f'OPENAI_BASE_URL={server.url} {python} "$1" chat Hi 1 2>&1 | tail -n 1'
        )
        agent = Agent(["sh", "-c", script, "sh", PROGRAM[-1], "{prompt}"], model=model_at(server))
        result = await run_episodes(tasks(2), env=ask, policy=agent, sandbox=backend, workers=workers)
    assert {final_answer(each) for each in result.episodes} == {
        "Hello.\n\nConnectionRefusedError: [Errno 111] Connection refused"
    }
    assert server.turns == result.summary.spend.calls == 4


async def test_an_agent_that_runs_out_of_time_is_stopped_and_its_work_is_graded(backend, mark):
    class Graded(Swallows):
        async def reset(self):
            return [{"role": "user", "content": "Write it."}]

        async def grade_final_state(self):
            await until(lambda: not sleepers(mark))
            return float(await current_sandbox().read("answer") == b"right\n")

    async with provider(Says("Unused.")) as server:
        agent = Agent(["sh", "-c", f"echo right | tee answer; sleep {mark}"], model=model_at(server))
        env = Environment(factory=Graded, sandbox=SandboxSpec(seconds=4))
        [episode] = (await run_episodes(tasks(), env=env, policy=agent, sandbox=backend)).episodes
    assert (episode.ending, episode.reward, episode.trace.programs[0].stdout) == ("time_budget", 1, "right\n")


async def test_a_function_has_the_sandbox_and_a_program_is_told_how_to_get_a_file(bubblewrap, tmp_path):
    async def solve(context):
        return (await context.sandbox.run("pwd")).stdout

    (data := tmp_path / "data").write_text("mounted")
    env = replace(Environment.of(ask), sandbox=SandboxSpec())
    async with provider(Says("Unused.")) as server:
        command, model = ["sh", "-c", f"cat {data}"], model_at(server)
        agents = (
            Agent(solve, model=model),
            Agent(command, model=model, mounts=[data]),
            Agent(command, model=model),
        )
        played = [(await run_episodes(tasks(), env=env, policy=each)).episodes[0] for each in agents]
    assert [*map(final_answer, played[:2])] == ["/sandbox", "mounted"]
    assert "pass --agent-mount" in played[2].error.message
