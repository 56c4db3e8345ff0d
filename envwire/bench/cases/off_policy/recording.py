"""Measures a recording's size, what writing it costs, and how fast it is read."""

from __future__ import annotations

import contextlib
import functools
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from envwire.bench.harness import figures
from envwire.bench.harness.bare_emulators import precompile
from envwire.bench.harness.contenders import envwire_player
from envwire.bench.harness.figures import Measurement, Section
from envwire.bench.harness.runner import Runner
from envwire.bench.harness.settings import Settings
from envwire.bench.harness.slices import Slice, timed
from envwire.recording.reader import open_recording

_LIVE, _WRITING, _READING = "live", "recording", "reading"
_STEPS_PER_SECOND = 2000  # For each second of a case, each env of the file has this many steps.


class _Writing:
    """A pool that records. Each slice includes the writing, which would else fall into others."""

    def __init__(self, settings: Settings, path: Path) -> None:
        self._player = envwire_player(settings, envs_per_worker="auto", record=path)
        self.close = self._player.close

    def play(self, seconds: float) -> Slice:
        start, done = time.perf_counter(), self._player.play(seconds).done
        self._player.env._core.episodes.followers[-1].writer.flush()
        return Slice(done, time.perf_counter() - start)


class _Reading:
    """Records random play, and then reads its episodes again and again, each time on a new pool."""

    def __init__(self, settings: Settings, path: Path) -> None:
        player = envwire_player(settings, envs_per_worker="auto", record=path)
        with contextlib.closing(player):
            for _ in range(max(int(_STEPS_PER_SECOND * settings.case_s), 10)):
                player.step()

        def lengths() -> Iterator[int]:
            while True:
                yield from (len(each.actions) for each in open_recording(path).episodes())

        self._lengths = lengths()
        self.close = self._lengths.close  # type: ignore[attr-defined]

    def play(self, seconds: float) -> Slice:
        return timed(self._lengths.__next__, seconds)


def measure(runner: Runner) -> Section:
    section = Section(f'Recordings, {runner.settings.large_envs} envs, "auto"')
    for settings in runner.settings.large().by_game():
        section.group = settings.game
        precompile(settings.game)
        with tempfile.TemporaryDirectory() as folder:
            read = Path(folder, "read")
            starts = {
                _LIVE: functools.partial(envwire_player, settings, envs_per_worker="auto"),
                _WRITING: functools.partial(_Writing, settings, Path(folder, "written")),
                _READING: functools.partial(_Reading, settings, read),
            }
            with runner.started(starts) as processes:  # type: ignore[arg-type]
                timings = runner.measure(processes)
            size = read.stat().st_size / open_recording(read).steps
        for case, slices in timings.items():
            section.add(case, "steps/s", figures.rate(slices))
            if case != _LIVE:
                section.add(case, "x live", figures.ratio(slices, timings[_LIVE]))
        section.add(_WRITING, "bytes per step", Measurement.exact(size))
    return section
