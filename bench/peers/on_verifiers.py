"""verifiers, with an in-process aiohttp harness: its stock one starts a process for every turn."""

import sys
import types
from typing import Any

from bench.peers import arguments, keep_to_this_machine, measuring

workload, url, count, at_once = arguments()
home = keep_to_this_machine()

import aiohttp
import orjson
import uvloop
import verifiers.v1 as vf
from verifiers.v1.cli.eval.runner import run_eval
from verifiers.v1.configs.cli.eval import EvalConfig
from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.runtimes import ProgramResult

session: aiohttp.ClientSession


class ChatTask(vf.Task[vf.TaskData]):
    @vf.reward
    async def replies(self, trace: vf.Trace) -> float:
        return sum(
            message.role == "assistant" and bool(message.content) for message in trace.branches[-1].messages
        )


class ChatTasksConfig(vf.TasksetConfig):
    count: int = 1


class ChatTasks(vf.Taskset[ChatTask, ChatTasksConfig]):
    def load(self) -> list[ChatTask]:
        return [
            ChatTask(vf.TaskData(idx=n, prompt=workload.message(0)), self.config.task)
            for n in range(self.config.count)
        ]


class ChatConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class Chat(vf.Env[ChatConfig]):
    async def run(self, task: Any, agents: Any) -> None:
        async with agents.player.interaction(task) as interaction:
            await interaction.turn()
            for turn in range(1, workload.turns):
                await interaction.turn(workload.message(turn))


class InProcess(vf.Harness[vf.HarnessConfig]):
    APPENDS_SYSTEM_PROMPT = SUPPORTS_RESUME = True
    EXECUTES_CODE = NEEDS_CONTAINER = False

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: Any, data: Any
    ) -> Any:
        _, prompt = self.resolve_prompt(data)
        is_text = isinstance(prompt, str)
        messages = [{"role": "user", "content": prompt}] if is_text else list(map(message_to_wire, prompt))
        body = orjson.dumps({"model": ctx.model, "messages": messages})
        headers = {"Authorization": f"Bearer {secret}", "Content-Type": "application/json"}
        async with session.post(f"{endpoint}/chat/completions", data=body, headers=headers) as response:
            await response.read()
            response.raise_for_status()
        return ProgramResult(0, "", "")


def register(name: str, *classes: type) -> None:
    """verifiers finds tasksets and harnesses by module name."""
    sys.modules[name] = module = types.ModuleType(name)
    vars(module).update(
        {kind.__name__: kind for kind in classes}, __all__=[kind.__name__ for kind in classes]
    )


async def play(base_url: str, episodes: int, in_flight: int) -> float:
    settings = {
        "model": "stand-in",
        "push": False,
        "rich": None,
        "max_concurrent": in_flight,
        "output_dir": home.name,
        "run": {"name": f"run-{episodes}"},
        "client": {"type": "eval", "base_url": base_url, "api_key_var": "STANDIN_API_KEY"},
        "env": {
            "taskset": {"id": "chat_tasks", "count": episodes},
            "interception": {"type": "elastic", "multiplex": 8},
            # The default runtime is a hosted sandbox.
            "player": {"harness": {"id": "chat_harness"}, "runtime": {"type": "subprocess"}},
        },
    }
    played = await run_eval(EvalConfig.model_validate(settings))
    return float(sum(trace.reward for episode in played if episode.ok for trace in episode.traces))


async def main() -> None:
    global session
    register("chat_tasks", ChatTasks, Chat)
    register("chat_harness", InProcess)
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await play(url, 1, 1)
        with measuring() as measured:
            measured["reward"] = await play(url, count, at_once)


uvloop.run(main())
