"""Generates shortcuts for loops that only pass time: one instruction, and a branch back to it.

Games wait for the timer in this way, and count down a register to time an object's position. A
shortcut runs where the branch is taken. It skips whole iterations, but never the last, so the
loop's own code still sets the flags.
"""

from __future__ import annotations

from envwire.atari.console.chips import bus, riot
from envwire.atari.console.chips.instructions import Processor
from envwire.atari.console.chips.opcodes import Mode
from envwire.atari.console.translator.discovery import Instruction
from envwire.native.values import Int, maximum, minimum, select

# Maps (timer register, branch) to the lowest timer value at which the loop still repeats.
_TIMER_FLOORS = {(riot.TIMER, "BNE"): 1, (riot.TIMER, "BPL"): 0, (riot.TIMER, "BMI"): 128}
_TIMER_FLOORS |= {(riot.TIMER_FLAG, "BPL"): 0}
_COUNTERS = {"DEX": "x", "DEY": "y"}
_LAST_COUNTS = {"BNE": 1, "BPL": 0}  # A counter's value before the last iteration.


def skip(p: Processor, body: Instruction, branch: Instruction, taken_cycles: Int) -> None:
    """Skip what iterations can be skipped. `taken_cycles` is what a taken branch costs extra."""
    r, name, condition = p.r, body.opcode.name, branch.opcode.name
    period = body.opcode.cycles + branch.opcode.cycles + taken_cycles
    if name in _COUNTERS and condition in _LAST_COUNTS:
        r.cycle += (getattr(r, _COUNTERS[name]) - _LAST_COUNTS[condition]) * period
        setattr(r, _COUNTERS[name], _LAST_COUNTS[condition])
    elif (name, body.opcode.mode, condition) == ("SBC", Mode.IMMEDIATE, "BCS") and body.operand:
        iterations = select(p.cpu.decimal == 0, (r.a & 0xFF) // body.operand, 0)
        r.a, r.cycle = r.a - iterations * body.operand, r.cycle + iterations * period
    elif (floor := _timer_floor(body, condition)) is not None:
        left = riot.cycles_above(p.console.machine.riot, floor, r.cycle)
        r.cycle += maximum(minimum(left - 1, p.console.stop_cycle - r.cycle), 0) // period * period


def _timer_floor(load: Instruction, condition: str) -> int | None:
    """Return the entry of `_TIMER_FLOORS` for a loop, or None unless it polls the timer."""
    loads = ("LDA", "LDX", "LDY") if condition == "BNE" else ("LDA", "LDX", "LDY", "BIT")
    if load.accessed is None or not bus.is_riot(load.accessed) or load.opcode.name not in loads:
        return None
    return _TIMER_FLOORS.get((load.accessed & 5, condition))
