"""The viewer's single HTML page. Its Content Security Policy allows only its inline script and style."""

import functools
import hashlib
import re
from base64 import b64encode
from importlib.resources import files
from typing import Literal

Mode = Literal["local", "signed-in", "signed-out", "report"]
_STYLE_SHEETS = ("base", "lists", "charts", "transcript", "play")
_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+)\.js";\n', re.M)
_EXPORT = re.compile(r"^export ", re.M)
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
<div id="connection" role="status"></div>
<main id="page"><noscript>This page needs JavaScript.</noscript></main>
<script id="data" type="text/plain">{b64encode(data).decode()}</script>
<script type="module">{script}</script>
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
    return _joined_modules("main", set()), "\n".join(_read(f"{name}.css") for name in _STYLE_SHEETS)


def _joined_modules(name: str, joined: set[str]) -> str:
    """A module after all that it imports, as one script, because a report is one file.

    The modules then share a scope, so no two may declare the same name at their top level.
    """
    if name in joined:
        return ""
    joined.add(name)
    source = _read(f"{name}.js")
    imported = [_joined_modules(each, joined) for each in _IMPORT.findall(source)]
    return "".join([*imported, _EXPORT.sub("", _IMPORT.sub("", source))])


def _read(name: str) -> str:
    return (files("actors.viewer") / "assets" / name).read_text(encoding="utf-8")
