"""PettingZoo's Atari games inside a worker: exact states, true colors, and what is refused.

One PAL cartridge runs by default, and all 24 games with ENVWIRE_ALL_GAMES=1.
"""

import functools
import os
import zlib

import numpy as np
import pytest

import envwire
from envwire.protocol import messages as m
from envwire.protocol.errors import ErrorCode
from envwire.workers.backends import multi_agent_names
from envwire.workers.backends.catalog import Catalog
from envwire.workers.env_group import EnvGroup

EVERYTHING = bool(os.environ.get("ENVWIRE_ALL_GAMES"))
GAMES = [game for game, family in multi_agent_names.GAMES.items() if family == "atari"]
ONE = "combat_tank_v2"


@functools.lru_cache(maxsize=1)
def group_of(game, emulator="ale"):
    request = m.Open(envs=[multi_agent_names.game(game)] * 2, emulator=emulator)
    return EnvGroup(request, Catalog(envs=(game,)), 0)


@pytest.mark.parametrize("game", GAMES if EVERYTHING else [ONE])
@pytest.mark.parametrize("emulator", ["console", "ale"])
def test_a_seed_or_a_state_makes_two_consoles_alike_whatever_they_played_before(game, emulator):
    group, random = group_of(game, emulator), np.random.default_rng(0)
    opened, backends = group.opened, group._backends
    assert opened.seats == multi_agent_names.known_seats(game)

    def step(envs):
        codes = random.choice(opened.envs[0].console.actions, (1, opened.seats, 1))
        codes = np.tile(codes.astype(np.uint8), (len(envs), 1, 4))
        running = backends[envs[0]].running
        request = m.Step(envs=envs, actions=[codes])
        result = group.handle(request if running else m.Reset(envs=envs, seeds=[None] * len(envs)))
        assert result.failures is None
        return [zlib.crc32(row) for row in result.rows]

    def check_alike():
        for _ in range(5):
            first, second = step([0, 1])
            assert first == second

    group.handle(m.Reset(envs=[0], seeds=[0]))
    for _ in range(20):
        step([0])
    group.handle(m.Reset(envs=[0, 1], seeds=[0, 0]))
    check_alike()
    for round in range(8 if EVERYTHING else 2):
        for env in (0, 1):
            for _ in range(random.integers(40)):
                step([env])
        if round % 4 == 1:
            group.handle(m.Reset(envs=[0], seeds=[None]))
        states = group.handle(m.CloneState(envs=[0])).states
        assert group.handle(m.RestoreState(envs=[1], states=states)).failures is None
        check_alike()
    group.handle(m.Reset(envs=[0, 1], seeds=[None, None]))
    check_alike()

    if emulator == "console":
        return
    ale, console = backends[0]._emulator._ale, opened.envs[0].console
    assert (group.handle(m.Render(envs=[0])).values[0] == ale.getScreenRGB()).all()
    assert (console.gray_palette[ale.getScreen()] == ale.getScreenGrayscale().ravel()).all()


def test_a_damaged_or_forged_state_is_refused_before_the_emulator_parses_it():
    group = group_of(ONE)
    group.handle(m.Reset(envs=[0], seeds=[0]))

    def clone():
        return group.handle(m.CloneState(envs=[0])).states[0].tobytes()

    sound = clone()
    system = sound.index(b"System")
    body = system - 80 - 128 - 256 * 160 - 2  # ALE's head; before it the screen, RAM and seats.
    bad = [sound[:-1], sound[:20], sound[:-1] + b"\x7f"]
    # The mode, the state's size, the RAM's size, and a digit of the random generator.
    for at in (system - 56, system - 48, sound.index(b"M6532") + 5, len(sound) - 200):
        forged = (sound[:at] + b"\x7f" + sound[at + 1 :])[body:]
        bad.append(sound[: body - 4] + zlib.crc32(forged).to_bytes(4, "little") + forged)
    assert sound[body - 4 : body] == zlib.crc32(sound[body:]).to_bytes(4, "little")
    for state in bad:
        result = group.handle(m.RestoreState(envs=[0], states=[np.frombuffer(state, np.uint8)]))
        assert [failure.code for failure in result.failures] == [ErrorCode.BAD_STATE]
    assert clone() == sound


@pytest.mark.parametrize(
    "codes",
    [np.zeros((1, 4), "u1"), np.zeros((1, 2, 0), "u1"), np.full((1, 2, 4), 18, "u1")],
    ids=["no seat axis", "no frames", "unknown code"],
)
def test_codes_that_the_emulator_cannot_play_are_refused(codes):
    with pytest.raises(envwire.UsageError, match=r"codes|frames"):
        group_of(ONE).handle(m.Step(envs=[0], actions=[codes]))
