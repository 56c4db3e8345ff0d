"""Plots the benchmark's results: throughput by game and by cores, and the console's speedups."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from envwire.bench.cases import games
from envwire.bench.harness.contenders import CONTENDERS

_RATES = ("throughput", "large", "scaling")  # The sections that are plotted as steps per second.
SECTIONS = (*_RATES, "games")  # The sections that can be plotted.
_COLORS = ("black", "#756bb1", "#bbbbbb", "#9ecae1", "#3182bd", "#a1d99b", "#31a354")
_STYLE = dict(zip(CONTENDERS, (*_COLORS, "#fdae6b", "#e6550d", "#8c2d04"), strict=True))


def draw(results: dict[str, Any]) -> bytes:
    """Return a PNG with a panel for each of `SECTIONS` that was measured."""
    from matplotlib.figure import Figure

    sections = results["sections"]
    shown, by_game = [name for name in _RATES if name in sections], sections.get("games")
    rows = bool(shown) + bool(by_game)
    width = max(5.0 * len(shown), 7.0, 0.13 * len(_speedups(by_game)) if by_game else 0)
    figure = Figure(figsize=(width, 4.4 * rows), layout="constrained")
    panels = figure.subfigures(rows, 1, squeeze=False)[:, 0]
    if shown:
        _draw_rates(panels[0], {name: sections[name] for name in shown})
    if by_game:
        _draw_speedups(panels[-1].subplots(), by_game)
    hardware = results["hardware"]
    figure.suptitle(f"{hardware['cpu']}, {hardware['usable_cores']} cores", parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=90)
    return image.getvalue()


def _speedups(section: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the console's speedup over ALE in each game, in ascending order."""
    points = (f for f in section["figures"] if f["measure"] == games.MEASURE and not f["group"])
    return sorted(points, key=lambda each: each["value"])


def _draw_speedups(axes: Any, section: dict[str, Any]) -> None:
    points = _speedups(section)
    values, errors = _with_errors(points)
    axes.bar(range(len(points)), values, yerr=errors, color=_STYLE["emulator"], ecolor="gray")
    axes.axhline(median := np.median(values), color="black", label=f"median: {median:.1f}")
    axes.set_xticks(range(len(points)), [each["case"] for each in points], rotation=90, size=7)
    axes.set(title=section["title"], ylabel="times ALE's speed", xlim=(-1, len(points)))
    axes.legend(loc="upper left")


def _draw_rates(figure: Any, sections: dict[str, Any]) -> None:
    """Draw one chart of steps per second for each section, with a shared legend."""
    legend: dict[str, Any] = {}
    row = figure.subplots(1, len(sections), squeeze=False)[0]
    for (name, section), axes in zip(sections.items(), row, strict=True):
        series: dict[str, list[dict[str, Any]]] = {}
        for each in section["figures"]:
            if each["measure"] == "steps/s":
                series.setdefault(each["case"], []).append(each)
        legend |= (_lines if name == "scaling" else _bars)(axes, series)
        axes.set(title=section["title"], ylabel="env steps per second", ylim=(0, None))
        axes.grid(axis="y", alpha=0.3)
        axes.set_axisbelow(True)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=5)


def _bars(axes: Any, series: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    """Draw a cluster of bars for each game. Return each contender's handle for the legend."""
    groups = list(dict.fromkeys(each["group"] for points in series.values() for each in points))
    drawn = {}
    for place, (name, points) in enumerate(series.items()):
        width = 0.85 / len(series)
        at = [groups.index(each["group"]) - 0.425 + (place + 0.5) * width for each in points]
        values, errors = _with_errors(points)
        drawn[name] = axes.bar(at, values, width, yerr=errors, color=_STYLE[name], ecolor="gray")
    axes.set_xticks(range(len(groups)), groups, rotation=30, ha="right")
    return drawn


def _lines(axes: Any, series: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    """Draw each contender's rate against the core count. Return their handles for the legend."""
    drawn = {}
    for name, points in series.items():
        cores = [int(each["group"].split()[0]) for each in points]
        drawn[name] = axes.errorbar(cores, *_with_errors(points), marker="o", color=_STYLE[name])
        axes.set(xticks=cores, xlabel="cores")
    return drawn


def _with_errors(points: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    """Return the figures' values, and their error bars in matplotlib's `yerr` format."""
    value, low, high = (
        np.array([each[key] for each in points]) for key in ("value", "low", "high")
    )
    return value, np.abs([value - low, high - value])
