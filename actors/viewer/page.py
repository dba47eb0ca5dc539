"""The viewer's single HTML page. Its Content Security Policy allows only its inline script and style."""

import functools
import hashlib
from base64 import b64encode
from importlib.resources import files
from typing import Literal

Mode = Literal["local", "signed-in", "signed-out", "report"]
_SCRIPTS = ("dom", "data", "scores", "charts", "runs", "step", "trace", "episode", "controls", "play", "main")
_ICON = (
    "data:image/svg+xml,%3Csvg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 16 16'%3E"
    "%3Crect width='16' height='16' rx='4' fill='%233b5bdb'/%3E%3Cpath d='M6 4l6 4-6 4z' fill='white'/%3E"
    "%3C/svg%3E"
)


def render(mode: Mode, data: bytes = b"") -> str:
    """The page's HTML. A report's `data` is embedded as base64, so no text in it can close a tag."""
    script, style = _assets()
    return f"""<!doctype html>
<html lang="en" data-mode="{mode}">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{content_security_policy(mode)}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>episodes</title>
<link rel="icon" href="{_ICON}">
<style>{style}</style>
<header id="bar"></header>
<main id="page"><noscript>This page needs JavaScript.</noscript></main>
<script id="data" type="text/plain">{b64encode(data).decode()}</script>
<script>{script}</script>
</html>
"""


def content_security_policy(mode: Mode) -> str:
    script, style = (b64encode(hashlib.sha256(text.encode()).digest()).decode() for text in _assets())
    server = "'none'" if mode == "report" else "'self'"
    return (
        f"default-src 'none'; script-src 'sha256-{script}'; style-src 'sha256-{style}'; img-src data:; "
        f"connect-src {server}; base-uri 'none'; form-action 'none'; require-trusted-types-for 'script'"
    )


@functools.cache
def _assets() -> tuple[str, str]:
    def read(name: str) -> str:
        return (files("actors.viewer") / "assets" / name).read_text(encoding="utf-8")

    return '"use strict";\n' + "\n".join(read(f"{name}.js") for name in _SCRIPTS), read("style.css")
