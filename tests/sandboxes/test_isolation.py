"""What every back end stops. Each test aims only at what it has made itself, under small limits."""

import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace

import anyio
import pytest

from actors import SandboxSpec, open_sandbox
from tests.sandboxes.conftest import containers, sleepers, until

pytestmark = pytest.mark.anyio


async def python(sandbox, source):
    return await sandbox.run(["python3", "-c", source], timeout=30)


async def test_it_sees_no_file_variable_or_process_of_the_hosts(backend, tmp_path, monkeypatch, mark):
    (planted := tmp_path / "planted").write_text("the secret")
    planted.chmod(0o644)
    for name in ("PLANTED", "http_proxy"):
        monkeypatch.setenv(name, "the secret")
    async with await anyio.open_process(["sleep", mark]) as process, open_sandbox(options=backend) as sandbox:
        seen = await sandbox.run(f"cat {planted} {__file__} /proc/[0-9]*/environ /proc/[0-9]*/cmdline; env")
        await sandbox.run(f"mkdir -p {tmp_path}; echo changed > {planted}")
        process.kill()
    assert "PATH=" in seen.stdout
    assert not any(text in seen.stdout for text in ("the secret", mark))
    assert planted.read_text() == "the secret"


async def test_a_mount_is_read_only_and_a_hidden_folder_in_it_is_empty(backend, tmp_path):
    (hidden := tmp_path / "shown" / "hidden").mkdir(parents=True)
    for folder in (hidden, hidden.parent):
        (folder / "file").write_text(folder.name)
    async with open_sandbox(SandboxSpec(mounts=[hidden.parent], hidden=[hidden]), backend) as sandbox:
        seen = await sandbox.run("cat file hidden/file; echo changed > file", cwd=str(hidden.parent))
    assert (seen.stdout, "Read-only" in seen.stderr) == ("shown", True)


async def test_only_the_variables_that_are_allowed_are_given(backend, monkeypatch):
    monkeypatch.setenv("ALLOWED", "given")
    monkeypatch.setenv("PLANTED", "the secret")
    spec = SandboxSpec(env={"A": "${ALLOWED}", "B": "${PLANTED:-default}"})
    async with open_sandbox(spec, replace(backend, variables=["ALLOWED"])) as sandbox:
        assert (await sandbox.run("echo $A $B $ALLOWED")).stdout == "given default\n"


async def connects(spec, options):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with open_sandbox(spec, options) as sandbox:
            tried = await python(
                sandbox, f"import socket; socket.create_connection({listener.getsockname()})"
            )
            interfaces = await python(sandbox, "import socket; print(*dict(socket.if_nameindex()).values())")
    assert tried.exit_status == 0 or "ConnectionRefusedError" in tried.stderr
    return tried.exit_status == 0 or "eth0" in interfaces.stdout


@pytest.mark.parametrize(("asked", "allowed"), [(False, False), (True, False), (False, True)])
async def test_it_has_no_network_unless_that_is_both_asked_for_and_allowed(backend, asked, allowed):
    assert not await connects(SandboxSpec(network=asked), replace(backend, network=allowed))


async def test_with_both_it_reaches_the_listener(bubblewrap):
    assert await connects(SandboxSpec(network=True), replace(bubblewrap, network=True))


async def test_memory_is_limited_for_one_process_and_for_all_together(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill = "import time; kept = b'x' * ({} << 20); time.sleep({})"
    async with open_sandbox(SandboxSpec(memory_mb=96), backend) as sandbox:
        assert (await python(sandbox, fill.format(30, 0))).exit_status == 0
        assert (await python(sandbox, fill.format(200, 0))).exit_status in (1, 137)
        each = f'python3 -c "{fill.format(40, 20)}" & '
        first_to_end = await sandbox.run(f"{each * 4} wait -n", timeout=15)
        assert (first_to_end.exit_status, first_to_end.timed_out) == (137, False)
    assert list(tmp_path.iterdir()) == []


async def test_disk_is_limited(backend):
    async with open_sandbox(SandboxSpec(disk_mb=16), backend) as sandbox:
        assert (await sandbox.run("head -c 4000000 /dev/zero > small")).exit_status == 0
        for _ in range(4):
            filled = await sandbox.run(
                "for n in 1 2 3 4 5; do head -c 10000000 /dev/zero > /tmp/$n || exit; done"
            )
            assert (filled.exit_status != 0, "No space left" in filled.stderr) == (True, True)
            assert (await sandbox.run("rm /tmp/? && echo freed > small && cat small")).stdout == "freed\n"


async def test_processes_are_limited(backend):
    start_many = """
import subprocess
started = []
try:
    while len(started) < 100:
        started.append(subprocess.Popen(["sleep", "20"]))
except OSError:
    pass
print(len(started))
for each in started:
    each.kill()
"""
    async with open_sandbox(SandboxSpec(processes=24), backend) as sandbox:
        assert 10 < int((await python(sandbox, start_many)).stdout) < 24


async def test_cancelling_its_start_at_any_moment_leaves_nothing(backend, mark):
    descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    for seconds in (0, 0.002, 0.01, 0.03, 0.1, 0.3, 0.6):
        with anyio.move_on_after(seconds):
            async with open_sandbox(options=backend) as sandbox:
                await sandbox.run(f"sleep {mark}")
    assert (sleepers(mark), len(os.listdir("/proc/self/fd"))) == ([], descriptors)  # noqa: PTH208


async def test_after_kill_9_nothing_runs_on_and_the_next_start_clears_up(backend, mark):
    script = f"""
import asyncio
from actors import SandboxOptions, open_sandbox
async def main():
    async with open_sandbox(options={backend!r}) as sandbox:
        await sandbox.run("setsid sleep {mark} & sleep {mark}", timeout=100)
asyncio.run(main())
"""
    async with await anyio.open_process([sys.executable, "-c", script], stdout=subprocess.DEVNULL) as engine:
        await until(lambda: len(sleepers(mark)) == 2)
        engine.send_signal(signal.SIGKILL)
    await until(lambda: not sleepers(mark))
    async with open_sandbox(options=backend):
        assert backend.backend != "podman" or len(containers()) == 1
