"""Runs the chosen sections of the benchmark, and collects their results."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from typing import Any

from envwire.bench.cases import (
    batches,
    client,
    cores,
    footprint,
    jax_scan,
    other_baselines,
    planner,
    recovery,
    remote,
    resets,
    snapshots,
    throughput,
)
from envwire.bench.cases.console import cleanrl, deep_states, drop_in, games, two_players
from envwire.bench.cases.off_policy import recording, replay_buffer
from envwire.bench.harness import hardware
from envwire.bench.harness.bare_emulators import precompile
from envwire.bench.harness.figures import Section
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.settings import Settings

FORMAT = 2  # The version of the results' JSON.
SECTIONS: dict[str, Callable[[Runner], Section]] = {
    "throughput": throughput.measure,
    "large": throughput.measure_large,
    "deep": deep_states.measure,
    "cleanrl": cleanrl.measure,
    "drop-in": drop_in.measure,
    "two-players": two_players.measure,
    "recording": recording.measure,
    "replay-buffer": replay_buffer.measure,
    "policy": throughput.measure_with_policy,
    "single": other_baselines.measure_single,
    "tcp": other_baselines.measure_tcp,
    "remote": remote.measure,
    "cores": cores.measure,
    "cartpole": other_baselines.measure_cartpole,
    "gymnasium": other_baselines.measure_gymnasium,
    "planner": planner.measure,
    "jax": jax_scan.measure,
    "batches": batches.measure,
    "client": client.measure,
    "startup": footprint.measure_startup,
    "footprint": footprint.measure,
    "scaling": throughput.measure_scaling,
    "games": games.measure,
    # The sections below start pools in this process. They must come after the sections above, which
    # fork this process to start their contenders.
    "reset": resets.measure,
    "snapshot": snapshots.measure,
    "recovery": recovery.measure,
}


def run(settings: Settings, log: Callable[[str], None]) -> Iterator[dict[str, Any]]:
    """Run the sections in `settings`. After each, yield all results so far as JSON data.

    `log` receives progress messages. It is never called while a slice is being timed.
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
