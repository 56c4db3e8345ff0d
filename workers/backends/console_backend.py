"""The back end for games on our console. Compiled code plays a whole step and writes the row."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from envwire.atari.console import core, palettes
from envwire.atari.console.board import Env, Episode, StateCopies, Steps
from envwire.atari.console.emulator import ConsoleEmulator, MultiAgentConsole
from envwire.atari.console.states import rng
from envwire.atari.console.translator.background import translator_of
from envwire.atari.pixels.layout import attach
from envwire.atari.pixels.reducer import plan_for
from envwire.native import library
from envwire.native.threads import Job, ThreadPool
from envwire.protocol import messages as m
from envwire.protocol.messages import Open
from envwire.protocol.rows import AtariRowHeader, Rows, reduction_of
from envwire.workers.backends.atari_backend import AtariBackend
from envwire.workers.backends.base import Backend, BatchedBackend


class CompiledConsoleBackend(AtariBackend):
    """An AtariBackend whose hot methods call the console's compiled `core`."""

    def __init__(self, emulator: ConsoleEmulator, name: str, identity: str, request: Open) -> None:
        super().__init__(emulator, name, identity, request)
        self._driver = driver = emulator.driver
        self._translator = translator_of(driver.game, driver.image)
        self._env = env = Env(ctypes.pointer(driver.console), ctypes.pointer(self._episode))
        env.digest[:] = struct.unpack("<2q", bytes.fromhex(driver.game.md5))
        env.stops_at_life = m.STOP_AT_LIFE in self._conventions
        driver.console.unpooled = m.UNPOOLED in self._conventions
        env.max_resets = rng.max_resets(driver.game)
        self._address = ctypes.addressof(env)
        self._observed = request.observe != "ram"
        if request.observe == "screens":
            env.screen_bytes = emulator.screen_shape[0] * emulator.screen_shape[1]
        elif request.observe == "reduced":
            colors = emulator.rgb_palette, emulator.gray_palette
            plan = plan_for(reduction_of(request), emulator.screen_shape, *colors)
            self._reduced = attach(driver.console.canvas, plan)
            env.frame_bytes = self._reduced.nbytes

    def bind(self, rows: Rows, index: int) -> None:
        env, self._row = self._env, rows.of(index)
        self._raw = rows.raw[index]
        env.status = self._raw[8 * (self._driver.game.seats - 1) :].ctypes.data_as(
            ctypes.POINTER(AtariRowHeader)
        )
        observation = self._row["obs0"].ctypes.data
        env.observation = observation if self._observed else None
        env.rams[0] = None if self._observed else observation
        env.rams[1] = self._row["ram"].ctypes.data if "ram" in self._row else None
        if "screen" in self._row:
            env.rgb_screen = self._row["screen"].ctypes.data
            padded = palettes.padded(self._game.rgb_palette)
            env.rgb_palette = (ctypes.c_uint32 * len(padded)).from_buffer_copy(padded.data)
        if (frames := self._row.get("frame_actions")) is not None:
            env.frame_actions, env.frame_action_count = frames.ctypes.data, len(frames)
        if "strength" in self._row:
            env.strength = self._row["strength"].ctypes.data_as(ctypes.POINTER(ctypes.c_float))

    def step(self, action: Any) -> None:
        codes, strengths = self._split(action)
        if self._translator.waiting:
            self._translator.poll()
        with self._driver.turning(strengths):
            core.step(self._address, codes, len(codes))

    def publish(self) -> None:
        pass  # `step` has already written the row.

    def batched(
        self, group: Sequence[Backend], threads: Callable[[], ThreadPool]
    ) -> BatchedBackend | None:
        backends = [each for each in group if isinstance(each, CompiledConsoleBackend)]
        return None if len(backends) < len(group) else _BatchedConsoles(backends, threads())

    def restore_without_observation(self, state: bytes, seed: int | None) -> None:
        self._load(state)
        self._write(0, self._episode.over, False, core.report)

    def _play(self, codes: bytes) -> tuple[float, int, bool]:
        return self._driver.play(codes, self._observed)

    def _show_unpooled(self) -> None:
        if self._observed:
            self._driver.show()

    def _write(
        self,
        reward: Any,
        terminated: bool,
        truncated: bool,
        write: Callable[..., int] = core.publish,
    ) -> None:
        seats, all_seats = self._driver.game.seats, self._driver.board.all_seats
        self._driver.console.rewards[:seats] = np.full(seats, reward, np.int64).tolist()
        write(self._address, terminated * all_seats, truncated * all_seats)


class MultiAgentConsoleBackend(CompiledConsoleBackend):
    """A game with several players on the console. It gives the rows of `MultiAgentAtariBackend`."""

    def __init__(self, emulator: MultiAgentConsole, name: str, request: Open) -> None:
        super().__init__(emulator, name, emulator.identity, request)
        self.description.metadata["turn_based"] = False
        self.seat_names = emulator.seat_names

    def step(self, action: Any) -> None:
        self._driver.console.seat_stride = frames = action.shape[1]
        core.step(self._address, action.tobytes(), frames)

    def _play(self, codes: bytes) -> tuple[Any, int, bool]:
        seats = self._driver.game.seats
        _, played, over = super()._play(codes * seats)
        return np.array(self._driver.console.rewards[:seats]), played, over


class _BatchedConsoles(BatchedBackend):
    """Runs the jobs of the console's `core` on a table of all envs."""

    def __init__(self, backends: list[CompiledConsoleBackend], threads: ThreadPool) -> None:
        self._threads, self._backends = threads, backends
        self._envs = (ctypes.POINTER(Env) * len(backends))(
            *(ctypes.pointer(each._env) for each in backends)
        )
        flags = [ctypes.addressof(each._episode) + Episode.running.offset for each in backends]
        self.running = np.array(flags, np.uintp)
        self._translators = list({each._translator for each in backends})
        self._indices, self._done = np.zeros(len(flags), np.int64), np.zeros(len(flags), np.bool_)
        self._copies = copies = StateCopies(self._envs)
        copies.indices = np.ctypeslib.as_ctypes(self._indices)
        copies.done = np.ctypeslib.as_ctypes(self._done)
        self._load, self._save = (_job(each, copies) for each in (core.load_job, core.save_job))

    def prepare(self) -> ThreadPool:
        for translator in self._translators:
            if translator.waiting:
                translator.poll()
        return self._threads

    def step_job(self, actions: list[np.ndarray]) -> Job:
        codes, *strengths = actions
        steps = Steps(self._envs, codes.ctypes.data)
        steps.code_stride, steps.width = codes.strides[0], codes.shape[-1]
        for each in strengths:
            steps.strengths, steps.strength_stride = each.ctypes.data, each.strides[0]
        return _job(core.step_job, steps)

    def restore(self, envs: np.ndarray, buffers: np.ndarray, indices: np.ndarray) -> list[int]:
        return self._unhandled_by(self._load, envs, buffers, indices)

    def clone(self, envs: np.ndarray, buffers: np.ndarray, indices: np.ndarray) -> list[int]:
        return self._unhandled_by(self._save, envs, buffers, indices)

    def _unhandled_by(
        self, job: Job, envs: np.ndarray, buffers: np.ndarray, indices: np.ndarray
    ) -> list[int]:
        self._copies.buffers, self._indices[: len(envs)] = buffers.ctypes.data, indices
        self._threads.run(job, envs)
        return (~self._done[: len(envs)]).nonzero()[0].tolist()


def _job(function: Callable[..., int], context: ctypes.Structure) -> Job:
    return Job(library.address_of(function), ctypes.addressof(context), context)
