"""Programs that no game contains run on our console as they do on ALE."""

import ctypes
import dataclasses

import numpy as np
import pytest
from format1_console import Format1Console
from helpers import ALL_GAMES

from envwire.atari.ale.exact import ExactAle
from envwire.atari.console.driver import new_board
from envwire.atari.console.emulator import ConsoleEmulator
from envwire.atari.console.machine import Machine
from envwire.atari.console.states import ale_machine, format1
from envwire.atari.console.states.state import Screen
from envwire.atari.console.translator import profile, translation
from envwire.atari.games.rom_file import read_rom
from envwire.atari.games.roms import bundled_roms
from envwire.native import jit

ROUNDS = 25 if ALL_GAMES else 1
JAMS = [0x02, 0x12, 0x22, 0x32, 0x42, 0x52, 0x62, 0x72, 0x92, 0xB2, 0xD2, 0xF2]
SYNC, MOVE, UNSEEN = [0x85, 0x02], [0x85, 0x2A], [0x85, 0x20]
LIT = [0xA9, 0x44, 0x85, 0x09, *SYNC]
TIMER, LOAD_TIMER = [0x8D, 0x96, 0x02], [0xAD, 0x84, 0x02]
STARS_READY = [0xA9, 0x70, 0x85, 0x22, 0xA9, 0x62, 0x85, 0x1D, 0x85, 0x06]
END_FRAME = [0xA9, 2, 0x85, 0, *SYNC, *SYNC, 0xA9, 0, 0x85, 0]


class Twins:
    """A game's machine in both emulators, with another program in its cartridge."""

    def __init__(self, game):
        self.rom = rom = read_rom(bundled_roms()[game])
        self.ours, self.theirs = Format1Console(rom), ExactAle(rom)
        self._start = self.ours.clone()
        address, size = self.theirs._internals._cartridge, len(rom.image)
        memory = ctypes.string_at(address, size + 256)
        self._their_image = address + memory.index(rom.image[:2048])

    def check(self, image, starts, rng, frames=3, hot=0):
        """Run the program from each start: in ALE, in the interpreter, and then translated."""
        image = bytes(image)
        ctypes.memmove(self._their_image, image, len(image))
        driver = self.ours.driver
        driver.plug_in(board := new_board(self.rom.game, image))
        cases = [self._case(start, rng, frames) for start in starts]
        with profile.watching(driver) as visits:
            self._follow(cases, "interpreter")
        translation.install(board, jit.compile_module(translation.writer_for(board, visits, hot)))
        with profile.watching(driver) as left:
            self._follow(cases, "translation")
        return left.sum() / visits.sum()

    def _case(self, start, rng, frames):
        self.ours.restore(self._start)
        machine = self.ours.driver.machine
        machine.memory[:128] = rng.bytes(128)
        machine.cpu.pc, machine.cpu.sp, machine.tia.vblank = start, 0xF0, 0
        machine.tia.last_lines += int(rng.integers(2))
        state, actions = self.ours.clone(), rng.integers(18, size=frames).tolist()
        self.theirs.restore(state)
        expected = []
        for action in actions:
            self.theirs._internals.play_uncounted(action)
            expected.append(self._facts(self.theirs))
        return state, actions, expected

    def _follow(self, cases, runner):
        for state, actions, expected in cases:
            for stride in (1, len(actions)):  # Looking at a frame draws it, and so the next ones.
                self.ours.restore(state)
                start = self.ours.driver.machine.cpu.pc
                for count, action in enumerate(actions, 1):
                    self.ours.driver.hold(action, 1)
                    if count % stride == 0:
                        ours, theirs = self._facts(self.ours), expected[count - 1]
                        wrong = [name for name in theirs if ours[name] != theirs[name]]
                        assert not wrong, f"{runner}, from {start:#x}, frame {count}"

    def _facts(self, emulator):
        parts, state = format1.parse(self.rom.game, emulator.clone())
        facts = ale_machine.fields_of(self.rom.game, state.machine)
        return facts | {"screens": state.screens, "unsaved": parts.unsaved}


def noise(rng, size=4096):
    program = rng.integers(256, size=size, dtype=np.uint8)
    program[np.isin(program, JAMS) & (rng.random(size) < 0.98)] = 0xEA
    return program


def display_loop(rng, at):
    """Return a loop like a game's: loads and stores to a few of the TIA's registers, and waits."""
    registers = rng.choice(np.arange(1, 0x2D), size=rng.integers(2, 20))
    few_values, code = rng.integers(256, size=3), []
    for register in range(4, 0x28):  # Most objects off, so that each combination is met.
        shows = register in (0x0D, 0x0E, 0x0F, 0x1B, 0x1C, 0x1D, 0x1E, 0x1F)
        code += [0xA9, rng.integers(256) * (not shows or rng.random() < 0.3), 0x85, register]
    frame = len(code)
    code += [0xA0, rng.integers(256)]  # Y counts the rounds until the frame ends.
    top = len(code)
    for _ in range(rng.integers(1, 30)):
        timer, load = rng.integers(0x94, 0x98), rng.choice([0xAD, 0xAE, 0x2C])
        pieces = {
            0.300: [0xA9, rng.choice(few_values), 0x85, rng.choice(registers)],
            0.101: [0xE8, 0x86, rng.choice(registers)],
            0.099: [0x85, rng.choice(registers)],
            0.031: [0x8D, rng.choice(registers), rng.integers(2)],
            0.019: [0xA2, rng.choice(registers), *[[0x95, 0], [0x9A, 0x08]][rng.integers(2)]],
            0.151: SYNC * rng.integers(1, 4),
            0.050: SYNC + MOVE,
            0.149: [0xEA] * rng.integers(1, 9),
            0.060: [0x45, rng.integers(16), 0x95, 0x80],
            0.030: [0xA9, rng.integers(256 if timer < 0x96 else 9), 0x8D, timer, 2],
            0.010: [load, rng.integers(0x84, 0x88), 2, rng.choice([0xD0, 0x10, 0x30]), 0xFB],
        }
        code += pieces[rng.choice(list(pieces), p=list(pieces))]
    ending = [0xA9, 2, 0x85, 1] * rng.integers(2) + END_FRAME + [0x85, 1]
    return [*code, 0x88, 0xF0, 3, *jump(at + top), *ending * rng.integers(2), *jump(at + frame)]


def jump(address):
    return [0x4C, address & 0xFF, address >> 8]


def idle(cycles):
    return [0x24, 0x80] * (cycles % 2) + [0xEA] * (cycles // 2 - cycles % 2)


def lines(count):
    return [0xA2, count, *SYNC, 0xCA, 0xD0, 0xFB]


FULL_FRAME = [*lines(250), *END_FRAME]  # The interpreter replays a frame that ends in mid-screen.


def pack(pieces):
    """Return a ROM with as many of these programs as fit, and where each begins."""
    image, starts = [], []
    for write in pieces:
        if len(image) + len(code := write(0xF000 + len(image))) <= 4000:
            starts.append(0xF000 + len(image))
            image += code
    return image + [0xEA] * (4096 - len(image)), starts


@pytest.mark.parametrize(
    "game", ["seaquest", "elevator_action", "montezuma_revenge", "pitfall2", "robotank"]
)
def test_random_bytes_run_as_in_ale(game):
    rng, twins = np.random.default_rng(0), Twins(game)
    for _ in range(ROUNDS):
        image = noise(rng, min(len(twins.rom.image), 8192))
        image = bytes(image) + twins.rom.image[len(image) :]
        twins.check(image, rng.integers(0xF100, 0x10000, size=16).tolist(), rng, frames=2)


def test_a_frame_that_begins_in_the_video_chip_runs_the_byte_that_ale_left_on_the_bus():
    rng = np.random.default_rng(0)
    Twins("seaquest").check(noise(rng), range(0, 0x80, 5), rng, frames=2)


@pytest.mark.parametrize(("game", "hot"), [("seaquest", 0), ("air_raid", 2**31)])
def test_random_display_loops_run_as_in_ale(game, hot):
    rng, twins = np.random.default_rng(0), Twins(game)
    for _ in range(3 * ROUNDS):
        image, starts = pack([lambda at: display_loop(rng, at)] * 20)
        interpreted = twins.check(image, starts, rng, frames=4, hot=hot)
        assert interpreted < 0.95


def test_loops_that_wait_for_an_input_are_skipped_and_loops_that_only_look_idle_are_not():
    def waiting(*body):
        return lambda at: [0xA9, 200, 0x8D, 0x97, 0x02, *body, 0xD0, 0x100 - len(body) - 2, 0x02]

    switches, timer = [0xAD, 0x82, 0x02], [0xAD, 0x84, 0x02]
    loops = [waiting(*switches, *[0xEA] * padding) for padding in range(6)]
    loops += [waiting(*timer), waiting(0xE6, 0x80, *switches), waiting(0xE8, *switches)]
    image, starts = pack(loops)
    twins = Twins("seaquest")
    twins.check(image, starts, np.random.default_rng(0), frames=4)
    twins._case(starts[0], np.random.default_rng(0), 0)
    with profile.watching(twins.ours.driver) as visits:
        twins.ours.driver.hold(0, 1)
    assert visits.sum() // 2 < 1_000  # Of the frame's 25,000 instructions.


EDGES = [
    [*LIT, *MOVE, *UNSEEN, *idle(6), *UNSEEN, *UNSEEN],  # Unseen writes while blanking.
    [*LIT, *MOVE, *idle(19), 0x85, 0x1B, *SYNC, *SYNC],  # A write at the last blanked pixel.
    [*LIT, *idle(72), *MOVE, 0xA2, 80, 0xCA, 0xD0, 0xFD, *SYNC],  # Quiet lines after a late HMOVE.
    [0xA9, 129, *TIMER, *LOAD_TIMER, 0x10, 0xFB],  # A timer that starts negative.
    [0xA9, 9, *TIMER, *idle(498), *LOAD_TIMER, 0xD0, 0xFB],  # A wait across a page.
    [*STARS_READY, *SYNC, *MOVE, *idle(18), 0x85, 0x22, *lines(9)],  # The starfield.
    *(
        [*SYNC, *MOVE, *idle(n), 0x85, reset, 0x85, 0x1F]
        for n in (0, 3, 4, 15, 17)
        for reset in (0x12, 0x13, 0x14)
    ),
    [0x02],  # A jam,
    [0xEA],  # and a program that never ends its frame.
]


def test_edges_that_chance_misses_run_as_in_ale():
    endings = [lambda at, code=code: [*lines(40), *code, *END_FRAME, *jump(at)] for code in EDGES]
    loops = [lambda at, code=code: [*code, *jump(at)] for code in EDGES]
    image, starts = pack(endings + loops)
    assert len(starts) == 2 * len(EDGES)
    Twins("seaquest").check(image, starts, np.random.default_rng(0))


def test_counting_loops_are_skipped_exactly():
    loops = [
        [0xA6, 0x80, 0xCA, 0xD0, 0xFD],  # DEX, BNE
        [0xA4, 0x80, 0x88, 0x10, 0xFD],  # DEY, BPL
        *(
            [mode, carry, 0xA5, 0x80, 0xE9, step, 0xB0, 0xFC]  # SBC, BCS
            for mode in (0xD8, 0xF8)  # Binary and decimal.
            for carry in (0x18, 0x38)
            for step in (1, 15, 200)
        ),
    ]
    after = [0x08, 0x85, 0x10, 0x85, 0x81, 0x28, 0xE6, 0x80]  # Store the flags and the timing.
    after += FULL_FRAME
    image, starts = pack([lambda at, code=code: [*code, *after, *jump(at)] for code in loops])
    assert Twins("seaquest").check(image, starts * 3, np.random.default_rng(0), frames=4) == 0


def test_code_in_the_ram_is_translated_and_may_change():
    def program(changed, at):
        # LDA #7, STA COLUBK, STA WSYNC, DEX, BNE to the start, RTS.
        routine = [0xA9, 7, 0x85, 0x09, *SYNC, 0xCA, 0xD0, 0xF7, 0x60]
        copy = [byte for to, each in enumerate(routine, 0x90) for byte in (0xA9, each, 0x85, to)]
        change, call = [0xA5, changed[0], 0x49, changed[1], 0x85, changed[0]], [0x20, 0x90, 0]
        return [*copy, *change, 0xA2, 10, *call, *FULL_FRAME, *jump(at + len(copy))]

    # In turn: the value, the register, LDA and LDY, and the branch's target.
    changes = [(0x91, 0x46), (0x93, 1), (0x90, 0x09), (0x98, 0x0C)]
    twins, rng = Twins("seaquest"), np.random.default_rng(0)
    for changed in changes:
        image, starts = pack([lambda at, changed=changed: program(changed, at)])
        interpreted = twins.check(image, starts, rng, frames=6)
        assert (interpreted > 0) == (changed[0] == 0x90)


def test_brk_and_rti_are_translated():
    handler = [0xE6, 0x80, 0x40]  # INC, RTI
    image, starts = pack([lambda at: handler, lambda at: [*[0, 9] * 20, *FULL_FRAME, *jump(at)]])
    image[-2:] = 0x00, 0xF0
    assert Twins("seaquest").check(image, starts[1:], np.random.default_rng(0)) == 0


@pytest.mark.parametrize("back", [[0x00, 0x00], [0x6C, 0xFE, 0xFF]], ids=["BRK", "JMP indirect"])
def test_an_endless_loop_through_a_vector_stops_at_the_frames_limit(back):
    image, starts = pack([lambda at: [0xA2, 0xFF, 0x9A, *back]])  # LDX, TXS
    image[-2:] = 0x00, 0xF0
    Twins("seaquest").check(image, starts, np.random.default_rng(0))


@pytest.mark.parametrize("count", [1, 2, 9])
def test_a_line_is_painted_again_if_only_a_color_within_it_differs(count):
    stripes = [byte for _ in range(count) for byte in (0x86, 0x09, 0x84, 0x09)]  # STX, STY
    frame = [*lines(60), 0xA6, 0x80, 0xA0, 0x44, *idle(18), *stripes, *lines(200), *END_FRAME]
    changes = [[0xE6, 0x80], []]
    image, starts = pack([lambda at, code=code: [*code, *frame, *jump(at)] for code in changes])
    Twins("seaquest").check(image, starts, np.random.default_rng(0), frames=6)


def test_an_hmove_at_every_cycle_moves_every_object_as_in_ale():
    def program(cycle, at):  # X steps through the motions.
        return [
            0xE8,
            0x8A,
            *[0x0A] * 4,
            0x85,
            0x20,
            0x8E,
            0x21,
            0,
            *SYNC,
            *idle(cycle),
            *MOVE,
            *jump(at),
        ]

    cycles = [0, *range(2, 77)]
    image, starts = pack([lambda at, cycle=cycle: program(cycle, at) for cycle in cycles])
    assert len(starts) == len(cycles)
    Twins("seaquest").check(image, starts, np.random.default_rng(0), frames=1)


@pytest.mark.parametrize("game", ["pong", "pitfall2"])
def test_no_bytes_of_a_machine_make_the_code_leave_its_memory(game):
    rng, rom = np.random.default_rng(0), read_rom(bundled_roms()[game])
    # A board of its own, with as many rows as any game has.
    driver = ConsoleEmulator(rom).driver
    driver.plug_in(board := new_board(dataclasses.replace(rom.game, height=250), rom.image))
    translation.install(board, translation.compiled(rom.game, rom.image))
    sound, constants = np.frombuffer(bytes(driver.machine), np.uint8), bytes(board)
    notes_end = [buffer.pixels + 300 * (160 + 64) for buffer in driver.console.frame_buffers]
    for _ in range(400 * ROUNDS):
        forged = np.where(rng.random(sound.size) < rng.random(), noise(rng, sound.size), sound)
        machine = Machine.from_buffer_copy(forged.astype(np.uint8).tobytes())
        machine.rule_values[:], machine.cpu.halted = [0] * len(machine.rule_values), 0
        machine.tia.half_drawn &= 1
        driver.load(machine, (Screen(b"", 100, 0, machine), Screen(b"")))
        driver.show()
        assert driver.play(bytes(2), observed=True)[1] > 0
    assert bytes(board) == constants
    assert all(ctypes.string_at(end - 15 * 64, 15 * 64) == bytes(15 * 64) for end in notes_end)
    assert not any(driver.console.canvas.changed[300:])
