"""The flags that run an agent."""

import json
import shlex
from pathlib import Path

import pytest
from anyio.from_thread import start_blocking_portal

from tests.agents.support import PROGRAM
from tests.cli.conftest import records
from tests.providers import Says, provider

AGENTS = """
import os
from actors import Agent, ChatModel

async def solve(context):
    await context.model.complete(context.messages, model="cheap")
    return await context.model.complete(context.messages)

made = Agent(solve, model=ChatModel("own", base_url=os.environ["SERVER"]))
"""


@pytest.fixture
def server(monkeypatch):
    Path("questions.csv").write_text("question,answer\nWho are you?,m\n")
    Path("mine.py").write_text(AGENTS)
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(provider(lambda body: Says(body["model"]))) as serving,
    ):
        monkeypatch.setenv("SERVER", serving.url)
        serving.flags = f"--model m --base-url {serving.url}"
        yield serving


def test_a_function_plays_on_the_runs_model_with_a_role_for_another(episodes, server):
    flags = f"{server.flags} --temperature 0 --agent-role cheap=small --scorer exact"
    ran = episodes(f"run questions.csv --agent mine.py:solve {flags} --out run")
    assert (ran.code, records("run")[0]["reward"]) == (0, 1)
    assert [(body["model"], body.get("temperature")) for body in server.bodies] == [("small", None), ("m", 0)]
    assert "Conversation 1: 1 call to small as cheap" in episodes("show run 0").out
    assert "Agent agent=solve model=m" in episodes("show run").out


@pytest.mark.parametrize("with_model", [False, True])
def test_an_agent_made_in_code_keeps_its_model_unless_one_is_given(episodes, server, with_model):
    assert episodes(f"run questions.csv --agent mine.py:made {server.flags * with_model}").code == 0
    assert server.bodies[-1]["model"] == ("m" if with_model else "own")


def test_a_run_files_command_starts_in_its_folder_with_the_variables_that_it_names(
    episodes, server, monkeypatch
):
    monkeypatch.setenv("SEARCH_TOKEN", "passed-on")
    Path("project").mkdir()
    settings = {"env": "../questions.csv", "agent-command": shlex.join([*PROGRAM, "describe"])}
    settings["agent-env"] = ["SEARCH_TOKEN", "MODE=a=b"]
    Path("project/run.toml").write_text("\n".join(f"{k} = {json.dumps(v)}" for k, v in settings.items()))
    ran = episodes(f"run project/run.toml {server.flags} --out run")
    seen = json.loads(records("run")[0]["steps"][0]["action"]["content"])
    assert (seen["cwd"], seen["env"]["SEARCH_TOKEN"], seen["env"]["MODE"]) == (
        str(Path("project").resolve()),
        "passed-on",
        "a=b",
    )
    assert "passed-on" not in Path("run/run.json").read_text()
    assert ran.out.startswith("warning")
    assert "without one model call" in ran.err


def test_an_agent_races_its_bare_model(episodes, server):
    ran = episodes(f"race questions.csv --policy model --agent mine.py:solve {server.flags} --json")
    assert (ran.code, len(json.loads(ran.out)), server.turns) == (0, 2, 3)


def test_a_dry_run_starts_no_agent(episodes, server):
    ran = episodes(f"run questions.csv --dry-run {server.flags} --agent-command", "touch started")
    assert (ran.code, server.turns, Path("started").exists()) == (0, 0, False)
    assert "An agent makes its own requests" in ran.out


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        ("--agent mine.py:solve", "add --model NAME"),
        ("MODEL --agent claude", "use --agent-command"),
        ("MODEL --agent mine.py", "names no agent"),
        ("MODEL --agent codex --agent-command cat", "--agent-command does not apply"),
        ("MODEL --agent mine.py:solve --policy model", "keep one"),
        ("MODEL --agent mine.py:solve --history 2", "--history does not apply"),
        ("MODEL --agent mine.py:solve --agent-cwd .", "for an agent that is a program"),
        ("MODEL --agent mine.py:solve --agent-role cheap", "NAME=MODEL"),
        ("MODEL --agent mine.py:made --agent-role a=b", "has its own settings"),
        ("MODEL --agent-command cat --agent-env NOT_SET", "a variable that is set"),
        ("MODEL --agent-command cat --agent-cwd nowhere", "is not a folder"),
        ("MODEL --agent-env A=1", "there is no --agent"),
        ("MODEL --policy mine.py:solve", "with --agent"),
    ],
)
def test_a_mistake_names_its_remedy(episodes, server, flags, remedy):
    ran = episodes("run questions.csv " + flags.replace("MODEL", server.flags))
    assert (ran.code, Path("runs").exists()) == (2, False)
    assert remedy in " ".join(ran.err.split())
