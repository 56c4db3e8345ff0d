"""Plots the benchmark's results: throughput by game and by cores, and speedups by game."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from envwire.bench.cases.console import games
from envwire.bench.cases.throughput import HEADLINE
from envwire.bench.harness.contenders import CONTENDERS

_RATES = ("throughput", "large", "scaling")  # The sections that are plotted as steps per second.
SECTIONS = (*_RATES, "games")  # The sections that can be plotted.
_MOST_GAMES = 12  # The most games whose rates are plotted.
_COLORS = ("black", "#756bb1", "#bbbbbb", "#9ecae1", "#3182bd", "#a1d99b", "#31a354")
_STYLE = dict(zip(CONTENDERS, (*_COLORS, "#fdae6b", "#e6550d", "#8c2d04"), strict=True))


def draw(results: dict[str, Any]) -> bytes:
    """Return a PNG with a panel for each of `SECTIONS` that was measured."""
    from matplotlib.figure import Figure

    sections = results["sections"]
    speedups = _speedups(sections)
    # The rates of a whole suite would not fit, so its speedups stand in for them.
    shown = [name for name in _RATES if name in sections and name not in speedups]
    rows = bool(shown) + len(speedups)
    width = max(5.0 * len(shown), 7.0, *(0.17 * len(points) for points in speedups.values()))
    figure = Figure(figsize=(width, 4.4 * rows), layout="constrained")
    panels = figure.subfigures(rows, 1, squeeze=False)[:, 0]
    if shown:
        _draw_rates(panels[0], {name: sections[name] for name in shown})
    for panel, (name, points) in zip(panels[bool(shown) :], speedups.items(), strict=True):
        axes = panel.subplots()
        _draw_speedups(axes, points)
        baseline = "ALE's" if name == "games" else "the fastest peer's"
        axes.set(title=sections[name]["title"], ylabel=f"times {baseline} speed")
    hardware = results["hardware"]
    figure.suptitle(f"{hardware['cpu']}, {hardware['usable_cores']} cores", parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=90)
    return image.getvalue()


def _speedups(sections: dict[str, Any]) -> dict[str, dict[str, dict[str, Any]]]:
    """Return each game's speedup, for the sections that are plotted that way."""
    found = {}
    for name, section in sections.items():
        if name == "games":
            points = (f for f in section["figures"] if f["measure"] == games.MEASURE)
            found[name] = {f["case"]: f for f in points if not f["group"]}
        elif name in ("throughput", "large"):
            points = (f for f in section["figures"] if (f["case"], f["measure"]) == HEADLINE)
            if len(by_game := {f["group"]: f for f in points}) > _MOST_GAMES:
                found[name] = by_game
    return found


def _draw_speedups(axes: Any, points: dict[str, dict[str, Any]]) -> None:
    names = sorted(points, key=lambda game: points[game]["value"])
    values, errors = _with_errors([points[game] for game in names])
    axes.bar(range(len(names)), values, yerr=errors, color=_STYLE["emulator"], ecolor="gray")
    axes.axhline(median := np.median(values), color="black", label=f"median: {median:.1f}")
    axes.set_xticks(range(len(names)), names, rotation=90, size=7)
    axes.set(xlim=(-1, len(names)))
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
