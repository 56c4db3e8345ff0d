"""The emulator limit: one process per core that does nothing but play frames."""

from __future__ import annotations

import itertools
import multiprocessing
import os
import signal
from multiprocessing.connection import Connection
from typing import Any

from ale_py import ALEInterface, LoggerMode

from envwire.bench import hardware
from envwire.bench.players import random_actions
from envwire.bench.settings import FRAME_SKIP, MAX_EPISODE_FRAMES, Settings
from envwire.bench.slices import Slice, timed
from envwire.protocol import machine, names


class BareEmulator:
    def __init__(self, settings: Settings, seed: int) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.ale = ale = ALEInterface()
        ale.setInt("random_seed", seed)
        ale.setFloat("repeat_action_probability", settings.sticky_p)
        ale.setInt("max_num_frames_per_episode", MAX_EPISODE_FRAMES)
        ale.loadROM(str(names.bundled_roms()[settings.game]))
        codes = [action.value for action in ale.getMinimalActionSet()]
        # A plain list: after numpy's AVX-512 code, some CPUs run the emulator a third slower.
        self._codes = itertools.cycle([codes[i] for i in random_actions(len(codes), 1)[:, 0]])

    def step(self) -> int:
        ale, code = self.ale, next(self._codes)
        for _ in range(FRAME_SKIP):
            ale.act(code)
        if ale.game_over():
            ale.reset_game()
        return 1


class Limit:
    """Uses no more processes than there are envs, as no pool could."""

    def __init__(self, settings: Settings) -> None:
        context, cores = multiprocessing.get_context("fork"), hardware.own_cores()
        self._pipes: list[Connection[Any, Any]] = []
        self._processes = []
        for index in range(min(machine.usable_cores(), settings.num_envs)):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            arguments = settings, index, cores[index : index + 1], theirs, self._pipes
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            theirs.close()
        self.play(0)  # Waits for the ROMs to load.

    def play(self, seconds: float) -> Slice:
        for pipe in self._pipes:
            pipe.send(seconds)
        parts: list[Slice] = [pipe.recv() for pipe in self._pipes]
        return Slice(sum(part.done for part in parts), max(part.seconds for part in parts))

    def close(self) -> None:
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()


def _serve(
    settings: Settings,
    seed: int,
    cores: list[int],
    pipe: Connection[Any, Any],
    inherited: list[Connection[Any, Any]],
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for other in inherited:  # Otherwise the parent's death would not end `recv`.
        other.close()
    if cores:
        os.sched_setaffinity(0, cores)
    emulator = BareEmulator(settings, seed)
    try:
        while True:
            pipe.send(timed(emulator.step, pipe.recv()))
    except (EOFError, OSError):
        return
