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
from envwire.protocol.errors import Error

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
    try:
        with contextlib.closing(Lineup(settings, tell)) as lineup:
            sections = {n: dataclasses.asdict(SECTIONS[n](lineup)) for n in settings.sections}
    except (EOFError, BrokenPipeError, ConnectionResetError) as error:
        raise Error(
            f"A process of the limit or of Gymnasium ended during the run ({error!r}). If memory "
            "ran out, use a smaller --num-envs."
        ) from error
    return {
        "format": FORMAT,
        "settings": dataclasses.asdict(settings),
        "hardware": hardware.describe(),
        "versions": hardware.versions(),
        "peer_settings": lineup.variants,
        "sections": sections,
        "seconds": round(time.perf_counter() - start, 1),
    }
