"""Programs that can be named as an agent: how each is started unattended, with its telemetry off."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from actors.models.replies import field_of, parse_body
from protocol.json_data import as_text

_A_DAY_IN_MS = 86_400_000
"""For a program's own timeouts. The engine has the deadlines, and may be waiting out an outage."""


class Setting(NamedTuple):
    """What a preset is told of its episode."""

    model: str
    base_url: str
    home: Path
    """An empty folder."""


class Start(NamedTuple):
    arguments: Sequence[str]
    """Without `{prompt}` among them, the prompt is the program's standard input."""
    env: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class Preset:
    program: str
    install: str
    start: Callable[[Setting], Start]
    read_answer: Callable[[Path, str, str], str] = field(default=lambda home, stdout, last_text: stdout)
    """Takes the home folder, the standard output and the text of the model's last reply."""
    volatile: bytes = b""
    """A pattern for the text in its requests, as JSON, that differs each time that it starts."""


def _start_mini(setting: Setting) -> Start:
    offline = (
        "MODEL_COST_MAP",
        "ANTHROPIC_BETA_HEADERS",
        "AUTOROUTER_PRESETS",
        "BLOG_POSTS",
        "POLICY_TEMPLATES",
    )
    arguments = ["--model", f"openai/{setting.model}", "--yolo", "--exit-immediately", "--cost-limit", "0"]
    return Start(
        [*arguments, "--output", str(setting.home / "trajectory.json"), "--task={prompt}"],
        {"MSWEA_CONFIGURED": "true", "MSWEA_COST_TRACKING": "ignore_errors", "MSWEA_SILENT_STARTUP": "1"}
        | {"MSWEA_GLOBAL_CONFIG_DIR": str(setting.home / "mini")}
        | {f"LITELLM_LOCAL_{name}": "True" for name in offline},
    )


def _read_mini_answer(home: Path, stdout: str, last_text: str) -> str:
    """Its output is a log. It is told to submit nothing but a marker, so its answer is often only said."""
    path = home / "trajectory.json"
    submitted = field_of(parse_body(path.read_bytes()), "info", "submission") if path.is_file() else None
    return as_text(submitted or "").strip() or last_text


def _start_codex(setting: Setting) -> Start:
    provider = {
        "name": "episodes",
        "base_url": setting.base_url,
        "env_key": "OPENAI_API_KEY",
        "wire_api": "responses",
        "stream_idle_timeout_ms": _A_DAY_IN_MS,
    }
    config = {
        "model": setting.model,
        "model_provider": "episodes",
        **{f"model_providers.episodes.{name}": value for name, value in provider.items()},
        "approval_policy": "never",
        "sandbox_mode": "danger-full-access",
        "web_search": "disabled",
        "check_for_update_on_startup": False,
        **dict.fromkeys(
            ("analytics.enabled", "feedback.enabled", "features.plugins", "features.apps"), False
        ),
        **dict.fromkeys(("otel.exporter", "otel.metrics_exporter"), "none"),
    }
    (home := setting.home / ".codex").mkdir(exist_ok=True)
    (home / "config.toml").write_text(
        "".join(f"{name} = {as_text([v])[1:-1]}\n" for name, v in config.items())
    )
    return Start(["exec", "--skip-git-repo-check", "--color", "never", "-"], {"CODEX_HOME": str(home)})


def _start_opencode(setting: Setting) -> Start:
    options = {"baseURL": setting.base_url, "apiKey": "{env:OPENAI_API_KEY}", "timeout": False}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {setting.model: {}}}
    config = {
        "provider": {"episodes": provider},
        "enabled_providers": ["episodes"],
        "share": "disabled",
        "autoupdate": False,
        "snapshot": False,
        "permission": {"*": "allow", "question": "deny"},
    }
    # It fetches a package for plugins from npm at each start, unless that seems to be there.
    (folder := setting.home / ".config" / "opencode").joinpath("node_modules").mkdir(
        parents=True, exist_ok=True
    )
    installed = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
    (folder / "package-lock.json").write_text(as_text(installed))
    switches = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    return Start(
        ["run", "--model", f"episodes/{setting.model}", "--title", "episode"],
        {"OPENCODE_CONFIG_CONTENT": as_text(config)} | {f"OPENCODE_DISABLE_{name}": "1" for name in switches},
    )


def _read_opencode_answer(home: Path, stdout: str, last_text: str) -> str:
    """It prints all that the model said on the way, too."""
    return last_text if last_text.strip() and stdout.strip().endswith(last_text.strip()) else stdout


PRESETS = {
    "mini-swe-agent": Preset("mini", "pip install mini-swe-agent", _start_mini, _read_mini_answer),
    "codex": Preset(
        "codex",
        "npm install -g @openai/codex",
        _start_codex,
        volatile=rb"<current_date>[^<]*|Chunk ID: \w+|Wall time:? [\d.]+",
    ),
    "opencode": Preset(
        "opencode",
        "npm install -g opencode-ai",
        _start_opencode,
        _read_opencode_answer,
        volatile=rb"Today's date: [\w ]+",
    ),
}
