"""The compiled clone and restore against Python's."""

import numpy as np
import pytest
from helpers import ALL_GAMES

from envwire.atari.games.game import game_names
from envwire.native.threads import ThreadPool
from envwire.protocol import rows
from envwire.protocol.limits import STATE_BUFFER_BYTES
from envwire.protocol.messages import Open, Reset
from envwire.steppath import state_buffers
from envwire.workers.backends import atari

FIRST = np.zeros(1, np.uint16)
PLACE = np.zeros(1, np.int64)


def started(game):
    request = Open(envs=[], observe="reduced")
    backend = atari.build(game, {}, request)
    own = rows.Rows(rows.atari_row(request, [backend.description.console.screen_size]), 1)
    backend.bind(own, 0)
    backend.reset(Reset(envs=[0], seeds=[0]), 0)
    return backend, backend.batched([backend], lambda: ThreadPool(1, 1)), own.raw


@pytest.mark.parametrize(
    "game", game_names() if ALL_GAMES else ["pong", "qbert", "pitfall2", "tic_tac_toe_3d"]
)
def test_a_buffer_holds_pythons_state_and_goes_on_alike(game):
    (source, saver, expected), (target, loader, row) = started(game), started(game)
    random, memory, compiled = (
        np.random.default_rng(0),
        np.zeros((1, STATE_BUFFER_BYTES), np.uint8),
        0,
    )
    for _ in range(60):
        state, codes = source.clone(), bytes([random.integers(18)]) * 4
        assert len(state) <= STATE_BUFFER_BYTES
        if saver.clone(FIRST, memory, PLACE):
            state_buffers.write(memory[0], state)
            assert loader.restore(FIRST, memory, PLACE) == [0]
            target.restore(state, None)
        else:
            assert state_buffers.read(memory[0]).tobytes() == state
            assert loader.restore(FIRST, memory, PLACE) == []
            compiled += 1
        for backend in (source, target):
            backend.step(codes) if backend.running else backend.reset(
                Reset(envs=[0], seeds=[None]), 0
            )
        assert np.array_equal(row, expected)
        assert target.clone() == source.clone()
        target.step(bytes(4))
    assert compiled > 30


def test_a_state_with_any_damaged_byte_is_left_to_python():
    backend, batched, _ = started("pong")
    backend.step(bytes(4))
    memory = np.zeros((1, STATE_BUFFER_BYTES), np.uint8)
    assert batched.clone(FIRST, memory, PLACE) == []
    for at in [*range(8), *range(18, 8 + len(backend.clone()))]:  # The counts have no checksum.
        memory[0, at] ^= 4
        assert batched.restore(FIRST, memory, PLACE) == [0]
        memory[0, at] ^= 4
    assert batched.restore(FIRST, memory, PLACE) == []
