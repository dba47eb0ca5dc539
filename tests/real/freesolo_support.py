"""Small environments on the real Freesolo SDK, written to the working directory."""

import sys
import textwrap
from pathlib import Path

import pytest

from actors import load_environment, run_episodes

HEAD = """
import threading
from freesolo.datasets import TaskExample
from freesolo.environments import *

class Single(EnvironmentSingleTurn):
    def build_prompt_messages(self, example, prompt_text): return [{"role": "user", "content": example.input}]
    def score_response(self, example, text): return RewardResult(1.0)

class Multi(EnvironmentMultiTurn):
    def start_episode(self, example, prompt_text): return [{"role": "user", "content": example.input}]
    def max_episode_turns(self, example): return example.record.get("turns", 3)
    def step_episode(self, example, messages, reply): return GO_ON
    def score_episode(self, example, episode): return RewardResult(len(episode.turns))

GO_ON = EnvironmentStepResult(done=False, messages=({"role": "user", "content": "more"},))
def load_environment(): return Env()
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


def write(name, content):
    path = Path("env", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


async def load(source="Env = Single", **args):
    write("environment.py", HEAD + textwrap.dedent(source))
    return await load_environment("env", args)


async def say_sample(turn):
    return {"role": "assistant", "content": str(turn.sample)}


async def play(source, args=None, **options):
    env = await load(source, **{"records": ["q"]} | (args or {}))
    result = await run_episodes(env=env, policy=say_sample, **options)
    return sorted(result.episodes, key=lambda episode: (episode.task_index, episode.sample))
