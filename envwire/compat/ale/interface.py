"""`ALEInterface`: ale-py's emulator API on envwire's console, in the caller's process."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING, Any, NoReturn

import ale_py
import numpy as np

from envwire.atari import emulators
from envwire.atari.console.machine import LIVES, OVER, RAM_BYTES
from envwire.atari.games.actions import NAMES
from envwire.atari.games.rom_file import checked_choice
from envwire.compat.ale.settings import Settings, lacking
from envwire.compat.ale.state import ALEState
from envwire.native.settings import fallback_reason
from envwire.protocol import checks
from envwire.protocol.errors import UsageError, UsageTypeError
from envwire.system import extras

if TYPE_CHECKING:
    from envwire.compat.ale.loaded import LoadedGame

log = logging.getLogger("envwire.compat")


class _NoGame:
    """Stands in for the game until a ROM is loaded."""

    def __getattr__(self, name: str) -> NoReturn:
        raise UsageError("No ROM is loaded. Call loadROM() first.")


class ALEInterface(Settings):
    """A replacement for `ale_py.ALEInterface`, with its methods, settings and defaults.

    With the same `random_seed` it gives the same bytes, sticky actions included. docs/ale.md
    lists the few differences. A process that cannot run machine code gets ale-py's own class, with
    a warning. Before `loadROM`, all methods but those for settings raise UsageError.

    Examples:
        >>> import ale_py.roms
        >>> from envwire.compat.ale import ALEInterface
        >>> ale = ALEInterface()
        >>> ale.setInt("random_seed", 0)
        >>> ale.loadROM(ale_py.roms.get_rom_path("breakout"))
        >>> ale.act(ale_py.Action.FIRE), ale.lives(), ale.getScreenRGB().shape
        (0, 5, (210, 160, 3))
    """

    def __new__(cls) -> Any:
        if reason := fallback_reason():
            log.warning("ale-py runs in place of envwire's console, because %s.", reason)
            return ale_py.ALEInterface()
        return super().__new__(cls)

    def __init__(self) -> None:
        super().__init__()
        self._game: LoadedGame = _NoGame()  # type: ignore[assignment]

    def loadROM(self, rom: str | os.PathLike[str]) -> None:
        """Load a game with the current settings, and reset it.

        Args:
            rom: A ROM file. If its MD5 is unknown, it must be named after its game.

        Raises:
            UsageError: The file cannot be read, or the console cannot play it.
        """
        from envwire.compat.ale.loaded import LoadedGame

        path = checks.path("The ROM", rom or self.getString("rom_file"))
        if (loaded := emulators.load_rom(path)).game is None:
            raise lacking("description of this release or cartridge", repr(str(path)))
        self._game = LoadedGame(loaded.game, loaded.image, self._settings)
        self._settings.setString("rom_file", os.fspath(path))

    @staticmethod
    def isSupportedROM(rom: str | os.PathLike[str]) -> str | None:
        """Return the name of the game that has this file's MD5, or None.

        Args:
            rom: The ROM's path.
        """
        return ale_py.ALEInterface.isSupportedROM(os.fspath(rom))

    # Playing

    def act(self, action: ale_py.Action | int, paddle_strength: float = 1.0) -> int:
        """Play `frame_skip` frames, or none once the game is over.

        Args:
            action: An `ale_py.Action`, or its number from 0 to 17.
            paddle_strength: Scales how far each frame turns a paddle.

        Returns:
            The sum of the frames' rewards.

        Raises:
            UsageError: There is no such action.
        """
        return self._game.act(action, paddle_strength)

    def reset_game(self) -> None:
        """Start a new game, in the mode that was last set."""
        self._game.reset()

    def game_over(self, with_truncation: bool = True) -> bool:
        """Return whether the game has ended.

        Args:
            with_truncation: Whether being truncated counts too.
        """
        game = self._game
        return game.rule_values[OVER] != 0 or (with_truncation and game.is_truncated())

    def game_truncated(self) -> bool:
        """Return whether the frame cap, or `truncate_on_loss_of_life`, has ended the game."""
        return self._game.is_truncated()

    def lives(self) -> int:
        """Return the number of lives left."""
        return self._game.rule_values[LIVES]  # type: ignore[no-any-return]

    def getFrameNumber(self) -> int:
        """Return the number of frames since the ROM was loaded."""
        return self._game.machine.frames  # type: ignore[no-any-return]

    def getEpisodeFrameNumber(self) -> int:
        """Return the number of frames since the last reset."""
        return self._game.machine.episode_frames  # type: ignore[no-any-return]

    # What the game offers

    def getLegalActionSet(self) -> list[ale_py.Action]:
        """Return all actions that the game accepts."""
        game = self._game.game
        return [ale_py.Action(code) for code in range(len(NAMES)) if game.played_as(code) == code]

    def getMinimalActionSet(self) -> list[ale_py.Action]:
        """Return the actions that are needed to play the game."""
        return [*map(ale_py.Action, self._game.game.actions)]

    def getAvailableModes(self) -> list[int]:
        """Return the game's modes. The first is the default."""
        return list(self._game.game.modes)

    def getAvailableDifficulties(self) -> list[int]:
        """Return the game's difficulties."""
        return list(self._game.game.difficulties)

    def setMode(self, mode: int) -> None:
        """Choose the mode of the next reset. Raises UsageError if the game lacks it.

        Args:
            mode: One of `getAvailableModes()`.
        """
        game = self._game.game
        self._game.machine.mode = checked_choice(game.name, "mode", mode, game.modes)

    def setDifficulty(self, difficulty: int) -> None:
        """Set the difficulty switches now. Raises UsageError if the game lacks that difficulty.

        Args:
            difficulty: One of `getAvailableDifficulties()`.
        """
        game = self._game.game
        chosen = checked_choice(game.name, "difficulty", difficulty, game.difficulties)
        self._game.machine.difficulty = chosen

    # The screen and the RAM

    def getScreenDims(self) -> tuple[int, ...]:
        """Return the screen's `(height, width)`."""
        return self._game.screens.shapes["indices"]

    def getScreen(self, array: np.ndarray | None = None) -> Any:
        """Return the palette indices as uint8 `(height, width)`.

        Args:
            array: An array of that shape and dtype to write to, instead of a new one.
        """
        return self._game.screens.read("indices", array)

    def getScreenGrayscale(self, array: np.ndarray | None = None) -> Any:
        """Return the screen in gray as uint8 `(height, width)`.

        Args:
            array: An array of that shape and dtype to write to, instead of a new one.
        """
        return self._game.screens.read("gray", array)

    def getScreenRGB(self, array: np.ndarray | None = None) -> Any:
        """Return the screen as uint8 `(height, width, 3)`.

        Args:
            array: An array of that shape and dtype to write to, instead of a new one.
        """
        return self._game.screens.read("rgb", array)

    def saveScreenPNG(self, path: str | os.PathLike[str]) -> None:
        """Write the screen to a PNG file, twice as wide as it is, as ALE does. Needs Pillow.

        Args:
            path: The file.
        """
        extras.require("plot", "saveScreenPNG()", "PIL")
        from PIL import Image

        Image.fromarray(self.getScreenRGB().repeat(2, axis=1)).save(path, "PNG")

    def getRAMSize(self) -> int:
        """Return 128."""
        return RAM_BYTES

    def getRAM(self, array: np.ndarray | None = None) -> Any:
        """Return a copy of the RAM as uint8 `(128,)`.

        Args:
            array: An array of that shape and dtype to write to, instead of a new one.
        """
        return self._game.read_ram(array)

    def setRAM(self, index: int, value: int) -> None:
        """Write one byte. Raises UsageError for numbers out of range.

        Args:
            index: From 0 to 127.
            value: From 0 to 255.
        """
        at = checks.integer("setRAM's index", index, 0, RAM_BYTES - 1)
        self._game.write_ram(at, checks.integer("setRAM's value", value, 0, 255))

    def getAudio(self, array: np.ndarray | None = None) -> NoReturn:
        """Raises UsageError: the console has no sound.

        Args:
            array: Not used.
        """
        raise lacking("sound", "getAudio()")

    def getAudioSize(self) -> NoReturn:
        """Raises UsageError: the console has no sound."""
        raise lacking("sound", "getAudioSize()")

    # States

    def cloneState(self, include_rng: bool = False) -> ALEState:
        """Return the current state.

        Args:
            include_rng: Whether it also has the generator of sticky actions.
        """
        return ALEState(self._game.clone(include_rng))

    def cloneSystemState(self) -> ALEState:
        """Return `cloneState(include_rng=True)`."""
        return self.cloneState(include_rng=True)

    def restoreState(self, state: ALEState) -> None:
        """Continue from a state. As in ALE, the screen stays as it is until the next frame.

        Args:
            state: What `cloneState` returned for this ROM, in any process.

        Raises:
            SnapshotError: The state is damaged, or is of another ROM. Nothing has changed.
        """
        if not isinstance(state, ALEState):
            raise UsageTypeError(
                f"Pass a state from this class's cloneState(), not {state!r:.80}. The states of "
                "ale-py leave out parts of the console, and only ale-py can load them."
            )
        self._game.restore(state.serialize())

    def restoreSystemState(self, state: ALEState) -> None:
        """The same as `restoreState`.

        Args:
            state: What `cloneSystemState` returned.
        """
        self.restoreState(state)
