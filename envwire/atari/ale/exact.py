"""ALE with snapshots that restore exactly, which ALE's own do not.

`ExactAle` writes states in format 1, and reads both format 1 and the console's format 2. The
package `console.states` describes both formats.
"""

from __future__ import annotations

import struct

import numpy as np
from ale_py import ALEState

from envwire.atari.ale.ale_memory import AleInternals, without_blend_tables
from envwire.atari.ale.plain import PlainAle
from envwire.atari.console.states import format1, format2, rng
from envwire.atari.console.states.state import Screen, State, format_of
from envwire.atari.games.rom_file import Rom

_UINT = struct.Struct("<I")
# Offsets of two lengths in `ALEState.serialize()`: that of the hardware's state, and that of the
# text which holds the hardware's Mersenne Twister (see `states.rng`).
_HARDWARE_LENGTH_AT, _TWISTER_LENGTH_AT = 24, 78


class ExactAle(PlainAle):
    """An `Emulator` that adds `clone` and `restore` to `PlainAle`, through `AleInternals`."""

    def __init__(self, rom: Rom, mode: int | None = None, difficulty: int | None = None) -> None:
        assert rom.game is not None
        super().__init__(rom, mode, difficulty)
        self._game, self._internals = rom.game, AleInternals(self.ale, rom.game.name)
        self._tia, self._buffers = self._internals.tia, self._internals.buffers
        self._mode = self.ale.cloneState().getCurrentMode()
        self._resets, self._twister_is_stale = 0, False
        # Keep the state after the first reset, so that a fresh restart need not load the ROM again.
        loaded = self.clone()
        self.restart(fresh=False)
        self._fresh = self.clone()
        self.restore(loaded)

    def restart(self, fresh: bool) -> None:
        if fresh:
            return self.restore(self._fresh)
        # Stored states leave out the hardware's random generator (its "twister"), as only resets
        # draw from it. After a restore, rebuild the twister from the number of resets.
        if self._twister_is_stale:
            draws = rng.draws_before(self._game, self._resets + 1)
            twister = rng.packed(rng.advanced(rng.seeded(rng.CONSOLE_SEED), draws))
            self._load(format1.parse(self._game, self.clone())[0], rng.as_text(twister))
        self._resets += 1
        return self.ale.reset_game()

    def screen(self, out: np.ndarray) -> None:
        # `getScreen` returns a copy made after the last frame played, which is stale after a
        # restore.
        out[:] = self._buffers[self._tia.current]

    def clone(self) -> bytes:
        tia = self._tia
        state = self.ale.cloneState(include_rng=rng.uses_env_rng(self._game, self._mode))
        parts = format1.AleParts(
            self._mode,
            state.getDifficulty(),
            self._resets,
            tia.half_drawn,
            tia.grayed,
            tia.cursor - tia.current,
            self._internals.mask_offsets(),
            _with_twister(state.serialize(), b""),  # Drop the twister: 7 KB that do not compress.
            self._internals.unsaved.tobytes(),
            (self._buffers[tia.current], self._buffers[tia.other]),
        )
        return format1.join(self._game, parts)

    def restore(self, state: bytes) -> None:
        if format_of(self._game, state) == format1.VERSION:
            return self._load(format1.parse(self._game, state)[0])
        machine, screens, rng_state = format2.read(self._game, state)
        # Format 2 stores each screen as the state from which its frame can be replayed. Validate
        # those two states and the main state before the first replay changes anything.
        frame_starts = [self._frame_start_of(screen, rng_state) for screen in screens]
        parts = self._parts(State(machine, (Screen(b""), Screen(b"")), rng_state))
        shown, other = map(self._replay, frame_starts, screens)
        return self._load(parts._replace(screens=(shown, other)))

    def _load_rom(self) -> None:
        with without_blend_tables():
            super()._load_rom()

    def _parts(self, state: State) -> format1.AleParts:
        """Convert a console's state to the parts that ALE loads, and validate them."""
        return format1.parse(self._game, format1.write(self._game, state))[0]

    def _frame_start_of(self, screen: Screen, rng_state: rng.RngState) -> format1.AleParts | None:
        """Return the state that redraws a format-2 screen, or None if it has only pixels."""
        blank = Screen(b""), Screen(b"")
        if screen.frame_start is None:
            return None
        return self._parts(State(screen.frame_start, blank, rng.RngState(rng_state.resets)))

    def _replay(self, frame_start: format1.AleParts | None, screen: Screen) -> np.ndarray:
        """Return a format-2 screen's pixels by replaying its frame. This changes ALE's state."""
        pixels = np.zeros(self.screen_shape, np.uint8)
        if frame_start is not None:
            self._load(frame_start)
            self._internals.play_uncounted(screen.action)
            self.screen(pixels)
        tail = screen.tail.ljust(pixels.size - screen.covered, b"\0")
        pixels.reshape(-1)[screen.covered :] = np.frombuffer(tail, np.uint8)
        return pixels

    def _load(self, parts: format1.AleParts, twister: bytes = b"") -> None:
        """Put a state into ALE. `twister` is the hardware's twister as text, or empty."""
        tia, internals = self._tia, self._internals
        self.ale.restoreState(ALEState(_with_twister(parts.saved, twister)))
        self._mode, self._resets, self._twister_is_stale = parts.mode, parts.resets, not twister
        internals.unsaved[:] = np.frombuffer(parts.unsaved, np.uint8)
        tia.half_drawn, tia.grayed = parts.half_drawn, parts.grayed
        tia.cursor = tia.current + parts.cursor
        internals.set_masks(parts.masks)
        internals.map_slices(parts.saved)
        self._buffers[tia.current][:], self._buffers[tia.other][:] = parts.screens


def _with_twister(saved: bytes, text: bytes) -> bytes:
    """Return ALE's serialized state with the text of the hardware's twister replaced by `text`."""
    (hardware_bytes,) = _UINT.unpack_from(saved, _HARDWARE_LENGTH_AT)
    (old_bytes,) = _UINT.unpack_from(saved, _TWISTER_LENGTH_AT)
    head = saved[:_HARDWARE_LENGTH_AT] + _UINT.pack(hardware_bytes - old_bytes + len(text))
    before = saved[_HARDWARE_LENGTH_AT + _UINT.size : _TWISTER_LENGTH_AT]
    after = saved[_TWISTER_LENGTH_AT + _UINT.size + old_bytes :]
    return b"".join((head, before, _UINT.pack(len(text)), text, after))
