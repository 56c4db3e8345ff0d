"""Draws a run's throughput, by game and by cores."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from envwire.bench.harness.contenders import CONTENDERS

SECTIONS = ("throughput", "large", "scaling")
_COLORS = ("black", "#756bb1", "#bbbbbb", "#9ecae1", "#3182bd", "#a1d99b", "#31a354")
_STYLE = dict(zip(CONTENDERS, (*_COLORS, "#fdae6b", "#e6550d", "#8c2d04"), strict=True))


def draw(results: dict[str, Any]) -> bytes:
    """Return a PNG with a panel for each of `SECTIONS` that was measured."""
    from matplotlib.figure import Figure

    shown = [name for name in SECTIONS if name in results["sections"]]
    figure = Figure(figsize=(max(5.0 * len(shown), 7.0), 4.2), layout="constrained")
    legend: dict[str, Any] = {}
    for name, axes in zip(shown, figure.subplots(1, len(shown), squeeze=False)[0], strict=True):
        section = results["sections"][name]
        series: dict[str, list[dict[str, Any]]] = {}
        for each in section["figures"]:
            if each["measure"] == "steps/s":
                series.setdefault(each["case"], []).append(each)
        legend |= (_lines if name == "scaling" else _bars)(axes, series)
        axes.set(title=section["title"], ylabel="env steps per second", ylim=(0, None))
        axes.grid(axis="y", alpha=0.3)
        axes.set_axisbelow(True)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=5)
    hardware = results["hardware"]
    figure.suptitle(f"{hardware['cpu']}, {hardware['usable_cores']} cores", parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=90)
    return image.getvalue()


def _bars(axes: Any, series: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    games = list(dict.fromkeys(each["group"] for points in series.values() for each in points))
    drawn = {}
    for place, (name, points) in enumerate(series.items()):
        width = 0.85 / len(series)
        at = [games.index(each["group"]) - 0.425 + (place + 0.5) * width for each in points]
        values, errors = _with_errors(points)
        drawn[name] = axes.bar(at, values, width, yerr=errors, color=_STYLE[name], ecolor="gray")
    axes.set_xticks(range(len(games)), games)
    return drawn


def _lines(axes: Any, series: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    drawn = {}
    for name, points in series.items():
        cores = [int(each["group"].split()[0]) for each in points]
        drawn[name] = axes.errorbar(cores, *_with_errors(points), marker="o", color=_STYLE[name])
        axes.set(xticks=cores, xlabel="cores")
    return drawn


def _with_errors(points: list[dict[str, Any]]) -> tuple[np.ndarray, np.ndarray]:
    value, low, high = (
        np.array([each[key] for each in points]) for key in ("value", "low", "high")
    )
    return value, np.abs([value - low, high - value])
