"""The instruction trace finds the place at which a spoiled console leaves ALE."""

import pytest

from envwire.atari import trace
from envwire.atari.games.rom_file import read_rom
from envwire.atari.games.roms import bundled_roms


def rom_of(game):
    return read_rom(bundled_roms()[game])


def spoil_board(monkeypatch, spoil):
    def new_board(*arguments, make=trace.new_board):
        spoil(board := make(*arguments))
        return board

    monkeypatch.setattr(trace, "new_board", new_board)


@pytest.mark.parametrize(("game", "frame"), [("pong", 70), ("montezuma_revenge", 1)])
def test_single_stepping_gives_ales_states_and_changes_no_result(game, frame):
    rom = rom_of(game)
    replay, kept = trace._Replay(rom, None, None, stepped_frame=frame), {}

    def check_frame(start, action, check=replay._check_frame):
        check(start, action)
        kept[replay.frame] = start, action

    replay._check_frame = check_frame
    assert not replay.differs(frames=8, seed=0)
    replay._last_frame = kept[frame]
    assert [state for _, state in replay.step_through_frame()] == replay.ale_steps
    assert len(replay.ale_steps) > 1000


def test_the_trace_ends_at_an_instruction_that_differs_within_a_reset(monkeypatch):
    rom = rom_of("seaquest")
    assert rom.image[2:5] == bytes([0xA2, 0xFF, 0x9A])  # LDX #$FF; TXS
    spoil_board(monkeypatch, lambda board: board.rom.__setitem__(3, 0x7F))
    title, _, *lines = trace.explain(rom, None, None, 8, 0).splitlines()
    assert title.startswith("Instruction 3 of frame 1 ")
    first, second, ours, theirs = (line.split() for line in lines)
    assert (first[:4], second[:4]) == (["both", "F000", "78", "SEI"], ["both", "F001", "D8", "CLD"])
    assert ours[:7] == ["console", "F002", "A2", "7F", "LDX", "00", "7F"]
    assert (theirs[0], theirs[6]) == ("ALE", "FF")


def test_a_difference_in_the_drawing_alone_is_said_to_be_outside_the_cpu(monkeypatch):
    spoil_board(monkeypatch, lambda board: setattr(board, "hmove_blanks", False))
    assert "Both CPUs run the same instructions" in trace.explain(rom_of("pong"), None, None, 8, 0)
