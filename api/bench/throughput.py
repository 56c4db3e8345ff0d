"""Steps per second under random play."""

from __future__ import annotations

import functools

from envwire.bench import figures, hardware
from envwire.bench.contenders import PEERS, Lineup
from envwire.bench.figures import Section, Target
from envwire.bench.peers import UnavailableError
from envwire.bench.slices import interleave

_BASELINES = ["limit", "gymnasium", "envpool"]
_TARGETS = {
    ("envwire", "gymnasium"): Target("at least", 1.8),
    ("envwire", "envpool"): Target("at least", 1.0),
    ("envwire-auto", "limit"): Target("at least", 0.8),
    ("envwire-auto", "fastest peer"): Target("at least", 1.2),
}


def measure(lineup: Lineup) -> Section:
    settings, section = lineup.settings, Section("Throughput")
    cases = {}
    for name in settings.contenders:
        try:
            cases[name] = functools.partial(lineup.get(name).play, settings.slice_s)
        except UnavailableError as error:
            section.notes.append(f"{name} is left out. {error}")
    if not cases:
        return section
    lineup.tell(f"Timing {len(cases)} contenders")
    taken = interleave(cases, settings.slices)
    rates = {name: figures.rate(slices) for name, slices in taken.items()}

    baselines = {name: taken[name] for name in _BASELINES if name in taken}
    if peers := [name for name in PEERS if name in taken]:
        fastest = max(peers, key=lambda name: rates[name].value)
        baselines["fastest peer"] = taken[fastest]
        section.notes.append(f"The fastest peer is {fastest}.")
    for name, slices in taken.items():
        section.add(name, "steps/s", rates[name])
        for baseline, others in baselines.items():
            target = _TARGETS.get((name, baseline))
            section.add(name, f"x {baseline}", figures.ratio(slices, others), target)
    section.notes.append(
        f"With all contenders at rest, the cores were {hardware.busy_share(settings.slice_s):.0%} "
        "busy. More than a few percent makes the figures unreliable."
    )
    return section
