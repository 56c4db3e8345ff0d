"""Runs a game on ALE through its public API alone, so that any version of ale-py works."""

from __future__ import annotations

from collections.abc import Mapping

import ale_py
import numpy as np
from ale_py import ALEInterface, LoggerMode

from envwire.atari.ale import ale_layout
from envwire.atari.console import palettes
from envwire.atari.console.states.rng import ENVIRONMENT_SEED
from envwire.atari.games.actions import check_codes
from envwire.atari.games.rom_file import Rom, checked_choice
from envwire.protocol.errors import UsageError
from envwire.system import host


def game_in(image: bytes) -> str | None:
    """Return the name of the one-player game that ALE recognizes by this ROM's MD5, or None."""
    with host.path_to(image) as path:  # Not named after a game: ALE also matches by file name.
        return ALEInterface.isSupportedROM(path)


class PlainAle:
    """An `emulators.Emulator` without snapshots. ALE's sticky actions and frame cap are off."""

    kind = "ale"

    def __init__(self, rom: Rom, mode: int | None = None, difficulty: int | None = None) -> None:
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.rom, self._choices = rom, (mode, difficulty)
        self._held: Mapping[int, int] = {}
        self.ale = ale = ALEInterface()
        ale.setFloat("repeat_action_probability", 0.0)
        ale.setInt("max_num_frames_per_episode", 0)
        ale.setInt("random_seed", ENVIRONMENT_SEED)
        self._load_rom()
        height, width = ale.getScreenDims()
        self.screen_shape = (height, width)
        self.minimal_actions = tuple(action.value for action in ale.getMinimalActionSet())
        # For a ROM that `games.toml` lacks, tell NTSC from PAL by the colors that ALE shows.
        screen, shown = ale.getScreen(), ale.getScreenRGB()
        ntsc = np.array_equal(palettes.of(False)[0][screen], shown)
        self.rgb_palette, self.gray_palette = palettes.of(rom.game.pal if rom.game else not ntsc)

    def restart(self, fresh: bool) -> None:
        if fresh:
            self._load_rom()
        self.ale.reset_game()

    def play(
        self, codes: bytes, screens: np.ndarray, strength: float = 1.0
    ) -> tuple[int, int, bool]:
        check_codes(codes)
        act, game_over = self.ale.act, self.ale.game_over
        reward = frames = 0
        over = game_over()
        for code in codes:
            if over:
                break
            self.set_ram(self._held)
            reward += act(code, strength)
            over = game_over()
            frames += 1
            if frames == len(codes) - 1:
                self.screen(screens[0])
        self.screen(screens[1])
        if over or len(codes) == 1:
            screens[0] = screens[1]
        return reward, frames, over

    def screen(self, out: np.ndarray) -> None:
        self.ale.getScreen(out)

    def ram(self, out: np.ndarray) -> None:
        self.ale.getRAM(out)

    def set_ram(self, values: Mapping[int, int]) -> None:
        for address, value in values.items():
            self.ale.setRAM(address, value)

    def hold_ram(self, values: Mapping[int, int]) -> None:
        self._held = values

    def lives(self) -> int:
        return self.ale.lives()

    def frame_number(self) -> int:
        return self.ale.getEpisodeFrameNumber()

    def clone(self) -> bytes:
        raise self._no_snapshots()

    def restore(self, state: bytes) -> None:
        raise self._no_snapshots()

    def _load_rom(self) -> None:
        ale, name, (mode, difficulty) = self.ale, self.rom.name, self._choices
        palettes.load_as(ale, self.rom.image, name)
        if mode is not None:
            ale.setMode(checked_choice(name, "mode", mode, ale.getAvailableModes()))
        if difficulty is not None:
            offered = ale.getAvailableDifficulties()
            ale.setDifficulty(checked_choice(name, "difficulty", difficulty, offered))

    def _no_snapshots(self) -> UsageError:
        if self.rom.game is None:
            return UsageError(
                f"Only ALE can play this ROM of {self.rom.name}, and its own states do not restore "
                "exactly. For snapshots, use the ROM that ale-py ships, or a patch of that."
            )
        return UsageError(
            f"{self.rom.name} runs on ale-py {ale_py.__version__}, whose own states do not restore "
            f"exactly. Use envwire's console, or for emulator='ale' install "
            f"ale-py=={ale_layout.VERSION} on Linux."
        )
