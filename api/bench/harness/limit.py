"""Limits: one process per core that does nothing but play frames, in ALE or in our emulator."""

from __future__ import annotations

import abc
import functools
import itertools
import operator
import os
from collections.abc import Callable

import numpy as np
from ale_py import ALEInterface, LoggerMode

from envwire.atari.ale.emulator import Emulator
from envwire.atari.games import roms
from envwire.bench.harness import hardware
from envwire.bench.harness.players import random_actions
from envwire.bench.harness.remote import Remote
from envwire.bench.harness.settings import FRAME_SKIP, MAX_EPISODE_FRAMES, Settings
from envwire.bench.harness.slices import Slice, timed
from envwire.system import machine


class _Bare(abc.ABC):
    @abc.abstractmethod
    def step(self) -> int: ...

    def play(self, seconds: float) -> Slice:
        return timed(self.step, seconds)

    def close(self) -> None:  # noqa: B027
        pass


class BareEmulator(_Bare):
    """ALE as it is released, which the peers use."""

    def __init__(self, settings: Settings, seed: int) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.ale = ale = ALEInterface()
        ale.setInt("random_seed", seed)
        ale.setFloat("repeat_action_probability", settings.sticky_p)
        ale.setInt("max_num_frames_per_episode", MAX_EPISODE_FRAMES)
        ale.loadROM(str(roms.bundled_roms()[settings.game]))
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


class OwnEmulator(_Bare):
    """What a worker plays its frames with. What a pool loses against it is its own overhead."""

    def __init__(self, settings: Settings, seed: int) -> None:
        self.game = game = Emulator(roms.bundled_roms()[settings.game])
        game.restart(True)
        self._screens = np.zeros((2, *game.screen_shape), np.uint8)
        picks = np.roll(random_actions(len(game.minimal_actions), 1)[:, 0], seed)
        self._codes = itertools.cycle(
            [bytes([game.minimal_actions[i]] * FRAME_SKIP) for i in picks]
        )

    def step(self) -> int:
        if self.game.play(next(self._codes), self._screens)[2]:
            self.game.restart(False)
        return 1


class Limit:
    """Uses no more processes than there are envs, as no pool could."""

    def __init__(self, settings: Settings, kind: Callable[[Settings, int], _Bare]) -> None:
        cores = hardware.own_cores()

        def start(index: int) -> _Bare:
            if cores:
                os.sched_setaffinity(0, [cores[index]])
            return kind(settings, index)

        self._remotes = [
            Remote(functools.partial(start, index))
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
