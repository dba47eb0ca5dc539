"""An agent that is a program: its arguments, its environment and folder, and its answer."""

import base64
import errno
import hashlib
import os
import re
import shlex
import shutil
import site
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from actors.agents.places import Ending, InSandbox, Place
from actors.agents.presets import PRESETS, Finish, Setting
from actors.agents.prompts import as_prompt
from actors.agents.session import Session, name_of
from actors.hooks.threads import run_in_thread
from actors.processes.running import MAX_OUTPUT_BYTES, Launch
from actors.sandboxes.containers import ContainerSandbox
from actors.sandboxes.system import installation, is_in_system
from protocol.chat import POLICY, Message
from protocol.errors import ActorsError, ConfigError, ContractError
from protocol.images import kind_of
from protocol.json_data import safe_text
from protocol.sandboxes import SandboxOptions, SandboxSpec
from protocol.traces import ProgramRun

RECORDED_CHARACTERS = 4_000

_PLACEHOLDER = re.compile(r"\{prompt(_file)?\}")
_ARGUMENT = re.compile(r"(--?[\w.-]+=|@)?\{(prompt(?:_file)?)\}")


class AgentFailed(ActorsError):
    """An agent's program exited with an error."""

    retriable = True


class Program:
    """A command or a preset. It holds no episode's state. Making one raises ConfigError."""

    def __init__(
        self,
        command: str | Sequence[str],
        env: Mapping[str, str],
        cwd: str | os.PathLike[str] | None,
        mounts: Sequence[str | os.PathLike[str]],
    ) -> None:
        self._preset_name = command.strip().lower() if isinstance(command, str) else ""
        preset = PRESETS.get(self._preset_name)
        self._argv = [preset.program] if preset else _checked(command)
        self.description = self._preset_name if preset else self._argv
        self.volatile = preset.volatile if preset else b""
        if not all(isinstance(text, str) and "\0" not in text for pair in env.items() for text in pair):
            raise ConfigError("an agent's env maps the names of variables to their values, all as text")
        self._env = dict(env)
        self._cwd = None if cwd is None and preset else Path(cwd or ".").absolute()
        self._mounts = [Path(path).absolute() for path in SandboxSpec(mounts=mounts).mounts]

    def mentions(self, key: str) -> bool:
        return any(key in text for text in (*self._argv, *self._env.values()))

    def find(self) -> str:
        """The program's path. Raises ConfigError if it cannot be run here."""
        name = os.path.expanduser(self._argv[0])  # noqa: PTH111 - `Path` would drop the ./ of ./agent.
        if self._cwd is not None and not self._cwd.is_dir():
            raise ConfigError(f"the agent's working directory {self._cwd} is not a folder; make it first")
        wanted = str((self._cwd or Path.cwd()) / name) if os.sep in name else name
        if found := shutil.which(wanted, path=self._env.get("PATH")):
            return str(Path(found).absolute())
        if preset := PRESETS.get(self._preset_name):
            raise ConfigError(f"{self._preset_name} needs `{name}` on PATH; run `{preset.install}`")
        if Path(wanted).is_file():
            raise ConfigError(
                f"the agent {name} is not executable; name its interpreter first, or chmod +x it"
            )
        raise ConfigError(
            f"there is no program {name!r} to run as the agent; the presets are {', '.join(PRESETS)}"
        )

    def prepare_for(self, specs: Sequence[SandboxSpec], options: SandboxOptions) -> None:
        if not specs or not all(_is_container(spec, options) for spec in specs):  # An image may have it.
            self.find()
        if missing := next((path for path in self._mounts if not path.exists()), None):
            raise ConfigError(f"there is no {missing} to show to the agent; check --agent-mount")

    def adapt_sandbox(self, spec: SandboxSpec | None, options: SandboxOptions | None) -> SandboxSpec | None:
        if options is not None and options.backend == "none":
            return spec
        if spec is None and options is None and self._cwd is not None:
            return None
        spec = spec or SandboxSpec()
        shown = [*self.named_files().values(), *self._mounts]
        if _is_container(spec, options or SandboxOptions()):
            shown += self._installation() if self._is_portable() else ()
        else:
            shown += self._installation()
        return replace(spec, mounts=[*spec.mounts, *shown])

    def _installation(self) -> list[Path]:
        try:
            return installation(Path(self.find()))
        except ConfigError:
            return []

    def _is_portable(self) -> bool:
        """Whether it is installed here, and apart from the host's system, so that a container can have it."""
        paths = self._installation()
        return bool(paths) and not any(map(is_in_system, paths))

    def named_files(self) -> dict[str, Path]:
        """The arguments that are paths of files, such as a script's."""
        paths = {argument: (self._cwd or Path.cwd()) / argument for argument in self._argv[1:]}
        return {name: Path(os.path.normpath(path)) for name, path in paths.items() if os.path.isfile(path)}  # noqa: PTH113 - it never raises.

    async def run(self, messages: Sequence[Message], session: Session, base_url: str, place: Place) -> str:
        """Runs the program for one turn, and returns its answer."""
        launch, files = await run_in_thread(self._prepare, messages, session, base_url, place)
        await place.write(files)
        ending = Ending()
        try:
            await place.run(launch, ending)
        except OSError as error:
            if error.errno != errno.E2BIG:
                raise
            raise ContractError(f"the prompt is too long for an argument; {self._other_way()}") from None
        finally:
            stdout, stderr = session.scrub(ending.stdout), session.scrub(ending.stderr)
            ends = (text[-RECORDED_CHARACTERS:] for text in (stdout, stderr))
            session.context.add_program_run(ending.exit_status, *ends)
        if status := ending.exit_status:
            raise AgentFailed(self._failure(status, stderr.strip() or stdout.strip(), session, place))
        if preset := PRESETS.get(self._preset_name):
            report = await place.read(f"home/{preset.report}") if preset.report else b""
            return preset.read_answer(
                Finish(stdout, session.last_text, report, session.context.add_note)
            ).strip()
        if ending.was_cut:
            session.context.add_note(
                f"the agent printed over {MAX_OUTPUT_BYTES >> 20} MiB, so its answer is the end"
            )
        return stdout.strip()

    def _prepare(
        self, messages: Sequence[Message], session: Session, base_url: str, place: Place
    ) -> tuple[Launch, dict[str, bytes]]:
        """How to start it, and the files to write first."""
        folder, files = place.folder, dict[str, bytes]()
        prompt = safe_text(as_prompt(messages, lambda url: f"[image: {_saved(url, folder, files)}]"))
        files["prompt.txt"], prompt_file = prompt.encode(), str(folder / "prompt.txt")
        arguments, env = self._argv[1:], place.inherited(session)
        if preset := PRESETS.get(self._preset_name):
            start = preset.start(Setting(name_of(session.models[POLICY]), base_url, folder / "home"))
            files |= {f"home/{name}": text.encode() for name, text in {".keep": "", **start.files}.items()}
            # With the user's own home it would load their keys, plugins and instructions.
            env = {name: value for name, value in env.items() if not name.startswith("XDG_")}
            env |= {"HOME": str(folder / "home"), "PYTHONUSERBASE": site.getuserbase(), **start.env}
            arguments = list(start.arguments)
        env |= self._env
        env |= _gateway_variables(base_url, session.secret, env)

        values = {"prompt": prompt, "prompt_file": prompt_file}
        matches = [_ARGUMENT.fullmatch(argument) for argument in arguments]
        paths = self.named_files() if session.context.sandbox else {}
        argv = [
            (match[1] or "") + values[match[2]] if match else str(paths.get(each, each))
            for each, match in zip(arguments, matches, strict=True)
        ]
        if any("\0" in argument for argument in argv):
            raise ContractError(
                f"the prompt holds a NUL character, which no argument can; {self._other_way()}"
            )
        if preset and self._cwd and session.context.sandbox:
            session.context.add_note("the agent worked in the episode's sandbox, and not in its `cwd`")
        is_images = isinstance(session.context.sandbox, ContainerSandbox) and not self._is_portable()
        program = Path(self._argv[0]).name if is_images and self._installation() else self._argv[0]
        argv.insert(0, program if is_images else self.find())
        return Launch(argv, env, str(self._cwd or ""), os.devnull if any(matches) else prompt_file), files

    def _other_way(self) -> str:
        if self._preset_name in PRESETS:
            return f"{self._preset_name} takes it in no other way, so use another agent for this task"
        return "use {prompt_file} in the command, or leave {prompt} out so that the prompt is standard input"

    def _failure(self, status: int, output: str, session: Session, place: Place) -> str:
        ending = ProgramRun(0, status, "", "").how_it_ended
        last_lines = " | ".join(line.strip() for line in output.splitlines()[-3:] if line.strip())[-500:]
        message = f"the agent {ending}" + (f": {last_lines}" if last_lines else ", and printed nothing")
        withheld = os.environ.keys() - place.inherited(session).keys() - self._env.keys()
        words = set(re.findall(r"\w{4,}", output))
        if missed := sorted(name for name in withheld & words if not _is_ours(name)):
            message += f"; {missed[0]} was kept from it, which --agent-env {missed[0]} (env=) undoes"
        elif isinstance(place, InSandbox) and not session.last_text:
            is_container = isinstance(place.sandbox, ContainerSandbox)
            message += "; if it lacks a file in the sandbox, pass --agent-mount PATH (mounts=)"
            message += ", or install it in the image" * is_container
        return message


def _is_container(spec: SandboxSpec, options: SandboxOptions) -> bool:
    is_default = options.backend == "auto" and sys.platform != "linux"
    return spec.has_image or bool(options.image) or options.backend in ("docker", "podman") or is_default


def _checked(command: str | Sequence[str]) -> list[str]:
    try:
        argv = shlex.split(command) if isinstance(command, str) else [os.fspath(each) for each in command]
    except ValueError as error:
        raise ConfigError(
            f"the agent's command cannot be split into words ({error}); check its quotes"
        ) from None
    except TypeError:
        argv = []
    if not argv or not all(isinstance(each, str) and "\0" not in each for each in argv):
        raise ConfigError(f"an agent is a function, a command or a preset's name, not {command!r:.80}")
    if isinstance(command, str) and (
        operator := next((w for w in argv if w in ("|", ">", "<", "&&", ";")), None)
    ):
        raise ConfigError(
            f"the agent's command is not run by a shell, so `{operator}` cannot work; use a script"
        )
    for position, argument in enumerate(argv):
        if _PLACEHOLDER.search(argument) and not (position and _ARGUMENT.fullmatch(argument)):
            raise ConfigError(
                f"{{prompt}} and {{prompt_file}} must each be a whole argument or follow --flag=, which in "
                f"{argument!r:.80} they are not; for a shell, write sh -c 'my-agent \"$1\"' sh {{prompt}}"
            )
    return argv


def _gateway_variables(base_url: str, secret: str, env: Mapping[str, str]) -> dict[str, str]:
    direct = ",".join(filter(None, (env.get("no_proxy") or env.get("NO_PROXY"), "127.0.0.1")))
    return {
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), base_url),
        **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"), base_url.removesuffix("/v1")),
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), secret),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), "*" if direct.startswith("*,") else direct),
        # The Agents SDK would send each conversation to OpenAI, whatever its base URL.
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
    }


def _is_ours(variable: str) -> bool:
    return variable in _gateway_variables("", "", {})


def _saved(url: str, folder: Path, files: dict[str, bytes]) -> str:
    """Where a program finds an image: its link, or a file, which is added to `files`."""
    if not url.startswith("data:"):
        return url
    content = base64.b64decode(url.partition(",")[2])
    name = f"image-{hashlib.sha256(content).hexdigest()[:12]}.{kind_of(content) or 'bin'}"
    files[name] = content
    return str(folder / name)
