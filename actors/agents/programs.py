"""An agent that is a program: its arguments, its environment and folder, and its answer."""

import base64
import errno
import hashlib
import os
import re
import shlex
import shutil
import site
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from actors.agents.presets import PRESETS, Setting
from actors.agents.processes import MAX_OUTPUT_BYTES, Launch, Process
from actors.agents.prompts import as_prompt
from actors.agents.session import Session, name_of
from actors.agents.supervisor import remove_folder
from actors.hooks.shortages import as_shortage
from actors.hooks.threads import run_in_thread
from protocol.chat import POLICY, Message
from protocol.errors import ActorsError, ConfigError, ContractError, FatalError
from protocol.images import kind_of
from protocol.json_data import safe_text
from protocol.traces import ProgramRun

RECORDED_CHARACTERS = 4_000

_PLACEHOLDER = re.compile(r"\{prompt(_file)?\}")
_ARGUMENT = re.compile(r"(--?[\w.-]+=|@)?\{(prompt(?:_file)?)\}")
_SECRET_NAME = re.compile(r"(?i)(^|_)((API|ACCESS)?KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS?|HEADERS)(_|$)")
_TOO_LONG = "use {prompt_file} in the command, or leave {prompt} out so that the prompt is standard input"


class AgentFailed(ActorsError):
    """An agent's program exited with an error."""

    retriable = True


class Program:
    """A command or a preset. It holds no episode's state. Making one raises ConfigError."""

    def __init__(
        self, command: str | Sequence[str], env: Mapping[str, str], cwd: str | os.PathLike[str] | None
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

    async def run(self, messages: Sequence[Message], session: Session, base_url: str, folder: Path) -> str:
        """Runs the program for one turn, and returns its answer."""
        launch, process = await run_in_thread(self._prepare, messages, session, base_url, folder), Process()
        try:
            await process.run(launch, folder)
        except OSError as error:
            if error.errno == errno.E2BIG:
                raise ContractError(f"the prompt is too long for an argument; {_TOO_LONG}") from None
            if as_shortage(error):
                raise
            raise FatalError(f"cannot start the agent {launch.argv[0]}: {error.strerror}") from None
        finally:
            stdout, stderr = session.scrub(process.stdout.text()), session.scrub(process.stderr.text())
            ends = (text[-RECORDED_CHARACTERS:] for text in (stdout, stderr))
            session.context.add_program_run(process.exit_status, *ends)
        if status := process.exit_status:
            raise AgentFailed(self._failure(status, stderr.strip() or stdout.strip(), session))
        if preset := PRESETS.get(self._preset_name):
            return (
                await run_in_thread(preset.read_answer, folder / "home", stdout, session.last_text)
            ).strip()
        if process.stdout.was_cut:
            session.context.add_note(
                f"the agent printed over {MAX_OUTPUT_BYTES >> 20} MiB, so its answer is the end"
            )
        return stdout.strip()

    def _prepare(self, messages: Sequence[Message], session: Session, base_url: str, folder: Path) -> Launch:
        prompt = safe_text(as_prompt(messages, lambda url: f"[image: {_saved(url, folder)}]"))
        (prompt_file := folder / "prompt.txt").write_text(prompt, encoding="utf-8", newline="")
        arguments, env = self._argv[1:], _inherited(session)
        if preset := PRESETS.get(self._preset_name):
            (home := folder / "home").mkdir(exist_ok=True)
            start = preset.start(Setting(name_of(session.models[POLICY]), base_url, home))
            # With the user's own home it would load their keys, plugins and instructions.
            env = {name: value for name, value in env.items() if not name.startswith("XDG_")}
            env |= {"HOME": str(home), "PYTHONUSERBASE": site.getuserbase(), **start.env}
            arguments = list(start.arguments)
        (cwd := self._cwd or folder / "work").mkdir(exist_ok=True)
        env |= {"PWD": str(cwd), **self._env}
        env |= _gateway_variables(base_url, session.secret, env)

        values = {"prompt": prompt, "prompt_file": str(prompt_file)}
        matches = [_ARGUMENT.fullmatch(argument) for argument in arguments]
        argv = [
            (m[1] or "") + values[m[2]] if m else each for each, m in zip(arguments, matches, strict=True)
        ]
        if any("\0" in argument for argument in argv):
            raise ContractError(f"the prompt holds a NUL character, which no argument can; {_TOO_LONG}")
        return Launch([self.find(), *argv], env, str(cwd), os.devnull if any(matches) else str(prompt_file))

    def _failure(self, status: int, output: str, session: Session) -> str:
        ending = ProgramRun(0, status, "", "").how_it_ended
        last_lines = " | ".join(line.strip() for line in output.splitlines()[-3:] if line.strip())[-500:]
        message = f"the agent {ending}" + (f": {last_lines}" if last_lines else ", and printed nothing")
        withheld = os.environ.keys() - _inherited(session).keys() - self._env.keys()
        if missed := sorted(name for name in withheld if name in output and not _is_ours(name)):
            message += (
                f"; {missed[0]} was kept from it as a secret, which --agent-env {missed[0]} (env=) undoes"
            )
        return message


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


def _inherited(session: Session) -> dict[str, str]:
    """This process's variables, less those that are named as secrets or that hold a model's key."""
    return {
        name: value
        for name, value in os.environ.items()
        if not _SECRET_NAME.search(name) and session.scrub(value) == value
    }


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


def _saved(url: str, folder: Path) -> str:
    """Where a program finds an image: its link, or the file that it is written to."""
    if not url.startswith("data:"):
        return url
    content = base64.b64decode(url.partition(",")[2])
    path = folder / f"image-{hashlib.sha256(content).hexdigest()[:12]}.{kind_of(content) or 'bin'}"
    path.write_bytes(content)
    return str(path)


def folder_for(run: str, episode: str) -> Path:
    """The same on a resume, because the path is in an agent's requests, and in the replies to them."""
    name = hashlib.sha256(safe_text(episode).encode()).hexdigest()[:12]
    return Path(tempfile.gettempdir()).resolve() / f"episode-{run}-{name}"


def make_folder(folder: Path) -> None:
    remove_folder(folder)
    folder.mkdir(mode=0o700)
