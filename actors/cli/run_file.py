"""`episodes run run.toml`. A file's keys are the command's own flags, so the two cannot drift apart."""

import difflib
import os.path
import re
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args, get_origin

from cyclopts import Argument, ArgumentCollection, Token

from actors.cli.options import types_of
from actors.envs.adapters import HARBOR
from actors.envs.arguments import CliValue
from actors.envs.built_in import BUILT_IN
from actors.envs.datasets import is_data_file
from actors.envs.datasets.text import BadRow, read_text
from actors.envs.remote.references import ENTRY_FILE
from actors.paths import expanded
from actors.usercode.plugins import plugin_reference
from protocol.errors import ConfigError
from protocol.json_data import as_text, dumps

MAX_BYTES = 2**20
_MAY_NAME_CODE = ("env", "policy", "fallback", "scorer", "agent", "sandbox")
_LOOKALIKES = re.compile("[\u00a0\u2018\u2019\u201c\u201d]")
_PATH_AND_SUFFIX = re.compile(r"(.*?)((?::[^\W\d][\w.]*)?(?:=[^=/]*)?)", re.DOTALL)


def fill_from_run_file(_app: object, _commands: object, arguments: ArgumentCollection) -> None:
    """If ENV is a .toml file, fills in from it the flags that the command line left out.

    Cyclopts calls this after it has assigned the command line's tokens to flags, and before it converts them.
    """
    named = _by_name(arguments)["env"].tokens
    if not named or not (given := named[0].value.lower()).endswith(".toml") or given.startswith(HARBOR):
        return
    path = expanded(named.pop().value)
    fill_flags(arguments, read_settings(path), path)


def _by_name(arguments: ArgumentCollection) -> dict[str, Argument]:
    return {normalize_key(name): each for each in arguments if not each.children for name in each.names}


def fill_flags(arguments: ArgumentCollection, settings: Mapping[str, Any], path: Path) -> None:
    """`settings` come from the file at `path`, and their own paths start from its folder."""
    folder = path.absolute().parent
    try:
        _fill(_by_name(arguments), settings, path, folder)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # For a `module:name` beside the file.


def _fill(flags: Mapping[str, Argument], settings: Mapping[str, Any], path: Path, folder: Path) -> None:
    spellings: dict[str, str] = {}
    for key, value in settings.items():
        if (flag := flags.get(normalize_key(key))) is None:
            nearest = difflib.get_close_matches(
                normalize_key(key), [name for name in flags if len(name) > 1], 1
            )
            guess = f"did you mean {nearest[0]}? " if nearest else ""
            raise ConfigError(
                f"there is no setting {key!r:.80}; {guess}The keys are the flags of `run --help`"
            )
        name = normalize_key(flag.name)
        if spellings.setdefault(name, key) != key:
            raise ConfigError(f"{spellings[name]} and {key} are the same setting; keep one")
        if flag.is_flag() or bool in get_args(flag.hint):
            if not isinstance(value, bool):
                raise ConfigError(f"{key} is true or false, without quotes, not {value!r:.80}")
            value = value != (normalize_key(key) in map(normalize_key, flag.negatives))
        elif isinstance(value, bool):
            raise ConfigError(f"{key} is not a switch; give it a value")
        if any("\0" in word for word in _to_words(name, flag, value)):
            raise ConfigError(f"{key} holds a NUL character; remove it")
        words = [_resolve_paths(name, flag, word, folder) for word in _to_words(name, flag, value)]
        typed = [token.value for token in flag.tokens]
        if typed and _is_repeatable(flag) and name not in (*_MAY_NAME_CODE, "stop"):
            words = [word for word in words if _pair_key(word) not in map(_pair_key, typed)]
        elif typed:
            continue
        flag.tokens[:0] = [Token(keyword=key, value=word, source=str(path)) for word in words]
    if "agent_command" in spellings and not flags["agent_cwd"].tokens:  # Its paths start from the file too.
        flags["agent_cwd"].tokens.append(Token(keyword="agent_cwd", value=str(folder), source=str(path)))
    if "env" not in spellings:
        raise ConfigError('it names no environment; add a line such as env = "sokoban", above any [table]')


def read_settings(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"{path} is over {MAX_BYTES >> 20} MiB; keep data in a file of its own")
        return tomllib.loads(text := "".join(read_text(path, None)))
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; check the path") from None
    except BadRow as error:
        raise ConfigError(f"{path}, line {error.line}, is not text; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        remedy = 'write key = "text", or key = 3'
        if _LOOKALIKES.search(text):
            remedy = "it holds no-break spaces or curly quotes, so retype those as plain ones"
        raise ConfigError(f"{path} is not TOML: {error}; {remedy}") from None
    except RecursionError:
        raise ConfigError(f"{path} nests too deeply; flatten it") from None


def _to_words(name: str, flag: Argument, value: Any) -> list[str]:
    """`value` as command-line words, one for each repetition of the flag."""
    if not isinstance(value, list | dict):
        return [_to_word(value)]
    if not _is_repeatable(flag):
        raise ConfigError(f"{name} takes one value, as in {name} = ..., and not a list or a [table]")
    if isinstance(value, list):
        return list(map(_to_word, value))
    # `arg` values are converted by annotation. Other values' types are guessed, so "7" must keep its quotes.
    quoted = {
        k for k, v in value.items() if name != "arg" and isinstance(v, str) and CliValue(v).guess() != v
    }
    return [f"{k}={dumps(v).decode() if k in quoted else _to_word(v)}" for k, v in value.items()]


def _to_word(value: Any) -> str:
    return as_text(value) if isinstance(value, bool | list | dict) else str(value)


def _resolve_paths(name: str, flag: Argument, word: str, folder: Path) -> str:
    """Makes a path in `word` absolute, from `folder`, so that the run resumes from any directory."""

    def absolute(path: str) -> str:
        return os.path.normpath(folder / os.path.expanduser(path))  # noqa: PTH111

    def is_existing_path(path: str) -> bool:
        return bool(re.search(r"/|\w\.\w", path)) and os.path.lexists(absolute(path))

    if name in ("env", "few_shot") and word.startswith("hf:"):
        return f"hf:{absolute(word[3:])}" if os.path.lexists(absolute(word[3:])) else word
    if name == "env" and word.lower().startswith(HARBOR):
        return HARBOR + absolute(word[len(HARBOR) :].strip())
    if {Path, list[Path]} & set(types_of(flag)):
        return absolute(word)
    if name in _MAY_NAME_CODE and (parts := _PATH_AND_SUFFIX.fullmatch(word.strip())):
        path, rest = parts.groups()
        is_path = path.endswith(".py") or path.startswith(".") or is_data_file(path) or is_existing_path(path)
        if name == "env" and path.lower() not in BUILT_IN and not plugin_reference("environment", path):
            is_path = (
                is_path or os.path.lexists(absolute(f"{path}/{ENTRY_FILE}")) or _has_data(absolute(path))
            )
        return absolute(path) + rest if is_path and ":" not in path else word
    if name == "arg" or (name == "model" and word.startswith("hf:")):
        head, separator, path = word.partition("=" if name == "arg" else ":")
        return head + separator + absolute(path) if is_existing_path(path) and path.strip("/") else word
    return word


def _has_data(path: str) -> bool:
    """Whether `path` is a folder with data files in it, and not a package."""
    names = [entry.name for entry in Path(path).iterdir()] if Path(path).is_dir() else []
    return "__init__.py" not in names and any(map(is_data_file, names))


def _is_repeatable(flag: Argument) -> bool:
    return any(get_origin(hint) is list for hint in types_of(flag))


def _pair_key(pair: str) -> str:
    return pair.partition("=")[0].strip().replace("-", "_") if "=" in pair else ""


def normalize_key(spelling: str) -> str:
    return spelling.strip().lstrip("-").replace("-", "_").lower()
