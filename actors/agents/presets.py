"""Programs that can be named as an agent: how each is started unattended, with its telemetry off."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from actors.models.replies import field_of, parse_body
from protocol.json_data import as_text

_MINI_REPORT = "trajectory.json"
_A_DAY_IN_MS = 86_400_000
"""For a program's own timeouts. The engine has the deadlines, and may be waiting out an outage."""


class Setting(NamedTuple):
    """What a preset is told of its episode."""

    model: str
    base_url: str
    home: Path
    """It holds only the preset's own `files`."""


class Start(NamedTuple):
    arguments: Sequence[str]
    """Without `{prompt}` among them, the prompt is the program's standard input."""
    env: Mapping[str, str]
    files: Mapping[str, str] = {}
    """By their paths from the home folder."""


class Finish(NamedTuple):
    """What a preset's answer is read from."""

    stdout: str
    last_text: str
    """Of the model's last reply."""
    report: bytes
    add_note: Callable[[str], None]


@dataclass(frozen=True, slots=True)
class Preset:
    program: str
    install: str
    start: Callable[[Setting], Start]
    read_answer: Callable[[Finish], str] = field(default=lambda finish: finish.stdout)
    report: str | None = None
    """The file in its home folder in which it says how it ended."""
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
        [*arguments, "--output", str(setting.home / _MINI_REPORT), "--task={prompt}"],
        {"MSWEA_CONFIGURED": "true", "MSWEA_COST_TRACKING": "ignore_errors", "MSWEA_SILENT_STARTUP": "1"}
        | {"MSWEA_GLOBAL_CONFIG_DIR": str(setting.home / "mini"), "MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT": "1"}
        | {f"LITELLM_LOCAL_{name}": "True" for name in offline},
    )


def _read_mini_answer(finish: Finish) -> str:
    """Its output is a log. It is told to submit nothing but a marker, so its answer is often only said."""
    info = field_of(parse_body(finish.report), "info")
    if (status := field_of(info, "exit_status")) != "Submitted":
        finish.add_note(f"mini-swe-agent gave up without submitting ({as_text(status):.80})")
    return as_text(field_of(info, "submission") or "").strip() or finish.last_text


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
        "allow_login_shell": False,  # It would lose the PATH on which `apply_patch` is.
        "check_for_update_on_startup": False,
        **dict.fromkeys(
            ("analytics.enabled", "feedback.enabled", "features.plugins", "features.apps"), False
        ),
        **dict.fromkeys(("otel.exporter", "otel.metrics_exporter"), "none"),
    }
    toml = "".join(f"{name} = {as_text([value])[1:-1]}\n" for name, value in config.items())
    return Start(
        ["exec", "--skip-git-repo-check", "--color", "never", "-"],
        # It does without `apply_patch` if its home is in the folder for temporary files.
        {"CODEX_HOME": str(setting.home / ".codex"), "TMPDIR": str(setting.home / "tmp")},
        {".codex/config.toml": toml, "tmp/.keep": ""},
    )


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
    installed = {"packages": {"": {"dependencies": {"@opencode-ai/plugin": "*"}}}}
    files = {
        ".config/opencode/package-lock.json": as_text(installed),
        ".config/opencode/node_modules/.keep": "",
    }
    switches = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    return Start(
        ["run", "--model", f"episodes/{setting.model}", "--title", "episode"],
        {"OPENCODE_CONFIG_CONTENT": as_text(config)} | {f"OPENCODE_DISABLE_{name}": "1" for name in switches},
        files,
    )


def _read_opencode_answer(finish: Finish) -> str:
    """It prints all that the model said on the way, too."""
    last_text = finish.last_text.strip()
    return last_text if last_text and finish.stdout.strip().endswith(last_text) else finish.stdout


PRESETS = {
    "mini-swe-agent": Preset(
        "mini", "pip install mini-swe-agent", _start_mini, _read_mini_answer, _MINI_REPORT
    ),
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
