"""The settings of an `ALEInterface`: ale-py's own, less those that the console cannot honor."""

from __future__ import annotations

from typing import Any

import ale_py

from envwire.protocol.errors import UsageError

# For each setting that the console supports at only one value: that value, and what it lacks.
_LACKING: dict[str, tuple[Any, str]] = {
    "display_screen": (False, "window"),
    "sound": (False, "sound"),
    "sound_obs": (False, "sound"),
    "record_sound_filename": ("", "sound"),
    "record_screen_dir": ("", "recorder of screens, only saveScreenPNG"),
    "cpu": ("low", "second model of the CPU"),
    "palette": ("standard", "other palette"),
    "paddle_min": (-1, "other lowest paddle resistance"),
}


def lacking(what: str, name: str) -> UsageError:
    return UsageError(f"envwire's console has no {what}. For {name}, use ale_py.ALEInterface.")


class Settings:
    """The methods of `ALEInterface` that get and set its settings.

    An interface of ale-py without a ROM keeps the values, so the keys, their types and defaults,
    and the errors are ALE's. Like there, a value takes effect at the next `loadROM`.
    """

    def __init__(self) -> None:
        self._settings = ale_py.ALEInterface()

    def getBool(self, key: str) -> bool:
        """Return a setting as a bool."""
        return self._settings.getBool(key)

    def getInt(self, key: str) -> int:
        """Return a setting as an int, or -1 for an unknown key."""
        return self._settings.getInt(key)

    def getFloat(self, key: str) -> float:
        """Return a setting as a float, or -1 for an unknown key."""
        return self._settings.getFloat(key)

    def getString(self, key: str) -> str:
        """Return a setting as text."""
        return self._settings.getString(key)

    def setBool(self, key: str, value: bool) -> None:
        """Change a setting. Raises UsageError if it asks for a window or for sound."""
        self._settings.setBool(key, _supported(key, value))

    def setInt(self, key: str, value: int) -> None:
        """Change a setting, such as `"random_seed"` or `"frame_skip"`."""
        self._settings.setInt(key, _supported(key, value))

    def setFloat(self, key: str, value: float) -> None:
        """Change a setting, such as `"repeat_action_probability"`."""
        self._settings.setFloat(key, _supported(key, value))

    def setString(self, key: str, value: str) -> None:
        """Change a setting. Raises UsageError if it asks for what the console lacks."""
        self._settings.setString(key, _supported(key, value))

    @staticmethod
    def setLoggerMode(mode: ale_py.LoggerMode) -> None:
        """Set how much ale-py prints. The console itself prints nothing."""
        ale_py.ALEInterface.setLoggerMode(mode)


def _supported(key: str, value: Any) -> Any:
    if key in _LACKING and value != _LACKING[key][0]:
        raise lacking(_LACKING[key][1], f"{key}={value!r}")
    return value
