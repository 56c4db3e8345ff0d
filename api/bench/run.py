"""One run of the benchmark."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any

from envwire.bench import hardware, recovery, resets, snapshots, throughput
from envwire.bench.contenders import Lineup
from envwire.bench.figures import Section
from envwire.bench.settings import Settings

FORMAT = 1  # Of the results.
SECTIONS: dict[str, Callable[[Lineup], Section]] = {
    "throughput": throughput.measure,
    "reset": resets.measure,
    "snapshot": snapshots.measure,
    "recovery": recovery.measure,
}


def run(settings: Settings, tell: Callable[[str], None]) -> dict[str, Any]:
    """Return the results as JSON data. `tell` hears of the progress, never during a slice."""
    start = time.perf_counter()
    with contextlib.closing(Lineup(settings, tell)) as lineup:
        sections = {name: dataclasses.asdict(SECTIONS[name](lineup)) for name in settings.sections}
    return {
        "format": FORMAT,
        "settings": dataclasses.asdict(settings),
        "hardware": hardware.describe(),
        "versions": hardware.versions(),
        "peer_settings": lineup.variants,
        "sections": sections,
        "seconds": round(time.perf_counter() - start, 1),
    }
