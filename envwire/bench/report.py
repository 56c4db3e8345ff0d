"""Prints the benchmark's results as tables."""

from __future__ import annotations

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

_ENOUGH_SLICES = 10  # With fewer slices, the bootstrap understates the noise.


def show(results: dict[str, Any]) -> None:
    """Print the results from `run.run`: the settings and the machine, then each section."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200  # Do not wrap tables that go to a file or a pipe.
    settings, hardware = results["settings"], results["hardware"]
    console.print(
        f"{', '.join([settings['game'], *settings['more_games']])}; {settings['slices']} slices of "
        f"{settings['slice_s']:g} s; the run took {results['seconds']:.0f} s\n"
        f"{hardware['cpu']}, {hardware['usable_cores']} usable cores, {hardware['memory_gb']} GB, "
        f"{hardware['system']}"
    )
    console.print(", ".join(map(" ".join, results["versions"].items())))
    for name, variant in results["peer_settings"].items():
        console.print(f"{name}: {variant}")
    console.print("After each +- stands half the width of a 95% interval.")
    if settings["slices"] < _ENOUGH_SLICES:
        console.print(f"With fewer than {_ENOUGH_SLICES} slices, the intervals are too narrow.")

    for section in results["sections"].values():
        console.print(f"\n{section['title']}", style="bold")
        for group in dict.fromkeys(figure["group"] for figure in section["figures"]):
            console.print(_pivot(group, [f for f in section["figures"] if f["group"] == group]))
        for note in section["notes"]:
            console.print(note)


def _pivot(group: str, figures: list[dict[str, Any]]) -> Table:
    """Arrange one group's figures in a table, with a row per case and a column per measure."""
    cells = {(figure["case"], figure["measure"]): _cell(figure) for figure in figures}
    measures = list(dict.fromkeys(measure for _, measure in cells))
    columns = [Column(name, justify="right", overflow="fold") for name in measures]
    label = Column(group, overflow="fold")
    table = Table(label, *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for case in dict.fromkeys(case for case, _ in cells):
        table.add_row(case, *(cells.get((case, measure), "") for measure in measures))
    return table


def _cell(figure: dict[str, Any]) -> str:
    """Format a figure to about three digits, followed by half the width of its interval."""
    value, spread = figure["value"], (figure["high"] - figure["low"]) / 2
    digits = 0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2 if abs(value) >= 0.3 else 3
    return f"{value:,.{digits}f}" + (f" +-{spread:,.{digits}f}" if spread else "")
