"""The console with states in ALE's format, so that tests can compare or forge their bytes."""

import ctypes

from envwire.atari.console.emulator import ConsoleEmulator
from envwire.atari.console.states import format1
from envwire.atari.console.states.state import Screen, State


def clone_in_format_1(emulator):
    if not isinstance(emulator, ConsoleEmulator):
        return emulator.clone()
    driver = emulator.driver
    screens = tuple(Screen(pixels_of(driver, driver.console.current ^ which)) for which in range(2))
    return format1.write(emulator.game, State(driver.machine, screens, emulator._rng_state))


def pixels_of(driver, which):
    driver.draw(which)
    return ctypes.string_at(driver.console.frame_buffers[which].pixels, driver.game.height * 160)


class Format1Console(ConsoleEmulator):
    clone = clone_in_format_1
