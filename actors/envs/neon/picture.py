"""Drawing a mission's state as SVG, for the viewer. It shows what a person needs in order to win."""

import textwrap
from collections.abc import Iterator, Mapping
from html import escape
from typing import Any

from actors.envs.neon.actions import FACTIONS, RESOURCES, SECTORS
from actors.envs.neon.game import ALLY_AT, WEIGHTS, Game, Observation, keywords_needed
from actors.envs.neon.missions import Target, mission_named
from protocol.json_data import as_text
from protocol.records import Task

_STYLE = """
svg{--ink:#1c2230;--dim:#5c6678;--track:#e6e9f0;--on:#0c8f7f;--bar:#7048e8;--hot:#d6336c}
@media(prefers-color-scheme:dark){svg{--ink:#e6e9f0;--dim:#9aa4b6;--track:#2a3040;--on:#38d9a9;--bar:#9775fa;
--hot:#f783ac}}
text{font:13px system-ui,sans-serif;fill:var(--ink)}.head{font-size:11px;font-weight:600;fill:var(--dim)}
.end{text-anchor:end}.mid{text-anchor:middle}.dim{fill:var(--dim)}.high,.critical{fill:var(--hot)}"""
_RIGHT_COLUMN = 220
_BAR_WIDTH = 200
_ADVICE_TOP = 442
_LINE_HEIGHT = 18
_LINE_LENGTH = 64


def picture(observation: Observation, info: Mapping[str, Any], task: Task) -> str:
    mission = mission_named(task.id) if task.input is None else task
    target: Target = mission.target
    info = info or Game(mission.id, mission.input, target).progress_info()
    threat = observation["known_threat"]
    advice = textwrap.wrap(_how_to_win(mission), _LINE_LENGTH)
    parts = [
        _text(0, 14, f"Turn {observation['step_count']} of {observation['max_steps']}"),
        _text(210, 14, f"Task score {info['task_score']:.2f}", "mid"),
        _text(420, 14, f"Threat {threat}", f"end {threat}"),
        *_lamps(observation, info),
        *_resources(observation, target),
        *_factions(observation, target),
        *_sectors(observation),
        *_components(info["components"]),
        _text(0, _ADVICE_TOP - _LINE_HEIGHT, "TO WIN", "head"),
        *(_text(0, _ADVICE_TOP + _LINE_HEIGHT * index, f"{line} ") for index, line in enumerate(advice)),
    ]
    box = f"0 0 420 {_ADVICE_TOP + _LINE_HEIGHT * len(advice) - 10}"
    drawn = "".join(parts)
    return f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="{box}"><style>{_STYLE}</style>{drawn}</svg>'


def _how_to_win(mission: Task) -> str:
    """The key words stay a puzzle, except for those that the briefing gives no way to find."""
    words, needed = mission.target["required_message_keywords"], keywords_needed(mission.target)
    briefing = mission.input["mission"]
    clues = as_text([mission.input["objective"], briefing["stakes"], briefing["rumors"]]).lower()
    hidden = [word for word in words if word.lower() not in clues]
    given = hidden[: max(0, needed - (len(words) - len(hidden)))]
    return (
        "Light the first four lamps. Then extract from the sector that the briefing points to, with a "
        f"message that has {needed} of {len(words)} key words. Look for them in the objective, the stakes "
        "and the rumors." + (f" Also say: {', '.join(given)}." if given else "")
    )


def _lamps(observation: Observation, info: Mapping[str, Any]) -> Iterator[str]:
    lamps = {
        "alliance": info["gates"]["alliances"],
        "resources": info["gates"]["resources"],
        "deploy": observation["operation_ready"],
        "operation": observation["operation_executed"],
        "extraction": info.get("success", False),
    }
    yield _text(0, 42, f"LAMPS LIT: {sum(lamps.values())} OF 5", "head")
    for index, (name, is_lit) in enumerate(lamps.items()):
        x = 42 + 84 * index
        yield f'<circle cx="{x}" cy="62" r="10" fill="var(--{"on" if is_lit else "track"})"/>'
        if is_lit:
            yield f'<path d="M{x - 5} 62l4 4 6-8" fill="none" stroke="var(--track)" stroke-width="2.4"/>'
        yield _text(x, 89, name, "mid" if is_lit else "mid dim")


def _resources(observation: Observation, target: Target) -> Iterator[str]:
    yield _text(0, 120, "RESOURCES / MINIMUM", "head")
    for index, name in enumerate(RESOURCES):
        held, least = observation["resources"][name], target["min_resources"].get(name, 0)
        yield _progress_bar(
            0, 139 + 27 * index, name, f"{held} / {least}", held / max(least, 1), held >= least
        )


def _factions(observation: Observation, target: Target) -> Iterator[str]:
    needed, allies = target["required_allies"], observation["alliances"]
    yield _text(
        _RIGHT_COLUMN, 120, f"ALLIES: {len({*needed} & {*allies})} OF {len(needed)} REQUIRED (★)", "head"
    )
    for index, name in enumerate(FACTIONS):
        reputation, title = observation["reputation"][name], name + " ★" * (name in needed)
        value = "ally" if name in allies else f"{reputation} / {ALLY_AT}"
        yield _progress_bar(
            _RIGHT_COLUMN, 139 + 27 * index, title, value, reputation / ALLY_AT, name in allies
        )


def _sectors(observation: Observation) -> Iterator[str]:
    yield _text(0, 258, "SECTORS", "head")
    for index, name in enumerate(SECTORS):
        x, y, is_held = 1 + 102 * (index % 2), 268 + 66 * (index // 2), name == observation["deployed_sector"]
        is_scouted = any(name in entry for entry in observation["intel_log"])
        edge = "on" if is_held else "bar" if is_scouted else "track"
        paint = f'fill="var(--track)" stroke="var(--{edge})"'
        yield f'<rect x="{x}" y="{y}" width="96" height="60" rx="7" {paint}/>'
        yield _text(x + 48, y + 26, name, "mid")
        yield _text(x + 48, y + 44, "DEPLOYED" if is_held else "SCOUTED" if is_scouted else "", "mid head")


def _components(earned: Mapping[str, float]) -> Iterator[str]:
    yield _text(_RIGHT_COLUMN, 258, "SCORE COMPONENTS", "head")
    for index, (name, most) in enumerate(WEIGHTS.items()):
        held = earned[name]
        yield _progress_bar(
            _RIGHT_COLUMN, 277 + 27 * index, name, f"{held:.2f} / {most:.2f}", held / most, held >= most
        )


def _progress_bar(x: int, y: int, name: str, value: str, share: float, is_met: bool) -> str:
    def bar(width: float, colour: str) -> str:
        return f'<rect x="{x}" y="{y + 5}" width="{width:.0f}" height="5" rx="2.5" fill="var(--{colour})"/>'

    labels = _text(x, y, name) + _text(x + _BAR_WIDTH, y, value, "end dim")
    return labels + bar(_BAR_WIDTH, "track") + bar(_BAR_WIDTH * min(share, 1), "on" if is_met else "bar")


def _text(x: int, y: int, text: str, kind: str = "") -> str:
    return f'<text x="{x}" y="{y}" class="{escape(kind)}">{escape(text)}</text>'
