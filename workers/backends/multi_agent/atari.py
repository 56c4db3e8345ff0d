"""The back end for multi-player Atari games on PettingZoo's ALE, which defines their rows."""

from __future__ import annotations

import zlib
from typing import Any

from envwire.atari.emulators import MultiAgentEmulator
from envwire.protocol.messages import Open
from envwire.workers.backends.atari_backend import AtariBackend


class MultiAgentAtariBackend(AtariBackend):
    """An AtariBackend with a reward and flags for each seat. All seats see the same screen.

    A step's ALE codes are shaped (seats, frames). In a reset's prologue, all seats play the same
    codes.
    """

    def __init__(self, game: MultiAgentEmulator, name: str, request: Open) -> None:
        super().__init__(game, name, game.identity, request)
        self.description.metadata["turn_based"] = False
        self.seat_names, self._emulator = game.seat_names, game

    def step(self, action: Any) -> None:
        emulator, row = self._emulator, self._row
        left, playing = self._episode.frame_cap - self._episode.frame, emulator.alive.copy()
        codes = action.T[: max(left, 1)]
        reward, played, self._episode.over = emulator.play(codes, self._screens)
        self._episode.frame += played
        if capped := played >= left:
            self._show_unpooled()
        self.running = not (capped or self._episode.over)
        self._write(reward, False, False)
        row["terminated"][:] = playing & ~emulator.alive
        row["truncated"][:] = emulator.alive & capped
        row["action"][:] = codes[played - 1] * playing

    def publish(self) -> None:
        """Do nothing: unlike the base class's `step`, this one has already written the row."""

    def _write(self, reward: Any, terminated: bool, truncated: bool) -> None:
        row, emulator = self._row, self._emulator
        emulator.ram(self._ram)
        row["reward"][:], row["terminated"][:], row["truncated"][:] = reward, terminated, truncated
        row["alive"][:] = row["acting"][:] = emulator.alive & self.running
        row["check"][()] = zlib.crc32(self._ram.data, self._episode.frame & 0xFFFFFFFF)
        row["lives"][()], row["frame_number"][()] = emulator.lives(), self._episode.frame
        row["action"][:] = 0
        if self._reducer is not None:
            self._reducer(self._screens, self._obs)
        if "ram" in row:
            row["ram"][:] = self._ram
        if "screen" in row:
            row["screen"][:] = self.render()
