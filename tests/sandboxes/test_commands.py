"""What every back end does with commands and files."""

import os

import anyio
import pytest

from actors import ConfigError, SandboxError, SandboxSpec, open_sandbox
from tests.sandboxes.conftest import sleepers, until

pytestmark = pytest.mark.anyio


async def test_a_command_has_its_status_outputs_input_folder_and_variables(backend):
    awkward = "a 'b' \"c\" $d `e` \\ é\n-f"
    async with open_sandbox(SandboxSpec(workdir="/app/src", env={"A": "1"}), backend) as sandbox:
        result = await sandbox.run(
            'pwd; printf %s "$A$B"; cat >&2; exit 3', stdin=awkward, env={"B": awkward}
        )
        assert (result.exit_status, result.stdout, result.stderr) == (3, f"/app/src\n1{awkward}", awkward)
        assert (await sandbox.run(["printf", "%s", awkward])).stdout == awkward
        assert (await sandbox.run("pwd", cwd="..")).stdout == "/app\n"
        assert (await sandbox.run("head -c 1", stdin=b"x" * 2**20)).stdout == "x"
        failing = (["no-such-program"], "kill -9 $$", "echo \0", "if")
        assert [(await sandbox.run(each)).exit_status for each in failing] == [127, 137, 126, 2]
    with pytest.raises(SandboxError, match="has been closed"):
        await sandbox.run("true")


async def test_files_and_background_processes_last_until_it_is_closed(backend, mark):
    async with open_sandbox(options=backend) as sandbox:
        await sandbox.run(f"echo kept > /file; sleep {mark} & (while sleep 0.01; do echo noise; done) &")
        await until(lambda: sleepers(mark))
        assert (await sandbox.run("sleep 0.1; cat /file")).stdout == "kept\n"
        async with open_sandbox(options=backend) as other:
            assert (await other.run("cat /file")).exit_status == 1
        assert sleepers(mark)
    assert not sleepers(mark)


async def test_commands_run_at_once(backend):
    async with open_sandbox(options=backend) as sandbox, anyio.create_task_group() as tasks:
        await sandbox.run("mkfifo pipe")
        tasks.start_soon(sandbox.run, "echo met > pipe")
        assert (await sandbox.run("cat pipe")).stdout == "met\n"


async def test_a_timeout_or_a_cancellation_kills_the_command_and_not_the_sandbox(backend, mark):
    async with open_sandbox(options=backend) as sandbox:
        await sandbox.run("true")
        result = await sandbox.run(f"echo begun; sleep {mark} | sleep {mark}", timeout=1)
        assert (result.timed_out, result.exit_status, result.stdout) == (True, 137, "begun\n")
        await until(lambda: not sleepers(mark))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(sandbox.run, f"sleep {mark} | cat")
            await until(lambda: sleepers(mark))
            tasks.cancel_scope.cancel()
        await until(lambda: not sleepers(mark))
        await sandbox.run("kill -9 -1")
        assert (await sandbox.run("echo alive")).stdout == "alive\n"


@pytest.mark.heavy
async def test_a_command_runs_once_though_the_idle_shell_that_was_given_it_is_killed(podman):
    results = []

    async def count():
        results.append(await sandbox.run("echo ran >> /tmp/runs; cat - /tmp/runs", stdin="in\n", user="0"))

    async with open_sandbox(options=podman) as sandbox:
        # Each user has shells of its own. A stopped one takes the command in, and does not begin it.
        shell = int((await sandbox.run("echo $PPID", user="0")).stdout)
        assert (await sandbox.run(f"kill -STOP {shell}")).exit_status == 0
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(count)
            await anyio.wait_all_tasks_blocked()
            assert (await sandbox.run(f"kill -9 {shell}")).exit_status == 0
    assert [(each.exit_status, each.stdout, each.stderr) for each in results] == [(0, "in\nran\n", "")]


@pytest.mark.heavy
async def test_a_command_runs_once_though_another_takes_its_shell_while_the_disk_is_measured(
    podman, monkeypatch
):
    is_measuring, may_end, has_ended = anyio.Event(), anyio.Event(), anyio.Event()

    async def measure_slowly(_):
        is_measuring.set()
        await may_end.wait()

    async def count():
        await sandbox.run("echo ran >> /tmp/runs")
        has_ended.set()

    async with open_sandbox(options=podman) as sandbox:
        shell = int((await sandbox.run("echo $PPID")).stdout)
        async with anyio.create_task_group() as tasks:
            with monkeypatch.context() as patch:
                patch.setattr("actors.sandboxes.containers._DiskUse.was_over", True)
                patch.setattr("actors.sandboxes.containers.run_in_thread", measure_slowly)
                tasks.start_soon(count)
                await is_measuring.wait()
            await sandbox.run(f"kill -STOP {shell}", user="0")
            tasks.start_soon(sandbox.run, "true")
            await anyio.wait_all_tasks_blocked()
            may_end.set()
            await has_ended.wait()
            await sandbox.run(f"kill -CONT {shell}", user="0")
        assert (await sandbox.run("cat /tmp/runs")).stdout == "ran\n"


async def test_a_flood_of_output_loses_its_middle(backend):
    async with open_sandbox(options=backend) as sandbox:
        result = await sandbox.run("echo first; head -c 5000000 /dev/zero; echo last", max_output=12)
    assert (result.was_cut, result.stdout) == (True, "first\n\n[4,999,999 bytes left out]\n\0last\n")


async def test_files_are_read_written_and_copied(backend, tmp_path):
    content = os.urandom(3 * 2**20)
    (source := tmp_path / "in" / "deep").mkdir(parents=True)
    (source / "-a b.sh").write_text("#!/bin/sh\necho ran")
    (source / "-a b.sh").chmod(0o755)
    async with open_sandbox(options=backend) as sandbox:
        await sandbox.write("new/é $x.bin", content)
        assert await sandbox.read("./new/é $x.bin") == content
        await sandbox.copy_in(source.parent, "/copied")
        assert (await sandbox.run(["/copied/deep/-a b.sh"])).stdout == "ran\n"
        await sandbox.run("ln -s /etc/passwd new/link; mkfifo new/pipe")
        await sandbox.copy_out("new", tmp_path / "out")
        with pytest.raises(FileNotFoundError):
            await sandbox.read("missing")
        with pytest.raises(OSError, match="not a file"):
            await sandbox.read("new/pipe")
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == {"é $x.bin": content}


async def test_none_is_only_a_folder_and_a_bare_environment(monkeypatch, mark):
    monkeypatch.setenv("PLANTED", "secret")
    async with open_sandbox(options="none") as sandbox:
        folder = (await sandbox.run(f"touch file; sleep {mark} & pwd; echo $PLANTED")).stdout.strip()
        assert await anyio.Path(folder, "file").exists()
    assert not await anyio.Path(folder).exists()
    await until(lambda: not sleepers(mark))


@pytest.mark.parametrize(
    ("spec", "options", "problem"),
    [
        (None, None, "there is no sandbox here .*install.*--sandbox none"),
        (None, "docker", "docker is not on PATH; install"),
        (None, "firecracker", "no sandbox called 'firecracker'"),
        (SandboxSpec(image="a:1"), None, "which the image a:1 needs"),
        (SandboxSpec(image="a:1"), "bubblewrap", "cannot run the image a:1"),
        (SandboxSpec(image="a:1"), "none", "cannot run the image a:1"),
        (SandboxSpec(workdir="/app"), "none", "/app would be the host's own"),
        (SandboxSpec(env={"A": "${HOME}"}), "none", "pass --sandbox-env HOME"),
    ],
)
async def test_a_sandbox_that_cannot_be_had_is_refused_with_the_remedy(spec, options, problem, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(ConfigError, match=problem):
        async with open_sandbox(spec, options):
            pass
