"""Bar charts of the figures that name one. Needs matplotlib, which is the `bench` extra."""

import re
from collections.abc import Iterable
from pathlib import Path

from bench.harness import Figure, number

_OURS, _OTHERS = "#1f6feb", "#9aa4af"


def draw_charts(figures: Iterable[Figure], folder: Path) -> None:
    from matplotlib.figure import Figure as Canvas

    charts: dict[str, list[Figure]] = {}
    for figure in figures:
        if figure.chart:
            charts.setdefault(figure.chart, []).append(figure)
    folder.mkdir(parents=True, exist_ok=True)
    for title, bars in charts.items():
        canvas = Canvas(figsize=(7, 0.8 + 0.4 * len(bars)), layout="constrained")
        axes = canvas.subplots()
        drawn = axes.barh(
            [bar.name for bar in bars],
            [bar.median for bar in bars],
            xerr=[
                [bar.median - min(bar.values) for bar in bars],
                [max(bar.values) - bar.median for bar in bars],
            ],
            color=[_OURS if bar.name.startswith("episode-actors") else _OTHERS for bar in bars],
        )
        axes.bar_label(drawn, [f"{number(bar.median)} {bar.unit}" for bar in bars], padding=4)
        axes.set_title(title, loc="left")
        axes.invert_yaxis()
        axes.margins(x=0.2)
        axes.locator_params(axis="x", nbins=5)  # Long numbers would run into each other.
        axes.spines[["top", "right"]].set_visible(False)
        name = re.sub("[^a-z]+", "-", title.lower().replace("'", ""))
        canvas.savefig(folder / f"{name}.png", dpi=110)
