"""`ALEState`, a state of envwire's `ALEInterface`."""

from __future__ import annotations

from typing import Any

from envwire.atari.console.states import format2
from envwire.protocol.errors import UsageTypeError


class ALEState:
    """What `ALEInterface.cloneState` returns, with the methods of ale-py's `ALEState`.

    It can be pickled and compared. Like ALE's, it holds neither the screen nor the previous action.

    Args:
        serialized: The result of `serialize`.
    """

    __slots__ = ("_serialized",)

    def __init__(self, serialized: bytes = b"") -> None:
        if not isinstance(serialized, bytes):
            raise UsageTypeError(f"Pass the bytes from serialize(), not {serialized!r:.80}.")
        self._serialized = serialized

    def serialize(self) -> bytes:
        """Return the state in envwire's format, which later releases read, and ale-py cannot."""
        return self._serialized

    def getCurrentMode(self) -> int:
        """Return the game's mode."""
        return int(format2.machine_in(self._serialized).mode)

    def getDifficulty(self) -> int:
        """Return the game's difficulty."""
        return int(format2.machine_in(self._serialized).difficulty)

    def getFrameNumber(self) -> int:
        """Return the number of frames since the ROM was loaded."""
        return int(format2.machine_in(self._serialized).frames)

    def getEpisodeFrameNumber(self) -> int:
        """Return the number of frames since the last reset."""
        return int(format2.machine_in(self._serialized).episode_frames)

    def equals(self, other: object) -> bool:
        """Return whether `other` is the same state.

        Args:
            other: Any object.
        """
        return isinstance(other, ALEState) and self._serialized == other._serialized

    __eq__ = equals

    def __reduce__(self) -> Any:
        return ALEState, (self._serialized,)


ALEState.__module__ = "envwire.compat.ale"  # Users' pickles then name only the public path.
