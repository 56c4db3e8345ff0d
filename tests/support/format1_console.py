"""The console with states in ALE's format, so that tests can compare or forge their bytes."""

from envwire.atari.console.emulator import ConsoleEmulator
from envwire.atari.console.states import format1
from envwire.atari.console.states.state import State


def clone_in_format_1(emulator):
    if not isinstance(emulator, ConsoleEmulator):
        return emulator.clone()
    screens = emulator.driver.screens(in_pixels=True)
    return format1.write(
        emulator.game, State(emulator.driver.machine, screens, emulator._rng_state)
    )


class Format1Console(ConsoleEmulator):
    clone = clone_in_format_1
