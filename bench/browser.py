"""A real Chromium and a real `episodes view`, for the benchmark and the tests."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from bench.harness import ROOT

_OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


def find_chromium() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def chromium() -> Iterator[Any]:
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=find_chromium(), args=_OFFLINE)


@contextmanager
def viewing(*words: object) -> Iterator[str]:
    """The address of `episodes view`, in a new process."""
    command = [sys.executable, "-m", "actors", "view", *map(str, words), "--port", "0", "--no-browser"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            found = process.stdout and re.search(r"http://\S+", process.stdout.readline())
            if not found:
                raise RuntimeError("`episodes view` did not start")
            yield found[0]
        finally:
            process.kill()
