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
    jax_scan,
    other_baselines,
    planner,
    recovery,
    resets,
    snapshots,
    throughput,
)
from envwire.bench.harness import hardware
from envwire.bench.harness.bare_emulators import precompile
from envwire.bench.harness.figures import Section
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.settings import Settings

FORMAT = 2  # Of the results. Format 1 is the same, with a "target" in some figures.
SECTIONS: dict[str, Callable[[Runner], Section]] = {
    "throughput": throughput.measure,
    "large": throughput.measure_large,
    "policy": throughput.measure_with_policy,
    "single": other_baselines.measure_single,
    "tcp": other_baselines.measure_tcp,
    "cartpole": other_baselines.measure_cartpole,
    "planner": planner.measure,
    "jax": jax_scan.measure,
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


def run(settings: Settings, log: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """Yield the results so far as JSON data, after each section.

    `log` hears of the progress, never during a slice.
    """
    start = time.perf_counter()
    sections: dict[str, Any] = {}
    for each in settings.by_game():
        precompile(each.game)
    with contextlib.closing(Runner(settings, log)) as runner:
        for name in settings.sections:
            log(f"Section {name}, at {time.perf_counter() - start:.0f} s")
            section = SECTIONS[name](runner)
            sections[name] = {key: getattr(section, key) for key in ("title", "figures", "notes")}
            yield {
                "format": FORMAT,
                "settings": dataclasses.asdict(settings),
                "hardware": hardware.describe(),
                "versions": hardware.versions(),
                "peer_settings": runner.variants,
                "sections": sections,
                "seconds": round(time.perf_counter() - start, 1),
            }
