"""CPU per model call, and the time to start, against verifiers and Inspect. Run `make peers` first."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from bench.chat import microseconds_per_call
from bench.harness import CACHE, ROOT, Figure, interleaved, ratios, require
from bench.standin import stand_in

ON_REQUEST = True
PEERS = {name: CACHE / "peers" / name.lower() / "bin" / "python" for name in ("verifiers", "Inspect")}
_RUN_IMPORTS = "from actors import ChatModel, ChatPolicy, load_environment, run_episodes"
_RELAYED = "episode-actors, through the gateway"
_OURS = {"bare aiohttp loop": "bare", "episode-actors": "engine", _RELAYED: "agent"}
_PEERS_EPISODES = {"long": 64, "short": 128}


def run(repeats: int) -> Iterator[Figure]:
    require(
        all(python.exists() for python in PEERS.values()), "the peers are not installed; run `make peers`"
    )
    for workload in _PEERS_EPISODES:
        yield from _cpu(workload, repeats)
    yield from _starts(repeats)


def _cpu(workload: str, repeats: int) -> Iterator[Figure]:
    with stand_in(0) as url:
        measure = partial(microseconds_per_call, url, workload)
        contenders = {name: partial(measure, "bench.chat", own) for name, own in _OURS.items()}
        for name, python in PEERS.items():
            module = f"bench.peers.on_{name.lower()}"
            contenders[name] = partial(measure, module, episodes=_PEERS_EPISODES[workload], python=python)
        cpu = interleaved(contenders, repeats)
    for name, values in cpu.items():
        yield Figure(name, values, "µs", chart=f"CPU per model call, {workload} chat")
    for name in PEERS:
        times = ratios(cpu[name], cpu["episode-actors"])
        yield Figure(f"{workload} chat: {name} / episode-actors", times, "x", at_least=20)
    times = ratios(cpu["verifiers"], cpu[_RELAYED])
    yield Figure(f"{workload} chat: verifiers / an agent through the gateway", times, "x", at_least=6)


def _starts(repeats: int) -> Iterator[Figure]:
    quiet_import = "from bench.peers import keep_to_this_machine as k; home = k(); import inspect_ai"
    starts = {
        "import inspect_ai": partial(_seconds, PEERS["Inspect"], "-c", quiet_import),
        "import actors": partial(_seconds, sys.executable, "-c", "import actors"),
        "importing what a run needs": partial(_seconds, sys.executable, "-c", _RUN_IMPORTS),
        "episodes --help": partial(_seconds, sys.executable, "-m", "actors", "--help"),
    }
    seconds = interleaved(starts, repeats)
    for name, values in seconds.items():
        yield Figure(name, values, "s")
    for name in ("import actors", "importing what a run needs", "episodes --help"):
        yield Figure(
            f"{name} / import inspect_ai",
            ratios(seconds[name], seconds["import inspect_ai"]),
            "x",
            at_most=0.2,
        )


def _seconds(*command: str | Path) -> float:
    began = time.perf_counter()
    subprocess.run(command, cwd=ROOT, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began
