"""The Python back end for Atari envs: games on ALE, and the mock.

`console_backend` implements the same rules in compiled code. docs/protocol.md specifies them.
"""

from __future__ import annotations

import itertools
import struct
import zlib
from typing import Any

import numpy as np

from envwire.atari.console.board import Episode
from envwire.atari.emulators import Emulator
from envwire.atari.pixels.reducer import make_reducer
from envwire.protocol import messages as m
from envwire.protocol.errors import SnapshotError
from envwire.protocol.messages import ACTION_MEANINGS, AtariInfo, Description, Open, Reset
from envwire.protocol.reduction import Reduction
from envwire.protocol.rows import ATARI_ROW_HEADER, RAM_BYTES, Rows
from envwire.workers.backends.actions import PADDING
from envwire.workers.backends.base import Backend
from envwire.workers.backends.formats import AtariFormat

# The header of a state: frame number, game over, last action. The emulator's bytes follow.
STATE_HEADER = struct.Struct("<q?B")
# While RAM is held, this comes between the two: the version 3, a count, and then that many pairs of
# an address and a value. It cannot be mistaken for an emulator's bytes, which begin with 1 or 2.
_HELD_RAM = struct.Struct("<HB")
_HELD_RAM_VERSION = 3


class AtariBackend(Backend):
    """Plays one ALE action code per frame, as the request gives them.

    Sticky actions, frame skip, episodic lives and frame stacking are done by the client.
    """

    def __init__(self, game: Emulator, name: str, identity: str, request: Open) -> None:
        console = AtariInfo(
            screen_size=list(game.screen_shape),
            actions=list(game.minimal_actions),
            action_meanings=[ACTION_MEANINGS[code] for code in game.minimal_actions],
            rgb_palette=game.rgb_palette,
            gray_palette=game.gray_palette,
        )
        self.description = Description(name=name, identity=identity, console=console)
        self.emulator = getattr(game, "kind", None)  # The mock has none.
        self._game = game
        self._request = request
        self._episode = Episode(frame_cap=request.max_episode_frames or 2**62)
        self._conventions = set(request.conventions or ())
        self._held: dict[int, int] = {}

    @property
    def running(self) -> bool:
        return bool(self._episode.running)

    @running.setter
    def running(self, value: bool) -> None:
        self._episode.running = value

    def format(self) -> AtariFormat:
        return AtariFormat(request=self._request, seats=self.seats)

    def bind(self, rows: Rows, index: int) -> None:
        game, observe = self._game, self._request.observe
        self._row = row = rows.of(index)
        self._obs = row["obs0"][0]
        self._ram = self._obs if observe == "ram" else row.get("ram", np.zeros(RAM_BYTES, np.uint8))
        self._raw, self._ram_bytes = rows.raw[index].data, self._ram.data
        self._reducer = None
        shape = (2, *game.screen_shape)
        if observe == "screens":  # The field is sized for the worker's tallest screen.
            self._screens = self._obs.reshape(-1)[: np.prod(shape)].reshape(shape)
            return
        self._screens = np.zeros(shape, np.uint8)
        if observe == "reduced":
            reduction = Reduction(**self._request.reduction)
            self._reducer = make_reducer(
                reduction, game.screen_shape, game.rgb_palette, game.gray_palette
            )

    def reset(self, request: Reset, position: int) -> None:
        """Start a new game, then play the prologue (no-ops, FIRE).

        With `keep_game` and no seed, a game that is still running continues instead. If the game
        ends during the prologue, a new game starts, and the row has `terminated` set.
        """
        fresh = request.seeds[position] is not None
        keep = request.keep_game is not None and request.keep_game[position]
        if new_game := fresh or not (keep and self.running):
            self._restart(fresh)
        codes = b"" if request.prologue is None else request.prologue[position].tobytes()
        codes = codes.rstrip(PADDING)
        self._list_frames(codes)
        pool = request.pool_prologue is not None and request.pool_prologue[position]
        reward, ended, pooled = 0.0, False, False
        while codes:
            gained, played, over = self._play(codes)
            codes, pooled = codes[played or 1 :], pool and not over
            self._episode.frame += played
            if not ended:
                reward += gained
            if over:
                ended = True
                self._restart(False)
        if not pooled or m.UNPOOLED in self._conventions:
            self._show_unpooled()
        if (new_game or ended) and m.CAP_AFTER_PROLOGUE in self._conventions:
            self._episode.frame = 0
        if m.STRENGTHS in self._conventions:
            self._row["strength"][0] = 0
        self._episode.over, self._episode.action, self.running = False, 0, True
        self._write(reward, ended, False)

    def step(self, action: Any) -> None:
        action, strengths = self._split(action)
        left = self._episode.frame_cap - self._episode.frame
        if len(action) > left:
            action = action[: max(left, 1)]
        if self._conventions:
            reward, played, self._episode.over = self._play_frame_by_frame(action, strengths)
        else:
            reward, played, self._episode.over = self._play(action)
        self._episode.frame += played
        self._episode.action = action[played - 1]
        self._list_frames(action[:played])
        capped = played >= left
        if capped or m.UNPOOLED in self._conventions:
            self._show_unpooled()
        self.running = not (capped or self._episode.over)
        self._outcome = (reward, self._episode.over, capped)

    def _split(self, action: Any) -> tuple[bytes, np.ndarray | None]:
        """Return an action's codes and strengths, and write the last strength to the row."""
        if m.STRENGTHS not in self._conventions:
            return action, None
        codes, strengths = action
        self._row["strength"][0] = strengths[len(codes) - 1]
        return codes, strengths

    def _play_frame_by_frame(
        self, codes: bytes, strengths: np.ndarray | None
    ) -> tuple[float, int, bool]:
        """Like `_play`, for conventions that apply to each frame: strengths and stop-at-life."""
        game, screens, total = self._game, self._screens, 0.0
        lives = game.lives() if m.STOP_AT_LIFE in self._conventions else 0
        for frame in range(len(codes)):
            before, strength = screens[1].copy(), 1.0 if strengths is None else strengths[frame]
            reward, _, over = game.play(codes[frame : frame + 1], screens, float(strength))
            total += reward
            if over or 0 < game.lives() < lives:
                return total, frame + 1, over
        if len(codes) > 1:
            screens[0] = before
        return total, len(codes), False

    def publish(self) -> None:
        self._write(*self._outcome)

    def clone(self) -> bytes:
        head = STATE_HEADER.pack(self._episode.frame, self._episode.over, self._episode.action)
        if self._held:
            head += _HELD_RAM.pack(_HELD_RAM_VERSION, len(self._held))
            head += bytes(itertools.chain(*self._held.items()))
        return head + self._game.clone()

    def get_ram(self) -> np.ndarray:
        self._game.ram(ram := np.empty(RAM_BYTES, np.uint8))
        return ram

    def set_ram(self, values: dict[int, int], hold: bool) -> None:
        if hold:
            self._game.hold_ram(values)
            self._held = dict(sorted(values.items()))
        else:
            self._game.set_ram(values)
            self._write_ram()

    def _write_ram(self) -> None:
        """Bring the row's checksum and its copies of the RAM up to date."""
        ram = self.get_ram()
        self._row["check"][()] = zlib.crc32(ram.data, self._episode.frame & 0xFFFFFFFF)
        for name in ("ram", *["obs0"] * (self._request.observe == "ram")):
            if name in self._row:
                self._row[name][:] = ram

    def _list_frames(self, codes: bytes) -> None:
        """Write the action codes of the frames played, if the row has a place for them."""
        if (listed := self._row.get("frame_actions")) is not None:
            listed.data[:] = codes.ljust(len(listed), PADDING)[: len(listed)]

    def restore(self, state: bytes, seed: int | None) -> None:
        self._load(state)
        self._show_unpooled()
        self._write(0.0, self._episode.over, False)

    def _load(self, state: bytes) -> None:
        """Restore a state without updating the row."""
        if len(state) < STATE_HEADER.size or not 0 <= STATE_HEADER.unpack_from(state)[0] < 2**62:
            raise SnapshotError("This is no state of an Atari env. Use what CloneState returned.")
        held, rest = _split_held_ram(state[STATE_HEADER.size :])
        self._game.restore(rest)
        if held or self._held:
            self.set_ram(held, hold=True)
        self._list_frames(b"")
        self._episode.frame, self._episode.over, self._episode.action = STATE_HEADER.unpack_from(
            state
        )
        self.running = not self._episode.over

    def render(self) -> np.ndarray:
        shown = np.empty(self._game.screen_shape, np.uint8)
        self._game.screen(shown)
        return self._game.rgb_palette.take(shown, axis=0)

    def _play(self, codes: bytes) -> tuple[float, int, bool]:
        """Play a frame per code, up to game over. Return (reward, frames played, game over)."""
        return self._game.play(codes, self._screens)

    def _restart(self, fresh: bool) -> None:
        self._game.restart(fresh)
        self._episode.frame = self._game.frame_number()  # Some games play frames while resetting.

    def _show_unpooled(self) -> None:
        """Put the current screen in both of `_screens`, so that max-pooling has no effect."""
        self._game.screen(self._screens[1])
        self._screens[0] = self._screens[1]

    def _write(self, reward: float, terminated: bool, truncated: bool) -> None:
        """Write the whole row: status, checksum, observation and extras."""
        row, game = self._row, self._game
        game.ram(self._ram)
        check = zlib.crc32(self._ram_bytes, self._episode.frame & 0xFFFFFFFF)
        restarts_count = m.CAP_AFTER_PROLOGUE in self._conventions
        frame = game.frame_number() if restarts_count else self._episode.frame
        status = reward, terminated, truncated, check, game.lives(), frame, self._episode.action
        ATARI_ROW_HEADER.pack_into(self._raw, 0, *status)
        if self._reducer is not None:
            self._reducer(self._screens, self._obs)
        if self._request.extras:
            if "ram" in row:
                row["ram"][:] = self._ram
            if "screen" in row:
                game.rgb_palette.take(self._screens[1], axis=0, out=row["screen"], mode="clip")


def _split_held_ram(stored: bytes) -> tuple[dict[int, int], bytes]:
    """Return the RAM that a state holds, and the emulator's bytes."""
    if len(stored) < _HELD_RAM.size or _HELD_RAM.unpack_from(stored)[0] != _HELD_RAM_VERSION:
        return {}, stored
    end = _HELD_RAM.size + 2 * _HELD_RAM.unpack_from(stored)[1]
    pairs = stored[_HELD_RAM.size : end]
    if len(stored) < end or max(pairs[::2], default=0) >= RAM_BYTES:
        raise SnapshotError("The state's held RAM is damaged. Use what CloneState returned.")
    return dict(zip(pairs[::2], pairs[1::2], strict=True)), stored[end:]
