"""A chat workload on other engines, each in its own venv (`make peers`), on its fastest fair settings.

python -m bench.peers.on_NAME WORKLOAD BASE_URL EPISODES IN_FLIGHT
"""

import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

from bench.workload import WORKLOADS, Workload


def arguments() -> tuple[Workload, str, int, int]:
    workload, base_url, episodes, in_flight = sys.argv[1:]
    if not base_url.startswith("http://127.0.0.1:"):
        raise SystemExit("a peer is only ever pointed at the stand-in on loopback")
    return WORKLOADS[workload], base_url, int(episodes), int(in_flight)


def keep_to_this_machine() -> "tempfile.TemporaryDirectory[str]":
    """Call it before importing a peer: no account, upload, telemetry or download. Gives its scratch home."""
    home = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    os.environ.update(
        HOME=home.name,
        XDG_DATA_HOME=home.name,
        XDG_CACHE_HOME=home.name,
        DO_NOT_TRACK="1",
        HF_HUB_OFFLINE="1",
        HF_HUB_DISABLE_TELEMETRY="1",
        PRIME_RUNS_MODE="disabled",
        UV_PYTHON_DOWNLOADS="never",
        STANDIN_API_KEY="none",
    )
    return home


@contextmanager
def measuring() -> Iterator[dict[str, float]]:
    """Prints the block's time and CPU, its children's included, with whatever it adds to the dict."""

    def cpu() -> float:
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    measured: dict[str, float] = {}
    began, before = time.perf_counter(), cpu()
    yield measured
    print(json.dumps({"seconds": time.perf_counter() - began, "cpu": cpu() - before, **measured}))
