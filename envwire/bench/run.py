"""One run of the benchmark."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

from envwire.bench.cases import (
    batches,
    client,
    footprint,
    games,
    planner,
    recovery,
    resets,
    scanning,
    snapshots,
    special_cases,
    throughput,
)
from envwire.bench.harness import hardware
from envwire.bench.harness.figures import Section
from envwire.bench.harness.limit import translate
from envwire.bench.harness.lineup import Lineup
from envwire.bench.harness.settings import Settings

FORMAT = 2  # Of the results. Format 1 is the same, with a "target" in some figures.
SECTIONS: dict[str, Callable[[Lineup], Section]] = {
    "throughput": throughput.measure,
    "large": throughput.measure_large,
    "policy": throughput.measure_with_policy,
    "single": special_cases.measure_single,
    "tcp": special_cases.measure_tcp,
    "cartpole": special_cases.measure_cartpole,
    "planner": planner.measure,
    "jax": scanning.measure,
    "batches": batches.measure,
    "client": client.measure,
    "startup": footprint.measure_startup,
    "footprint": footprint.measure,
    "scaling": throughput.measure_scaling,
    "games": games.measure,
    # These start pools in this process, so they follow all that fork it.
    "reset": resets.measure,
    "snapshot": snapshots.measure,
    "recovery": recovery.measure,
}


def run(settings: Settings, tell: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """Yield the results so far as JSON data, after each section.

    `tell` hears of the progress, never during a slice.
    """
    start = time.perf_counter()
    sections: dict[str, Any] = {}
    for each in settings.by_game():
        translate(each.game)
    with contextlib.closing(Lineup(settings, tell)) as lineup:
        for name in settings.sections:
            tell(f"Section {name}, at {time.perf_counter() - start:.0f} s")
            section = SECTIONS[name](lineup)
            sections[name] = {key: getattr(section, key) for key in ("title", "figures", "notes")}
            yield {
                "format": FORMAT,
                "settings": dataclasses.asdict(settings),
                "hardware": hardware.describe(),
                "versions": hardware.versions(),
                "peer_settings": lineup.variants,
                "sections": sections,
                "seconds": round(time.perf_counter() - start, 1),
            }
