"""A sample of `scripts/console_sweep.py`, and the rules as the console works them out."""

import random

import console_sweep
import pytest
from helpers import ALL_GAMES

from envwire.atari.ale.exact import ExactAle
from envwire.atari.console.chips import bus
from envwire.atari.console.states.state import counters_of
from envwire.atari.games.game import game_names
from envwire.atari.games.rom_file import read_rom
from envwire.atari.games.roms import bundled_roms
from envwire.atari.search import search
from envwire.atari.verification import Comparison, DifferenceError


def rom_of(game):
    return read_rom(bundled_roms()[game])


@pytest.mark.parametrize(
    ("game", "mode", "difficulty"),
    [
        ("pong", 1, 3),  # Paddles.
        ("journey_escape", None, None),  # The starfield, and frames shorter than the screen.
        ("montezuma_revenge", None, None),  # Slices.
        ("pitfall2", None, None),  # A chip in the cartridge.
        ("tic_tac_toe_3d", 2, None),  # Frames that outlast a call.
    ],
)
def test_interpreter_and_translation_play_as_ale_does(game, mode, difficulty):
    comparison = console_sweep.compared(rom_of(game), mode, difficulty)
    comparison.play_randomly(1200, seed=0)
    assert comparison.frames >= 1200


def scramble(comparison, rng, count):
    """Put the same random bytes in every emulator's RAM, and change nothing else."""
    ale = comparison.ale.ale
    for index in rng.sample(range(128), count):
        ale.setRAM(index, value := rng.randrange(256))
        for console in comparison.consoles.values():
            console.driver.machine.memory[index] = value
    # setRAM also leaves its byte on the data bus, where a frame has left the RAM's last one.
    ale.setRAM(127, ale.getRAM()[127])


@pytest.mark.parametrize("game", game_names())
def test_every_game_starts_as_in_ale_and_has_its_rules_whatever_the_ram_holds(game):
    rom, rng = rom_of(game), random.Random(game)
    comparison = Comparison(rom)
    comparison.add("interpreter", None, ways=("skipping",))
    (console,) = comparison.consoles.values()
    for _ in range(40 if ALL_GAMES else 1):
        comparison.restart()
        for _ in range(4):
            comparison.step(bytes([rng.randrange(18)]) * 3)
        for _ in range(6):
            scramble(comparison, rng, 6)
            before = counters_of(console.driver.machine, rom.game.rules)
            frames = comparison.frames
            comparison.step(bytes([rng.randrange(18)]))
            if comparison.frames > frames:
                expected = rom.game.rules.after_frame(before, bytes(console.driver.machine.memory))
                assert counters_of(console.driver.machine, rom.game.rules) == expected


@pytest.mark.parametrize("game", game_names() if ALL_GAMES else ["superman", "tutankham"])
def test_a_game_that_is_sent_astray_goes_the_same_way_as_in_ale(game):
    comparison, rng = console_sweep.compared(rom_of(game)), random.Random(game)
    cpu, places = comparison.consoles["translation, skipping"].driver.machine.cpu, []
    for _ in range(60 if ALL_GAMES else 12):
        comparison.restart()
        for _ in range(10):
            scramble(comparison, rng, rng.choice([1, 6, 20]))
            places.append(cpu.pc)
            comparison.step(bytes([rng.randrange(18)]) * rng.choice([1, 2, 4]))
    # Some games survive any RAM. The two of the sample begin frames outside their cartridge.
    assert ALL_GAMES or not all(map(bus.is_cartridge, places))


def test_states_that_a_search_finds_go_on_alike_in_both_emulators():
    rom = rom_of("seaquest")
    states, score = search(rom, 300)
    assert score > 0
    comparison = console_sweep.compared(rom, reference=ExactAle(rom))
    console_sweep.play_from(comparison, states[::-100], steps=10)
    assert comparison.frames > 100


@pytest.mark.parametrize(
    ("spoil", "report"),
    [
        (lambda ours: ours.machine.memory.__setitem__(13, 7), "RAM at byte 13 is 7 in the console"),
        (lambda ours: setattr(ours.machine, "episode_frames", 99), "frame number is 103 in the"),
        (lambda ours: setattr(ours.board, "hmove_blanks", False), "screen at row and column"),
    ],
)
def test_a_comparison_reports_the_first_difference(spoil, report):
    comparison = Comparison(rom_of("pong"))
    comparison.add("interpreter", None, ways=("skipping",))
    comparison.restart()
    spoil(comparison.consoles["interpreter, skipping"].driver)
    with pytest.raises(DifferenceError, match=f"After frame 4 .NOOP., the {report}"):
        comparison.step(bytes(4))
