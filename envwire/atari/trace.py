"""Finds the first instruction in which the console and ALE differ, for `envwire verify --trace`.

Single-stepping is slow, so the random play of `verification` is run in two passes. The first pass
compares the CPUs at the end of every frame, to find the first frame that differs. The second pass
steps ALE through that frame, and the console's interpreter is then stepped through it too.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator

from envwire.atari.ale.ale_cpu import AleCpu, CpuState
from envwire.atari.console import core
from envwire.atari.console.chips import bus, cartridge
from envwire.atari.console.chips.opcodes import OPCODES
from envwire.atari.console.driver import Driver, new_board
from envwire.atari.console.emulator import ConsoleEmulator
from envwire.atari.console.frames import MAX_INSTRUCTIONS
from envwire.atari.console.machine import RAM_BYTES, Machine
from envwire.atari.games.rom_file import Rom
from envwire.atari.verification import Comparison, DifferenceError

_CONTEXT = 8  # The number of equal instructions that are shown before the difference.
_HEADING = "         address  bytes     op   A  X  Y  SP flags   cycle next"


def explain(rom: Rom, mode: int | None, difficulty: int | None, frames: int, seed: int) -> str:
    """Return a listing of where the CPUs first differ in `Comparison.play_randomly(frames, seed)`.

    If no instruction differs, return a sentence that says where else to look.
    """
    first_pass = _Replay(rom, mode, difficulty)
    if not first_pass.differs(frames, seed):
        return (
            "The interpreter equals ALE when it draws every frame. Look in the translator, in "
            "skipped drawing, or in the loading of the ROM: those cannot be single-stepped."
        )
    second_pass = _Replay(rom, mode, difficulty, stepped_frame=first_pass.frame)
    second_pass.differs(frames, seed)
    place = f"frame {first_pass.frame:,} (the frames of resets included)"
    listing = collections.deque[str](maxlen=_CONTEXT)
    pairs = zip(first_pass.step_through_frame(), second_pass.ale_steps, strict=False)
    for count, ((instruction, ours), theirs) in enumerate(pairs, 1):
        if ours != theirs:
            title = f"Instruction {count:,} of {place} differs. The state after each instruction:"
            ending = [
                f"console  {instruction}  {_describe(ours, theirs)}",
                f"ALE      {instruction}  {_describe(theirs, ours)}",
            ]
            return "\n".join([title, _HEADING, *listing, *ending])
        listing.append(f"both     {instruction}  {_describe(ours, theirs)}")
    return (
        f"Both CPUs run the same instructions in {place}. Look in the drawing, in the end of the "
        "frame, or in the game's entry in games.toml."
    )


class _Replay(Driver):
    """A `Driver` that plays beside a new ALE, and compares the two CPUs after each frame.

    It stops at the first difference. `frame` is then the number of the last frame played, from 1.
    `ale_steps` gets ALE's state after each instruction of frame number `stepped_frame`.
    """

    def __init__(
        self, rom: Rom, mode: int | None, difficulty: int | None, stepped_frame: int = 0
    ) -> None:
        assert rom.game is not None
        super().__init__(rom.game, rom.image)
        self.plug_in(new_board(rom.game, rom.image))  # The shared board may have a translation.
        self.frame, self._stepped_frame = 0, stepped_frame
        self.ale_steps: list[CpuState] = []
        self._ale_frames = itertools.count(1)
        # ALE's state at the end of each frame that the console has yet to play. ALE plays first,
        # and is many frames ahead after a reset.
        self._ale_ends = collections.deque[CpuState]()
        self._comparison = comparison = Comparison(rom, mode, difficulty)
        comparison.consoles["interpreter, drawing"] = ConsoleEmulator(rom, mode, difficulty, self)
        self._ale_cpu = AleCpu(comparison.ale.ale, rom.name)
        # Loading a ROM cannot be traced, so copy ALE's RAM to remove any difference from loading.
        self.machine.memory[:RAM_BYTES] = self._ale_cpu.state().ram

    def differs(self, frames: int, seed: int) -> bool:
        """Play randomly, and return whether the emulators differ."""
        try:
            with self._ale_cpu.intercepting(self._play_ale_frame):
                self._comparison.play_randomly(frames, seed)
        except DifferenceError:
            return True
        return False

    def play(self, codes: bytes, observed: bool) -> tuple[int, int, bool]:
        (code,) = codes
        start = Machine.from_buffer_copy(self.machine)
        reward, played, over = super().play(codes, observed)
        if played:
            self._check_frame(start, self.game.played_as(code))
        return reward, played, over

    def hold(self, action: int, frames: int, scored: bool = True) -> None:
        for _ in range(frames):
            start = Machine.from_buffer_copy(self.machine)
            super().hold(action, 1, scored)
            self._check_frame(start, action)

    def step_through_frame(self) -> Iterator[tuple[str, CpuState]]:
        """Play the last frame again. Yield each instruction as text, and the state after it."""
        self.console.machine, action = self._last_frame
        core.begin_stepping(self.address, action)
        for _ in range(MAX_INSTRUCTIONS):
            instruction = self._disassemble()
            core.interpret(self.address, 1)
            yield instruction, _state_of(self.machine)
            if self.machine.cpu.halted:
                break

    def _play_ale_frame(self, max_instructions: int) -> None:
        if next(self._ale_frames) != self._stepped_frame:
            self._ale_cpu.execute(max_instructions)
        else:
            running = True
            while running and len(self.ale_steps) < max_instructions:
                running = self._ale_cpu.execute(1)
                self.ale_steps.append(self._ale_cpu.state())
        self._ale_ends.append(self._ale_cpu.state())

    def _check_frame(self, start: Machine, action: int) -> None:
        self.frame, self._last_frame = self.frame + 1, (start, action)
        if not self._ale_ends or self._ale_ends.popleft() != _state_of(self.machine):
            raise DifferenceError

    def _disassemble(self) -> str:
        """Return the address, the bytes and the mnemonic of the next instruction."""
        pc = self.machine.cpu.pc
        if not (bus.is_cartridge(pc) or bus.is_ram(pc)):
            return f"{pc:04X}     {'(a register)':13}"
        opcode = OPCODES[self._peek(pc)]
        code = bytes(self._peek(pc + offset) for offset in range(opcode.length))
        return f"{pc:04X}     {code.hex(' ').upper():10}{opcode.name}"

    def _peek(self, address: int) -> int:
        """Read the RAM or the ROM without side effects."""
        if not bus.is_cartridge(address):
            return int(self.machine.memory[address % RAM_BYTES])
        mapped = self.machine.slices[cartridge.window_of(address)]
        return int(self.board.rom[cartridge.rom_offset(mapped, address, self.board.bank_bit)])


def _state_of(machine: Machine) -> CpuState:
    cpu, cycle = machine.cpu, machine.cycle - machine.start_cycle
    negative, zero = cpu.nz & 0x180, not cpu.nz & 0xFF
    flags = map(bool, (negative, cpu.overflow, cpu.decimal, cpu.irq_disable, zero, cpu.carry))
    ram = bytes(machine.memory)[:RAM_BYTES]
    return CpuState(cpu.pc, cpu.a, cpu.x, cpu.y, cpu.sp, tuple(flags), cycle, ram)


def _describe(state: CpuState, other: CpuState) -> str:
    """Format a state's registers, and the bytes of its RAM that differ from `other`."""
    registers = bytes((state.a, state.x, state.y, state.sp)).hex(" ").upper()
    flags = "".join(name if on else "." for name, on in zip("NVDIZC", state.flags, strict=True))
    pairs = enumerate(zip(state.ram, other.ram, strict=True), 0x80)
    ram = "".join(f" ${at:02X}={ours:02X}" for at, (ours, theirs) in pairs if ours != theirs)
    return f"{registers} {flags} {state.cycle:6} {state.pc:04X}{ram}"
