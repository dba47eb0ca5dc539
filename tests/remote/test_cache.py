import gc
import os
import subprocess
import sys
import tarfile
import threading
from random import Random

import anyio
import pytest

from actors import ConfigError, GitHubUnavailable, load_environment
from actors.envs.remote import api, archives, cache
from tests.remote.github import FIRST, archive, member

pytestmark = pytest.mark.anyio

LOAD_AND_COUNT = """
import asyncio, actors
print(flush=True)
input()
print(asyncio.run(actors.load_environment("github:acme/envs", trust=True)).factory(None).reset())
"""


async def load(repo="envs"):
    return await load_environment(f"github:acme/{repo}@{FIRST}", trust=True)


def test_eight_processes_that_load_cold_all_get_a_whole_tree_from_one_download(github, cached):
    github.archives[FIRST] = archive(*(member(f"top/data/{n}", b"x") for n in range(500)))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    loaders = [subprocess.Popen([sys.executable, "-c", LOAD_AND_COUNT], **pipes) for _ in range(8)]
    for loader in loaders:
        loader.stdout.readline()
    for loader in loaders:
        loader.stdin.write("\n")
    assert [loader.communicate()[0] for loader in loaders] == ["500\n"] * 8
    assert (len(github.downloads), len(cached())) == (1, 1)


async def test_loads_in_one_process_share_a_download(github):
    async with anyio.create_task_group() as loads:
        for _ in range(4):
            loads.start_soon(load)
    assert len(github.downloads) == 1


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (lambda: [member("top/../../../../escaped")], "leads out"),
        (lambda: [member("top\\..\\escaped")], "leads out"),
        (lambda: [member("other/file")], "not one folder"),
        (lambda: [member("top/rules.py/file")], "a file and a folder"),
        (lambda: [member("top/" + "d/" * 70 + "file")], "64 deep"),
        (lambda: [member("top/" + "n" * 300)], "name is too long"),
        (lambda: [member(f"top/{n}", bytes(600_000)) for n in range(2)], "unpacks to over 1 MiB"),
        (lambda: [member("top/a", pax_headers={"comment": "x" * 2**23})], "unpacks to over 1 MiB"),
        (lambda: [member("top/a", Random(0).randbytes(2**17))], "over the limit"),
    ],
)
async def test_an_escaping_or_oversized_archive_leaves_nothing(github, monkeypatch, members, message):
    monkeypatch.setattr(archives, "MAX_CONTENT", 2**20)
    monkeypatch.setattr(api, "MAX_DOWNLOAD", 2**16)
    github.archives[FIRST] = archive(*members())
    with pytest.raises(ConfigError, match=message):
        await load()
    assert sorted([str(path) async for path in anyio.Path().rglob("*")]) == ["cache", "cache/environments"]


async def test_five_thousand_members_pass_and_one_more_does_not(github):
    github.archives[FIRST] = archive(*[member("top", type=tarfile.DIRTYPE)] * 4998)
    await load("full")
    github.archives[FIRST] = archive(*[member("top", type=tarfile.DIRTYPE)] * 4999)
    with pytest.raises(ConfigError, match="over 5,000"):
        await load("overfull")


async def test_only_plain_files_are_written_and_with_harmless_modes(github, cached):
    kinds = (tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE, tarfile.CHRTYPE)
    odd = [member(f"top/odd{n}", type=kind, linkname="rules.py") for n, kind in enumerate(kinds)]
    github.archives[FIRST] = archive(*odd, member("/top/./tool", mode=0o4777))
    await load()
    [entry] = cached()
    assert sorted(os.listdir(entry / "tree")) == ["environment.py", "rules.py", "tool"]  # noqa: PTH208
    assert (entry / "tree/tool").stat().st_mode & 0o7777 == 0o755
    assert entry.parent.stat().st_mode & 0o777 == 0o700


async def test_a_damaged_archive_or_one_without_the_file_is_not_cached(github, cached):
    github.download_script = [(200, {}, archive()[:-6]), (200, {}, archive(folder="top/inner"))]
    with pytest.raises(GitHubUnavailable, match="damaged"):
        await load()
    with pytest.raises(ConfigError, match=r"no Python file environment\.py"):
        await load()
    assert not cached()


async def test_a_cancelled_download_leaves_nothing(github, cached):
    asked, release = threading.Event(), threading.Event()
    github.download_script = [lambda: (asked.set(), release.wait(), (503, {}, ""))[-1]]
    async with anyio.create_task_group() as loads:
        loads.start_soon(load)
        await anyio.to_thread.run_sync(asked.wait)
        assert cached()
        loads.cancel_scope.cancel()
    release.set()
    assert not cached()


@pytest.mark.parametrize(("limit", "value"), [("MAX_ENTRIES", 1), ("MAX_BYTES", 1)])
async def test_eviction_spares_what_is_in_use_or_recent(cached, monkeypatch, limit, value):
    in_use = await load("in-use")
    [kept] = cached()
    await load("old")
    [old] = set(cached()) - {kept}
    await load("recent")
    for entry in (kept, old):
        os.utime(entry, (0, 0))
    (left_by_a_kill := kept.with_name("f" * 64 + ".partial")).mkdir()
    monkeypatch.setattr(cache, limit, value)
    gc.collect()
    await load("new")
    assert len(cached()) == 3
    assert not {old, left_by_a_kill} & set(cached())
    assert in_use.factory(None).step(0).reward == 1


async def test_a_cache_of_another_users_is_refused(github, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: os.geteuid() + 1)
    with pytest.raises(ConfigError, match="another user"):
        await load()
    assert not github.asked
