"""The compiled processor and video chip leave ALE's memory exactly as ALE does."""

import ctypes
import os

import numpy as np
import pytest
from ale_py import ALEInterface, LoggerMode, roms

from envwire.atari.ale import ale_layout, fast_core
from envwire.atari.ale.ale_memory import Internals, without_blend_tables
from envwire.atari.ale.emulator import Emulator

ROUNDS, STEPS = 150, 150
# Paddles; the starfield; a chip in the cartridge; extra RAM; frames that end on the screen.
GAMES = ["pong", "journey_escape", "pitfall2", "elevator_action", "amidar"]
if os.environ.get("ENVWIRE_ALL_GAMES") == "1":
    ROUNDS, STEPS = 5000, 2500
    LEFT_TO_ALE = {"robotank", "combat", "joust", "maze_craze", "warlords"}
    GAMES = sorted(set(roms.get_all_rom_ids()) - LEFT_TO_ALE)
BUFFER_BYTES = 300 * 160
JAMS = [0x02, 0x12, 0x22, 0x32, 0x42, 0x52, 0x62, 0x72, 0x92, 0xB2, 0xD2, 0xF2]


def view(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class Console:
    """A loaded ALE. We may overwrite its cartridge, and run its processor by hand."""

    def __init__(self, game, compiled):
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self.ale = ALEInterface()
        self.ale.setInt("random_seed", 0)
        self.ale.setFloat("repeat_action_probability", 0.0)
        with without_blend_tables():
            self.ale.loadROM(roms.get_rom_path(game))
        self.tia = Internals(self.ale, game).tia
        assert not compiled or fast_core.install(self.tia)
        self.system = ale_layout.System.from_address(self.tia.system)
        self.cpu = ale_layout.Cpu.from_address(self.system.cpu)
        pages = (ale_layout.Page * ale_layout.PAGES).from_address(self.system.pages)
        self.rom = view(pages[64].readable, 4096)  # The bank that is mapped in.
        self.ram = view(pages[2].readable, 128)
        method = (ctypes.c_size_t * 10).from_address(self.cpu.methods)[ale_layout.CPU_EXECUTE]
        self._execute = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_size_t, ctypes.c_uint32)(method)
        self._start = self.ale.cloneState()

    def load(self, program, ram, line):
        """Begin a frame, with the beam on `line`."""
        self.ale.restoreState(self._start)
        self.rom[:] = 0xEA
        self.rom[:2] = 0x85, 0x02
        self.rom[2:5] = 0x4C, 0x00, 0xF0
        self.cpu.pc, self.cpu.halted = 0xF000, 0
        self.ale.act(0)  # Runs into the limit on lines, which ends the frame.
        self.rom[:], self.ram[:] = program, ram
        tia = self.tia
        tia.cursor, tia.drawn_to_clock, tia.line_clocks_left = tia.current, tia.first_clock, 228
        tia.vblank, tia.loses_color, tia.last_frame_lines = 0, line % 5 == 0, line
        self.system.cycles, self.cpu.pc, self.cpu.sp = 76 * line, 0xF000, 0xF0
        view(tia.current, BUFFER_BYTES)[:] = 0x55

    def run(self, instructions):
        return self._execute(self.system.cpu, instructions)

    def differences(self, other):
        expected = other.state()
        return [name for name, value in self.state().items() if value != expected[name]]

    def state(self):
        tia = self.tia
        return {
            "saved": self.ale.cloneState().serialize(),
            "masks": list(tia.masks),
            "cursor": tia.cursor - tia.current,
            "pixels": view(tia.current, BUFFER_BYTES).tobytes(),
        }


def noise(rng):
    program = rng.integers(256, size=4096, dtype=np.uint8)
    program[np.isin(program, JAMS)] = 0xEA
    return program


def kernel(rng):
    """Return a loop like a game's: loads and stores to a few of the TIA's registers, and waits."""
    registers = rng.choice(np.arange(1, 0x2D), size=rng.integers(2, 20))
    few_values, code = rng.integers(256, size=3), []
    for register in range(4, 0x28):  # Most objects off, so that each combination is met.
        shows = register in (0x0D, 0x0E, 0x0F, 0x1B, 0x1C, 0x1D, 0x1E, 0x1F)
        code += [0xA9, rng.integers(256) * (not shows or rng.random() < 0.3), 0x85, register]
    top = len(code)
    for _ in range(rng.integers(1, 40)):
        timer, load = rng.integers(0x94, 0x98), rng.choice([0xAD, 0xAE, 0xAC])
        pieces = [
            [0xA9, rng.choice(few_values), 0x85, rng.choice(registers)],
            [0xE8, 0x86, rng.choice(registers)],
            [0x85, rng.choice(registers)],
            [0x8D, rng.choice(registers), rng.integers(2)],
            [0x85, 0x02] * rng.integers(1, 4),
            [0x85, 0x02, 0x85, 0x2A],
            [0xEA] * rng.integers(1, 9),
            [0x45, rng.integers(16), 0x95, 0x80],
            [0xA9, rng.integers(256 if timer < 0x96 else 9), 0x8D, timer, 2],
            [load, 0x84, 2, rng.choice([0xD0, 0x10, 0x30]), 0xFB],
        ]
        code += pieces[rng.choice(10, p=[0.3, 0.1, 0.1, 0.05, 0.15, 0.05, 0.15, 0.06, 0.03, 0.01])]
    program = noise(rng)
    program[: len(code) + 3] = [*code, 0x4C, top & 0xFF, 0xF0 | top >> 8]
    return program


@pytest.mark.parametrize(
    ("game", "write"), [("seaquest", noise), ("ms_pacman", noise), ("seaquest", kernel)]
)
def test_random_programs_leave_the_same_memory_as_under_ale(game, write):
    rng = np.random.default_rng(0)
    ours, theirs = Console(game, compiled=True), Console(game, compiled=False)
    for number in range(ROUNDS):
        program, ram, line = write(rng), noise(rng)[:128], int(rng.integers(20, 60))
        ours.load(program, ram, line)
        theirs.load(program, ram, line)
        for instructions in rng.integers(1, [5, 50, 200, 200, 500, 2000]).tolist():
            assert ours.run(instructions) == theirs.run(instructions)
            assert ours.differences(theirs) == [], f"program {number}"


def idle(cycles):
    return [0x24, 0x80] * (cycles % 2) + [0xEA] * (cycles // 2 - cycles % 2)


SYNC, MOVE, UNSEEN = [0x85, 0x02], [0x85, 0x2A], [0x85, 0x20]
LIT = [0xA9, 0x44, 0x85, 0x09, *SYNC]
TIMER, LOAD_TIMER = [0x8D, 0x96, 0x02], [0xAD, 0x84, 0x02]
EDGES = {
    "unseen writes while blanking": [*LIT, *MOVE, *UNSEEN, *idle(6), *UNSEEN, *UNSEEN],
    "a write at the last blanked pixel": [*LIT, *MOVE, *idle(19), 0x85, 0x1B, *SYNC, *SYNC],
    "quiet lines after a late HMOVE": [*LIT, *idle(72), *MOVE, 0xA2, 80, 0xCA, 0xD0, 0xFD, *SYNC],
    "a timer that starts negative": [0xA9, 129, *TIMER, *LOAD_TIMER, 0x10, 0xFB],
    "a wait across a page": [0xA9, 9, *TIMER, *idle(498), *LOAD_TIMER, 0xD0, 0xFB],
}


def test_edges_that_chance_misses_leave_the_same_memory_as_under_ale():
    ours, theirs = Console("seaquest", compiled=True), Console("seaquest", compiled=False)
    for name, code in EDGES.items():
        for instructions in [*range(4, 14), 40, 250, 400]:
            for console in (ours, theirs):
                console.load(code + [0xEA] * (4096 - len(code)), 0, 41)
                console.run(instructions)
            assert ours.differences(theirs) == [], f"{name}, after {instructions}"


@pytest.mark.parametrize("game", GAMES)
def test_games_leave_the_same_memory_as_under_ale(game):
    ours, theirs = Console(game, compiled=True), Console(game, compiled=False)
    actions = np.random.default_rng(0).choice(theirs.ale.getMinimalActionSet(), STEPS)
    for step, action in enumerate(actions):
        for ale in (ours.ale, theirs.ale):
            for _ in range(4):
                ale.act(action)
            if ale.game_over():
                ale.reset_game()
        assert ours.differences(theirs) == [], f"step {step}"


def test_ale_averages_colors_again_once_we_have_loaded_a_game():
    Console("pong", compiled=False)
    ale = ALEInterface()
    ale.setBool("color_averaging", True)
    ale.loadROM(roms.get_rom_path("pong"))
    for _ in range(5):
        ale.act(0)
    assert ale.getScreenRGB()[100, 80].tolist() == [144, 72, 17]  # The court's brown.


def test_the_switch_leaves_ale_alone_with_the_same_bytes(monkeypatch):
    states = {}
    for switch in ("1", "0"):
        monkeypatch.setenv("ENVWIRE_NO_COMPILE", switch)
        emulator = Emulator(roms.get_rom_path("breakout"))
        emulator.play(bytes([1, 3] * 100), np.empty((2, 210, 160), np.uint8))
        states[emulator.compiled] = emulator.clone()
    assert states[True] == states[False]
