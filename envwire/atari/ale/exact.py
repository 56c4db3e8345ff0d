"""ALE with states that restore exactly. It writes format 1, and reads format 2 as well."""

from __future__ import annotations

import struct

import numpy as np
from ale_py import ALEState

from envwire.atari.ale.ale_memory import Internals, without_blend_tables
from envwire.atari.ale.plain import PlainAle
from envwire.atari.console.states import chance, format1, format2
from envwire.atari.console.states.state import Screen, State, format_of
from envwire.atari.games.cartridges import Rom

_UINT = struct.Struct("<I")
# In `ALEState.serialize()`: the length of the console's state, and of the text of its twister.
_CONSOLE_AT, _TWISTER_AT = 24, 78


class ExactAle(PlainAle):
    def __init__(self, rom: Rom, mode: int | None = None, difficulty: int | None = None) -> None:
        assert rom.game is not None
        super().__init__(rom, mode, difficulty)
        self._game, self._internals = rom.game, Internals(self.ale, rom.game.name)
        self._tia, self._buffers = self._internals.tia, self._internals.buffers
        self._mode = self.ale.cloneState().getCurrentMode()
        self._resets, self._twister_is_stale = 0, False
        loaded = self.clone()
        self.restart(fresh=False)
        self._fresh = self.clone()
        self.restore(loaded)

    def restart(self, fresh: bool) -> None:
        if fresh:
            return self.restore(self._fresh)
        if self._twister_is_stale:  # Only a reset draws from it, so a restore leaves it out.
            draws = chance.draws_before(self._game, self._resets + 1)
            twister = chance.packed(chance.wound(chance.seeded(chance.CONSOLE_SEED), draws))
            self._load(format1.parse(self._game, self.clone())[0], chance.as_text(twister))
        self._resets += 1
        return self.ale.reset_game()

    def screen(self, out: np.ndarray) -> None:
        # `getScreen` returns a copy made after the last frame played, which a restore leaves stale.
        out[:] = self._buffers[self._tia.current]

    def clone(self) -> bytes:
        tia = self._tia
        state = self.ale.cloneState(include_rng=chance.matters_in(self._game, self._mode))
        parts = format1.Parts(
            self._mode,
            state.getDifficulty(),
            self._resets,
            tia.half_drawn,
            tia.grayed,
            tia.cursor - tia.current,
            self._internals.mask_offsets(),
            _with_twister(state.serialize(), b""),  # Its 7 KB of digits do not compress.
            self._internals.unsaved.tobytes(),
            (self._buffers[tia.current], self._buffers[tia.other]),
        )
        return format1.join(self._game, parts)

    def restore(self, state: bytes) -> None:
        if format_of(self._game, state) == format1.VERSION:
            return self._load(format1.parse(self._game, state)[0])
        machine, screens, drawn = format2.read(self._game, state)
        # Check all of it, before the first replay changes anything.
        origins = [self._origin_of(screen, drawn) for screen in screens]
        parts = self._parts(State(machine, (Screen(b""), Screen(b"")), drawn))
        shown, other = map(self._replay, origins, screens)
        return self._load(parts._replace(screens=(shown, other)))

    def _load_rom(self) -> None:
        with without_blend_tables():
            super()._load_rom()

    def _parts(self, state: State) -> format1.Parts:
        return format1.parse(self._game, format1.write(self._game, state))[0]

    def _origin_of(self, screen: Screen, drawn: chance.Chance) -> format1.Parts | None:
        blank = Screen(b""), Screen(b"")
        if screen.origin is None:
            return None
        return self._parts(State(screen.origin, blank, chance.Chance(drawn.resets)))

    def _replay(self, origin: format1.Parts | None, screen: Screen) -> np.ndarray:
        pixels = np.zeros(self.screen_shape, np.uint8)
        if origin is not None:
            self._load(origin)
            self._internals.play_uncounted(screen.action)
            self.screen(pixels)
        tail = screen.tail.ljust(pixels.size - screen.reach, b"\0")
        pixels.reshape(-1)[screen.reach :] = np.frombuffer(tail, np.uint8)
        return pixels

    def _load(self, parts: format1.Parts, twister: bytes = b"") -> None:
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
    """Return ALE's serialized state with another text for the console's twister."""
    (console_bytes,) = _UINT.unpack_from(saved, _CONSOLE_AT)
    (old_bytes,) = _UINT.unpack_from(saved, _TWISTER_AT)
    return b"".join(
        (
            saved[:_CONSOLE_AT],
            _UINT.pack(console_bytes - old_bytes + len(text)),
            saved[_CONSOLE_AT + _UINT.size : _TWISTER_AT],
            _UINT.pack(len(text)),
            text,
            saved[_TWISTER_AT + _UINT.size + old_bytes :],
        )
    )
