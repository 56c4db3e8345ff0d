"""The back end for games on our console. Compiled code plays a whole step and writes the row."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from envwire.atari.console import core
from envwire.atari.console.board import Env, Steps
from envwire.atari.console.emulator import ConsoleEmulator
from envwire.atari.console.translator.background import translator_of
from envwire.atari.pixels.layout import attach
from envwire.atari.pixels.reducer import plan_for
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
        self._address = ctypes.addressof(env)
        self._shows_screen = "screen" in request.extras
        self._observed = request.observe != "ram"
        if request.observe == "screens":
            env.screen_bytes = emulator.screen_shape[0] * emulator.screen_shape[1]
        elif request.observe == "reduced":
            palettes = emulator.rgb_palette, emulator.gray_palette
            plan = plan_for(reduction_of(request), emulator.screen_shape, *palettes)
            self._reduced = attach(driver.console.canvas, plan)
            env.frame_bytes = self._reduced.nbytes

    def bind(self, rows: Rows, index: int) -> None:
        env, self._row = self._env, rows.of(index)
        self._raw = rows.raw[index]
        env.status = self._raw.ctypes.data_as(ctypes.POINTER(AtariRowHeader))
        observation = self._row["obs0"].ctypes.data
        env.observation = observation if self._observed else None
        env.rams[0] = None if self._observed else observation
        env.rams[1] = self._row["ram"].ctypes.data if "ram" in self._row else None

    def step(self, action: Any) -> None:
        codes, strengths = self._split(action)
        if self._translator.waiting:
            self._translator.poll()
        with self._driver.turning(strengths):
            core.step(self._address, codes, len(codes))
        self._write_screen()

    def publish(self) -> None:
        pass  # `step` has already written the row.

    def batched(self, group: Sequence[Backend]) -> BatchedBackend | None:
        backends = [each for each in group if isinstance(each, CompiledConsoleBackend)]
        needs_python = self._shows_screen or m.STRENGTHS in self._conventions
        return None if len(backends) < len(group) or needs_python else _BatchedConsoles(backends)

    def restore_without_observation(self, state: bytes, seed: int | None) -> None:
        self._load(state)
        core.report(self._address, 0, self._episode.over, False)

    def _play(self, codes: bytes) -> tuple[float, int, bool]:
        return self._driver.play(codes, self._observed)

    def _show_unpooled(self) -> None:
        if self._observed:
            self._driver.show()

    def _write(self, reward: float, terminated: bool, truncated: bool) -> None:
        core.publish(self._address, int(reward), terminated, truncated)
        self._write_screen()

    def _write_screen(self) -> None:
        """Write the RGB `screen` field, if requested. The compiled step leaves it out."""
        if self._shows_screen:
            shown = self._driver.observed()[1] if self._observed else self._driver.show()
            self._game.rgb_palette.take(shown, axis=0, out=self._row["screen"], mode="clip")


class _BatchedConsoles(BatchedBackend):
    """Passes a table of all envs' addresses to `core`, which loops over them."""

    def __init__(self, backends: list[CompiledConsoleBackend]) -> None:
        self._count = len(backends)
        self._table = np.array([each._address for each in backends], np.uintp)
        self._translators = list({each._translator for each in backends})

    def stepper(self, envs: np.ndarray, codes: np.ndarray) -> Callable[[int], int | None]:
        table, total, translators = self._table, self._count, self._translators
        strides = envs.strides[0], codes.strides[0], codes.shape[1]
        steps = Steps(envs.ctypes.data, codes.ctypes.data, *strides)

        def step(count: int) -> int | None:
            for translator in translators:
                if translator.waiting:
                    translator.poll()
            # `step_all` returns 0, or 1 + the index of an env that has no running episode.
            idle = core.step_all(table, total, ctypes.addressof(steps), count)
            return idle - 1 if idle else None

        return step

    def restore(self, envs: np.ndarray, buffers: np.ndarray, indices: np.ndarray) -> list[int]:
        return self._unhandled_by(core.load_all, envs, buffers, indices)

    def clone(self, envs: np.ndarray, buffers: np.ndarray, indices: np.ndarray) -> list[int]:
        return self._unhandled_by(core.save_all, envs, buffers, indices)

    def _unhandled_by(
        self, act: Callable[..., int], envs: np.ndarray, *where: np.ndarray
    ) -> list[int]:
        act(self._table, envs, *where, len(envs), done := np.empty(len(envs), np.bool_))
        return (~done).nonzero()[0].tolist()
