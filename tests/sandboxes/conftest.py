"""Each test that takes `backend` runs on bubblewrap, and among the heavy tests on Podman too."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

import anyio
import pytest

from actors import ConfigError, SandboxOptions, open_sandbox

IMAGE = "localhost/test-base:1"
# crun does not work with every layout of cgroups, and Podman's usual ulimits may be over this machine's.
CONTAINERS_CONF = """
[engine]
runtime = "runc"
events_logger = "none"
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
"""


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def bubblewrap():
    async def try_it():
        async with open_sandbox(options="bubblewrap"):
            pass

    try:
        anyio.run(try_it)
    except ConfigError as error:
        (pytest.fail if os.environ.get("EPISODES_TEST_SANDBOXES") else pytest.skip)(str(error))
    return SandboxOptions(backend="bubblewrap")


@pytest.fixture(scope="session")
def podman_variables():
    """Podman with a store of its own, whose one image is made of this machine's BusyBox, bash and Python."""
    if not (shutil.which("podman") and shutil.which("busybox")):
        pytest.fail("these tests need podman, runc and busybox-static; install them as .ci/run does")
    with tempfile.TemporaryDirectory(prefix="podman-") as name:  # Its sockets need a short path.
        folder = Path(name)
        (folder / "containers.conf").write_text(CONTAINERS_CONF)
        storage = f'[storage]\ndriver = "overlay"\ngraphroot = "{folder}/root"\nrunroot = "{folder}/run"\n'
        (folder / "storage.conf").write_text(storage)
        variables = {
            "CONTAINERS_CONF": str(folder / "containers.conf"),
            "CONTAINERS_STORAGE_CONF": str(folder / "storage.conf"),
        }
        options = {"env": os.environ | variables, "capture_output": True, "check": True}
        pack_system(folder / "system.tar")
        path = "ENV PATH=/usr/local/bin:/usr/bin:/bin"
        subprocess.run(["podman", "import", "--change", path, folder / "system.tar", IMAGE], **options)
        yield variables
        subprocess.run(["podman", "rm", "--all", "--force", "--time=0"], **options)
        subprocess.run(["umount", folder / "root" / "overlay"], capture_output=True)


def pack_system(path):
    def output_of(*argv):
        return subprocess.run(argv, capture_output=True, text=True).stdout

    def add(name, **fields):
        member = tarfile.TarInfo(name)
        for field, value in fields.items():
            setattr(member, field, value)
        archive.addfile(member)

    python, library = Path(sys.executable).resolve(), Path(sysconfig.get_path("stdlib"))
    unused = {"site-packages", "test", "idlelib", "ensurepip", "lib2to3"}
    programs = {"bin/busybox": shutil.which("busybox"), "bin/bash": shutil.which("bash"), str(python): python}
    linked = output_of("ldd", *programs.values(), *library.glob("lib-dynload/*.so"))
    with tarfile.open(path, "w", dereference=True) as archive:
        for name, source in (programs | {each: each for each in re.findall(r"\s(/\S+) \(", linked)}).items():
            archive.add(source, name)
        for entry in library.iterdir():
            if entry.name not in unused and not entry.name.startswith("config-"):
                archive.add(entry, filter=lambda member: None if ".opt-" in member.name else member)
        for applet in set(output_of("busybox", "--list").split()) - {"busybox"}:
            add(f"bin/{applet}", type=tarfile.SYMTYPE, linkname="busybox")
        add("usr/local/bin/python3", type=tarfile.SYMTYPE, linkname=str(python))
        add("tmp", type=tarfile.DIRTYPE, mode=0o1777)


@pytest.fixture
def podman(podman_variables, monkeypatch):
    for name, value in podman_variables.items():
        monkeypatch.setenv(name, value)
    yield SandboxOptions(backend="podman", image=IMAGE)
    assert containers() == []


def containers():
    return subprocess.run(
        ["podman", "ps", "--all", "--quiet"], capture_output=True, check=True
    ).stdout.split()


@pytest.fixture(params=["bubblewrap", pytest.param("podman", marks=pytest.mark.heavy)])
def backend(request):
    return request.getfixturevalue(request.param)


def sleepers(mark):
    """The ids of the processes on this machine that are `sleep MARK`, in whichever sandbox."""
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            if path.read_bytes() == f"sleep\0{mark}\0".encode():
                found.append(int(path.parent.name))
        except OSError:
            continue
    return found


@pytest.fixture
def mark():
    """A time to sleep for that no other test uses."""
    return f"100.{int.from_bytes(os.urandom(4))}"


async def until(condition):
    """For what another process does, which no event can tell of."""
    with anyio.fail_after(60):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.02)
