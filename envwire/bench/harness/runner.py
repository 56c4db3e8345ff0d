"""Starts the contenders, picks each peer's fastest thread setting, and times them.

A contender is a setup to be timed: envwire, a peer (another library), or a bare emulator. A variant
is a contender with one particular thread setting. A slice is a short timed interval; the
contenders' slices alternate.
"""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from envwire.bench.harness import figures
from envwire.bench.harness.contenders import CONTENDERS, Start, Variants
from envwire.bench.harness.figures import Section
from envwire.bench.harness.peers import UnavailableError
from envwire.bench.harness.players import Player
from envwire.bench.harness.process import ContenderProcess
from envwire.bench.harness.settings import Settings
from envwire.bench.harness.slices import Slice, interleave

_TRIAL_ROUNDS = 4


class Runner:
    """What all sections of a benchmark run share: the settings, the log and the tuning results."""

    def __init__(self, settings: Settings, log: Callable[[str], None]) -> None:
        self.settings, self.log = settings, log
        self.variants: dict[str, str] = {}  # The variant chosen for each tuned contender.
        self._players: dict[str, Player] = {}

    @contextlib.contextmanager
    def started(self, starts: Mapping[str, Start]) -> Iterator[dict[str, ContenderProcess]]:
        """Start the contenders in parallel, each in its own process, and yield them by name."""
        with contextlib.ExitStack() as cleanup:
            processes = {}
            for name, start in starts.items():
                processes[name] = cleanup.enter_context(contextlib.closing(ContenderProcess(start)))
            for process in processes.values():
                process.recv()
            yield processes

    @contextlib.contextmanager
    def tuned(
        self, names: Iterable[str], settings: Settings, section: Section, purpose: str = ""
    ) -> Iterator[dict[str, ContenderProcess]]:
        """Start the named contenders that are available, each with its fastest variant.

        Tuning is a short trial of all of a contender's variants. The winner is remembered in
        `self.variants` under the key `name + purpose`, and later calls reuse it. A section that
        needs its own tuning passes its own `purpose`, such as ", large".
        """
        offered = {
            name: self._candidates(name + purpose, variants)
            for name, variants in self.available(names, settings, section).items()
        }
        starts = {
            name + variant: each for name in offered for variant, each in offered[name].items()
        }
        with self.started(starts) as processes:
            best = {}
            for name, variants in offered.items():
                candidates = {variant: processes[name + variant] for variant in variants}
                variant = self._fastest(candidates)
                best[name] = candidates.pop(variant)
                for loser in candidates.values():
                    loser.close()
                if variant:
                    self.variants.setdefault(name + purpose, variant)
            yield best

    def available(
        self, names: Iterable[str], settings: Settings, section: Section
    ) -> dict[str, Variants]:
        """Return the variants of each contender that can run, and note the others in `section`."""
        found = {}
        for name in names:
            try:
                found[name] = CONTENDERS[name](settings)
            except UnavailableError as error:
                section.note(f"{name} is left out. {error}")
        return found

    def measure(self, processes: Mapping[str, ContenderProcess]) -> dict[str, list[Slice]]:
        """Time the contenders in interleaved slices."""
        self.log(f"Timing {', '.join(processes)}")
        seconds = self.settings.slice_s
        cases = {name: functools.partial(each.play, seconds) for name, each in processes.items()}
        return interleave(cases, self.settings.slices)

    def compare(self, starts: Mapping[str, Start], section: Section) -> None:
        """Start and time the contenders, and add their `Section.add_comparison` figures."""
        with self.started(starts) as processes:
            section.add_comparison(self.measure(processes))

    def records(self, process: ContenderProcess, name: str) -> list[Any]:
        """Fetch a player's `cpu` or `latencies` for the timed slices, without the warm-up's."""
        return list(process.call(operator.attrgetter(name))[-self.settings.slices :])

    def player(self, name: str) -> Player:
        """Return a contender that runs in this process. It is reused until the run ends."""
        if name not in self._players:
            start, *_ = self._candidates(name, CONTENDERS[name](self.settings)).values()
            player = start()
            assert isinstance(player, Player)
            self._players[name] = player
        return self._players[name]

    def close(self) -> None:
        with contextlib.ExitStack() as cleanup:
            while self._players:
                cleanup.callback(self._players.popitem()[1].close)

    def _candidates(self, key: str, variants: Variants) -> Variants:
        """Return all variants if `key` is still to be tuned, and else only the chosen variant."""
        if key not in self.variants and self.settings.tune:
            return variants
        variant = self.variants[key] if self.variants.get(key) in variants else next(iter(variants))
        return {variant: variants[variant]}

    def _fastest(self, candidates: dict[str, ContenderProcess]) -> str:
        """Return the fastest variant in a separate trial.

        The trial's slices are not reported: the winner's figures would be biased by lucky timings.
        """
        if len(candidates) == 1:
            return next(iter(candidates))
        seconds = self.settings.slice_s / 2
        cases = {name: functools.partial(each.play, seconds) for name, each in candidates.items()}
        trial = interleave(cases, min(_TRIAL_ROUNDS, self.settings.slices))
        return max(trial, key=lambda variant: figures.rate(trial[variant]).value)
