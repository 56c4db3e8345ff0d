"""Starts contenders, gives each peer its fastest thread setting, and times them."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping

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
    def __init__(self, settings: Settings, log: Callable[[str], None]) -> None:
        self.settings, self.log = settings, log
        self.variants: dict[str, str] = {}  # The setting that each tuned contender plays with.
        self._players: dict[str, Player] = {}

    @contextlib.contextmanager
    def started(self, starts: Mapping[str, Start]) -> Iterator[dict[str, ContenderProcess]]:
        """Start these side by side, each in its own process."""
        with contextlib.ExitStack() as cleanup:
            processes = {}
            for name, start in starts.items():
                processes[name] = cleanup.enter_context(contextlib.closing(ContenderProcess(start)))
            for process in processes.values():
                process.recv()
            yield processes

    @contextlib.contextmanager
    def tuned(
        self, names: Iterable[str], settings: Settings, section: Section, use: str = ""
    ) -> Iterator[dict[str, ContenderProcess]]:
        """Start the contenders that can take part. Each is tuned once for each kind of `use`."""
        offered = {
            name: self._narrowed(name + use, variants)
            for name, variants in self.available(names, settings, section).items()
        }
        starts = {name + kind: each for name in offered for kind, each in offered[name].items()}
        with self.started(starts) as processes:
            best = {}
            for name, variants in offered.items():
                rivals = {kind: processes[name + kind] for kind in variants}
                kind = self._fastest(rivals)
                best[name] = rivals.pop(kind)
                for loser in rivals.values():
                    loser.close()
                if kind:
                    self.variants.setdefault(name + use, kind)
            yield best

    def available(
        self, names: Iterable[str], settings: Settings, section: Section
    ) -> dict[str, Variants]:
        found = {}
        for name in names:
            try:
                found[name] = CONTENDERS[name](settings)
            except UnavailableError as error:
                section.note(f"{name} is left out. {error}")
        return found

    def measure(self, processes: Mapping[str, ContenderProcess]) -> dict[str, list[Slice]]:
        self.log(f"Timing {', '.join(processes)}")
        seconds = self.settings.slice_s
        cases = {name: functools.partial(each.play, seconds) for name, each in processes.items()}
        return interleave(cases, self.settings.slices)

    def player(self, name: str) -> Player:
        """Return a contender in this process, which stays until the run ends."""
        if name not in self._players:
            start, *_ = self._narrowed(name, CONTENDERS[name](self.settings)).values()
            player = start()
            assert isinstance(player, Player)
            self._players[name] = player
        return self._players[name]

    def close(self) -> None:
        with contextlib.ExitStack() as cleanup:
            while self._players:
                cleanup.callback(self._players.popitem()[1].close)

    def _narrowed(self, key: str, variants: Variants) -> Variants:
        if key not in self.variants and self.settings.tune:
            return variants
        kind = self.variants[key] if self.variants.get(key) in variants else next(iter(variants))
        return {kind: variants[kind]}

    def _fastest(self, rivals: dict[str, ContenderProcess]) -> str:
        """Hold a trial of its own: picking from the reported slices would reward luck."""
        if len(rivals) == 1:
            return next(iter(rivals))
        seconds = self.settings.slice_s / 2
        cases = {kind: functools.partial(each.play, seconds) for kind, each in rivals.items()}
        trial = interleave(cases, min(_TRIAL_ROUNDS, self.settings.slices))
        return max(trial, key=lambda kind: figures.rate(trial[kind]).value)
