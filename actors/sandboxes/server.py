"""The first process of a local sandbox. It starts each command, and ends the sandbox when its engine is gone.

It runs for every sandbox, so it imports only what is built in or quick. Its standard input is a socket. Each
byte on that brings three descriptors: a file with the command, the command's standard input, and a socket for
the result. The result is a line `STATUS WAS_CUT STDOUT_BYTES`, and then the two outputs. If the engine shuts
that socket first, the command is killed.
"""

import _signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import resource
import select
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

USER = 1000
"""The id of the one user and group in a bubblewrap sandbox."""
PYTHON = "<python>"
"""As a command's program: its argument is source, which is run by a fork of this process."""

_MEMORY_CHECK_SECONDS = 0.1
_CHUNK = 2**16


class Capture:
    """Keeps the start and the end of an output, up to `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.left_out = 0
        self._head, self._tail = bytearray(), bytearray()
        self._head_limit, self._tail_limit = limit - limit // 2, limit // 2

    def add(self, chunk: bytes) -> None:
        room = self._head_limit - len(self._head)
        self._head += chunk[:room]
        self._tail += chunk[room:]
        if (excess := len(self._tail) - self._tail_limit) > 0:
            del self._tail[:excess]
            self.left_out += excess

    def content(self) -> bytes:
        gap = f"\n[{self.left_out:,} bytes left out]\n".encode() if self.left_out else b""
        return bytes(self._head + gap + self._tail)


class _Job:
    def __init__(self, result: int, max_output: int) -> None:
        self.result = result
        self.stdout, self.stderr = Capture(max_output), Capture(max_output)
        self.pipes: dict[int, Capture] = {}


class _Server:
    def __init__(self, settings: "dict[str, Any]") -> None:
        self._settings = settings
        self._engine = _socket.socket(fileno=0)
        self._poller = select.poll()
        self._handlers: dict[int, Callable[[], object]] = {}
        self._jobs: dict[int, _Job] = {}
        self._captures: dict[int, Capture] = {}
        self._groups: set[int] = set()
        self._is_open, self._has_children = True, False

    def serve(self) -> None:
        woken, waker = os.pipe()
        os.set_blocking(waker, False)
        _signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        # Nothing inside can signal process 1 unless it has a handler.
        _signal.signal(_signal.SIGINT, _signal.SIG_DFL)
        self._watch(woken, lambda: self._reap(woken))
        self._watch(0, self._accept)
        self._engine.send(b".")
        next_check = 0.0
        try:
            while self._is_open:
                checks = self._has_children and self._settings["is_isolated"]
                # One at a time, as a handler may close a descriptor and another be given its number.
                for descriptor, _ in self._poller.poll(_MEMORY_CHECK_SECONDS * 1000 if checks else None)[:1]:
                    self._watch(descriptor, handler := self._unwatch(descriptor))  # It goes to the back.
                    handler()
                if checks and time.monotonic() >= next_check:
                    next_check = time.monotonic() + _MEMORY_CHECK_SECONDS
                    self._limit_memory()
        finally:
            for group in self._groups:
                _kill(-group)

    def _watch(self, descriptor: int, handler: "Callable[[], object]") -> None:
        self._handlers[descriptor] = handler
        self._poller.register(descriptor, select.POLLIN)

    def _unwatch(self, descriptor: int) -> "Callable[[], object]":
        self._poller.unregister(descriptor)
        return self._handlers.pop(descriptor)

    def _accept(self) -> None:
        try:
            byte, extras, *_ = self._engine.recvmsg(1, _socket.CMSG_SPACE(12))
        except ConnectionError:
            byte = b""
        if not byte:
            self._is_open = False
            return
        request, stdin, result = descriptors = memoryview(extras[0][2]).cast("i")
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        with open(request, "rb") as file:
            command = marshal.loads(file.read())
        job, outputs = _Job(result, command["max_output"]), [stdin, stdin] * command["is_attached"]
        for capture in () if outputs else (job.stdout, job.stderr):
            reader, writer = os.pipe()
            os.set_blocking(reader, False)
            job.pipes[reader] = self._captures[reader] = capture
            outputs.append(writer)
            self._watch(reader, lambda reader=reader: self._read(reader))  # type: ignore[misc]
        try:
            self._start(command, [stdin, *outputs], job)
        except OSError as error:
            job.stderr.add(
                f"cannot start the command: {error.strerror}; the sandbox has too many processes\n".encode()
            )
            self._finish(job, 126)
        for descriptor in {stdin, *outputs}:
            os.close(descriptor)

    def _start(self, command: "dict[str, Any]", standard: list[int], job: _Job) -> None:
        if (pid := os.fork()) == 0:
            _become(command, standard, self._settings)
        self._has_children = True
        self._jobs[pid] = job
        if not self._settings["is_isolated"]:  # Or else the kernel ends them all with this process.
            self._groups.add(pid)
        if not command["is_attached"]:
            self._watch(job.result, lambda: self._stop(pid))

    def _stop(self, pid: int) -> None:
        self._unwatch(self._jobs[pid].result)
        _kill(pid)  # It may not have made its group yet.
        _kill(-pid)

    def _read(self, reader: int) -> bool:
        """Returns whether there may be more."""
        try:
            chunk = os.read(reader, _CHUNK)
        except BlockingIOError:
            return False
        if chunk:
            self._captures[reader].add(chunk)
        else:
            self._unwatch(reader)
            del self._captures[reader]
            os.close(reader)
        return bool(chunk)

    def _reap(self, woken: int) -> None:
        os.read(woken, _CHUNK)
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if (job := self._jobs.pop(ended[0], None)) is not None:
                    status = os.waitstatus_to_exitcode(ended[1])
                    self._finish(job, 128 - status if status < 0 else status)
        except ChildProcessError:
            self._has_children = False
        self._groups = {group for group in self._groups if group in self._jobs or _kill(-group, 0)}

    def _finish(self, job: _Job, status: int) -> None:
        for reader, capture in job.pipes.items():
            for _ in range(32):  # A process in the background may write for ever.
                if self._captures.get(reader) is not capture or not self._read(reader):
                    break
            if self._captures.get(reader) is capture:  # It is still read, so that such a process can go on.
                self._captures[reader] = Capture(0)
        if job.result in self._handlers:
            self._unwatch(job.result)
        stdout, was_cut = job.stdout.content(), bool(job.stdout.left_out or job.stderr.left_out)
        result = _socket.socket(fileno=job.result)
        try:
            result.sendall(b"%d %d %d\n%b%b" % (status, was_cut, len(stdout), stdout, job.stderr.content()))
        except OSError:
            pass
        result.close()

    def _limit_memory(self) -> None:
        """The kernel limits each process. This kills the largest once they are too large together."""
        pids = [int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"]
        limit = self._settings["memory"]
        if sum(_kilobytes(pid, "status", b"RssAnon:", b"RssShmem:") for pid in pids) * 1024 <= limit:
            return
        # That counts a page once for each process that shares it. This is exact, and slower.
        sizes = {pid: _kilobytes(pid, "smaps_rollup", b"Pss_Anon:", b"Pss_Shmem:") for pid in pids}
        while sum(sizes.values()) * 1024 > limit:
            _kill(largest := max(sizes, key=sizes.__getitem__))
            del sizes[largest]


def _kilobytes(pid: int, file: str, *fields: bytes) -> int:
    try:
        with open(f"/proc/{pid}/{file}", "rb") as lines:
            return sum(int(line.split()[1]) for line in lines if line.startswith(fields))
    except PermissionError:  # A process can close its maps to others, but not its status.
        return _kilobytes(pid, "status", b"RssAnon:", b"RssShmem:") if file != "status" else 0
    except OSError:
        return 0


def _kill(pid: int, number: int = _signal.SIGKILL) -> bool:
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


def _become(command: "dict[str, Any]", standard: list[int], settings: "dict[str, Any]") -> None:
    """In the new process. It never returns."""
    try:
        os.setsid()
        for number, descriptor in enumerate(standard):
            os.dup2(descriptor, number)
        for number in (_signal.SIGPIPE, _signal.SIGXFSZ):
            _signal.signal(number, _signal.SIG_DFL)
        if settings["is_isolated"] and not command["reserves_memory"]:
            _set_limit(resource.RLIMIT_DATA, settings["memory"])
        os.chdir(os.path.join(settings["workdir"], command["cwd"]))
        name, env = command["argv"][0], command["env"]
        if name == PYTHON:
            _run_source(command["argv"][1], env, settings["packages"])
        paths = [name] if "/" in name else [f"{folder}/{name}" for folder in env["PATH"].split(":")]
        found = (path for path in paths if os.access(path, os.X_OK) and not os.path.isdir(path))
        os.execve(next(found, paths[0]), command["argv"], env)
    except OSError as error:
        os.write(2, f"{error.filename or command['argv'][0]}: {error.strerror}\n".encode(errors="replace"))
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)
    finally:
        os._exit(126)


def _run_source(source: str, env: "dict[str, str]", packages: list[str]) -> None:
    """As `python3 -c` would, but without its packages' `.pth` files, which can be slow."""
    import site

    _signal.set_wakeup_fd(-1)
    _signal.signal(_signal.SIGCHLD, _signal.SIG_DFL)
    _close_other_descriptors()
    os.environ.update(env)
    site.setquit()
    sys.path += [*packages, ""]
    try:
        exec(source, {"__name__": "__main__"})
    except Exception as error:
        os.write(2, f"{type(error).__name__}: {error}\n".encode(errors="replace"))
        os._exit(1)
    sys.stdout.flush()
    os._exit(0)


def _close_other_descriptors() -> None:
    for name in os.listdir("/dev/fd"):
        if int(name) > 2:
            os.closerange(int(name), int(name) + 1)


def _set_limit(kind: int, amount: int) -> None:
    hard = resource.getrlimit(kind)[1]
    amount = amount if hard == resource.RLIM_INFINITY else min(amount, hard)
    resource.setrlimit(kind, (amount, amount))


def _give_up_root(writable: int) -> None:
    """The host's root is exempt from the limit on processes, and can read any file. So nobody runs as it."""
    with open("/proc/sys/user/max_user_namespaces", "w") as file:  # The sandbox's own.
        file.write("0")
    folders = ["/"]
    while folders:
        os.chown(folder := folders.pop(), USER, USER)
        inner = (entry for entry in os.scandir(folder) if entry.is_dir(follow_symlinks=False))
        folders += (entry.path for entry in inner if entry.stat().st_dev == writable)
    os.setgroups([])
    os.setresgid(USER, USER, USER)
    os.setresuid(USER, USER, USER)


def main(settings: "dict[str, Any]") -> None:
    _close_other_descriptors()
    if settings["is_isolated"]:
        with open("/proc/self/oom_score_adj", "w") as file:  # If the host runs out, the sandbox goes first.
            file.write("1000")
        if os.getuid() != USER:
            _give_up_root(os.stat("/").st_dev)
        if settings["processes"]:
            _set_limit(resource.RLIMIT_NPROC, settings["processes"])
        _set_limit(resource.RLIMIT_FSIZE, settings["disk"])
    _set_limit(resource.RLIMIT_CORE, 0)
    for folder in settings["folders"]:
        os.makedirs(folder, exist_ok=True)
    for path, text in settings["files"].items():
        with open(path, "w") as file:
            file.write(text)
    os.dup2(1, 2)  # What it says from now on would be written to the host, with no limit.
    try:
        _Server(settings).serve()
    finally:
        if not settings["is_isolated"]:
            import shutil

            shutil.rmtree(settings["workdir"], ignore_errors=True)
        os._exit(0)
