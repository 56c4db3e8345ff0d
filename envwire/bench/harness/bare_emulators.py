"""Contenders that run only an emulator, with no pool around it: upper bounds for a pool."""

from __future__ import annotations

import abc
import functools
import itertools
import operator
from collections.abc import Callable

import numpy as np
from ale_py import ALEInterface, LoggerMode

from envwire.atari import emulators
from envwire.atari.games import roms
from envwire.bench.harness import hardware
from envwire.bench.harness.players import random_actions
from envwire.bench.harness.process import ContenderProcess
from envwire.bench.harness.settings import FRAME_SKIP, MAX_EPISODE_FRAMES, Settings
from envwire.bench.harness.slices import Slice, timed
from envwire.protocol import rows
from envwire.protocol.messages import Open, Reset
from envwire.system import host
from envwire.workers.backends import atari


class BareEmulator(abc.ABC):
    """One emulator in this process, played with random actions."""

    @abc.abstractmethod
    def step(self) -> int: ...

    def play(self, seconds: float) -> Slice:
        return timed(self.step, seconds)

    def close(self) -> None:  # noqa: B027
        pass


class BareAle(BareEmulator):
    """ale-py's emulator, which the peers also use. It plays frames, and reads no screen."""

    def __init__(self, settings: Settings, seed: int) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.ale = ale = ALEInterface()
        ale.setInt("random_seed", seed)
        ale.setFloat("repeat_action_probability", settings.sticky_p)
        ale.setInt("max_num_frames_per_episode", MAX_EPISODE_FRAMES)
        ale.loadROM(str(roms.bundled_roms()[settings.game]))
        codes = [action.value for action in ale.getMinimalActionSet()]
        # Keep numpy out of the loop: after its AVX-512 code, some CPUs run ALE a third slower.
        self._codes = itertools.cycle([codes[i] for i in random_actions(len(codes), 1)[:, 0]])

    def step(self) -> int:
        ale, code = self.ale, next(self._codes)
        for _ in range(FRAME_SKIP):
            ale.act(code)
        if ale.game_over():
            ale.reset_game()
        return 1


class BareConsole(BareEmulator):
    """envwire's console in a worker's back end, which also reduces screens to observations.

    Whatever speed a pool loses against this contender is the pool's overhead.
    """

    def __init__(self, settings: Settings, seed: int) -> None:
        precompile(settings.game)
        request = Open(envs=[], observe="reduced", max_episode_frames=MAX_EPISODE_FRAMES)
        self.backend = backend = atari.build(settings.game, {}, request)
        console = backend.description.console
        assert console is not None
        self.rows = rows.Rows(rows.atari_row(request, [console.screen_size]), 1, None)
        backend.bind(self.rows, 0)
        backend.reset(Reset(envs=[0], seeds=[0]), 0)
        picks = np.roll(random_actions(len(console.actions), 1)[:, 0], seed)
        self._codes = itertools.cycle([bytes([console.actions[i]] * FRAME_SKIP) for i in picks])

    def step(self) -> int:
        backend = self.backend
        backend.step(next(self._codes))
        backend.publish()
        if not backend.running:
            backend.reset(Reset(envs=[0], seeds=[None]), 0)
        return 1


class BareConsoles(BareEmulator):
    """One core's share of `settings.num_envs` consoles, stepped by a worker's compiled loop.

    Unlike the one console of `BareConsole`, these compete for the caches as a pool's envs do.
    """

    def __init__(self, settings: Settings, seed: int) -> None:
        from envwire.native.threads import ThreadPool

        count = max(settings.num_envs // host.usable_cores(), 1)
        self._consoles = [BareConsole(settings, seed * count + each) for each in range(count)]
        backends = [each.backend for each in self._consoles]
        self._rows = rows.Rows(self._consoles[0].rows.row, count)
        for index, backend in enumerate(backends):
            backend.bind(self._rows, index)
        batched = backends[0].batched(backends, lambda: ThreadPool(1, count))
        console = backends[0].description.console
        assert batched is not None
        assert console is not None
        self._batched, self._envs = batched, np.arange(count, dtype=np.uint16)
        picks = np.roll(random_actions(len(console.actions), count), seed, axis=0)
        self._plan = itertools.cycle(np.array(console.actions, np.uint8)[picks][..., None])
        self._codes = np.zeros((count, FRAME_SKIP), np.uint8)
        self._job = batched.step_job([self._codes])

    def step(self) -> int:
        self._codes[:], fields = next(self._plan), self._rows.fields
        self._batched.prepare().run(self._job, self._envs)
        for index in (fields["terminated"] | fields["truncated"]).nonzero()[0]:
            self._consoles[index].backend.reset(Reset(envs=[0], seeds=[None]), 0)
        return len(self._envs)


def precompile(game: str) -> None:
    """Translate a game, or one of PettingZoo's envs, to machine code, and cache it.

    Otherwise the first slices would run on the console's slower 6507 interpreter, and compete with
    the compiler for the cores.
    """
    if emulators.has_console():
        from envwire.atari.console.translator import translation

        rom = emulators.load_multi_agent_rom(game, {}) or emulators.load_rom(
            roms.bundled_roms()[game]
        )
        if rom.game is not None:
            translation.compiled(rom.game, rom.image)


class EmulatorPerCore:
    """Runs one bare emulator per core, each in its own process, and adds up their steps.

    It starts no more processes than there are envs, since a pool could not use more either.
    """

    def __init__(self, settings: Settings, kind: Callable[[Settings, int], BareEmulator]) -> None:
        cores = hardware.cores_to_pin()

        def start(index: int) -> BareEmulator:
            if cores:
                host.pin_to([cores[index]])
            return kind(settings, index)

        self._processes = [
            ContenderProcess(functools.partial(start, index))
            for index in range(min(host.usable_cores(), settings.num_envs))
        ]
        for process in self._processes:
            process.recv()

    def play(self, seconds: float) -> Slice:
        for process in self._processes:
            process.send(operator.methodcaller("play", seconds))
        parts: list[Slice] = [process.recv() for process in self._processes]
        return Slice(sum(part.done for part in parts), max(part.seconds for part in parts))

    def close(self) -> None:
        for process in self._processes:
            process.close()
