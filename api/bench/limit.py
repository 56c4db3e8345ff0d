"""The emulator limit: one process per core that does nothing but play frames."""

from __future__ import annotations

import functools
import itertools
import operator
import os
from collections.abc import Sequence

from ale_py import ALEInterface, LoggerMode

from envwire.bench import hardware
from envwire.bench.players import random_actions
from envwire.bench.remote import Remote
from envwire.bench.settings import FRAME_SKIP, MAX_EPISODE_FRAMES, Settings
from envwire.bench.slices import Slice, timed
from envwire.protocol import machine, names


class BareEmulator:
    def __init__(self, settings: Settings, seed: int, cores: Sequence[int] = ()) -> None:
        if cores:
            os.sched_setaffinity(0, cores)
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

    def play(self, seconds: float) -> Slice:
        return timed(self.step, seconds)

    def close(self) -> None:
        pass


class Limit:
    """Uses no more processes than there are envs, as no pool could."""

    def __init__(self, settings: Settings) -> None:
        cores = hardware.own_cores()
        self._remotes = [
            Remote(functools.partial(BareEmulator, settings, index, cores[index : index + 1]))
            for index in range(min(machine.usable_cores(), settings.num_envs))
        ]
        for remote in self._remotes:
            remote.hear()

    def play(self, seconds: float) -> Slice:
        for remote in self._remotes:
            remote.tell(operator.methodcaller("play", seconds))
        parts: list[Slice] = [remote.hear() for remote in self._remotes]
        return Slice(sum(part.done for part in parts), max(part.seconds for part in parts))

    def close(self) -> None:
        for remote in self._remotes:
            remote.close()
