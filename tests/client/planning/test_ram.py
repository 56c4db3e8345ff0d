"""RAM edits and each frame's action, against plain ALE."""

import os
import signal

import pytest
from helpers import assert_same, play, random_actions

import envwire
from envwire.atari.ale.plain import PlainAle
from envwire.atari.games.rom_file import read_rom
from envwire.atari.games.roms import bundled_roms

LIVES, PADDLE = 57, 70  # In Breakout's RAM.
KEYS = ("ram", "frame_actions")


@pytest.mark.parametrize("way", ["ipc", "tcp", "ale", "reference"])
def test_edits_and_sticky_actions_replay_on_plain_ale(make, tcp, way):
    options = {"tcp": {"address": tcp}, "ale": {"emulator": "ale"}}.get(way, {})
    options |= {"preprocess_at": "client"} if way == "reference" else {}
    pool = make("breakout", 2, seed=0, info_keys=KEYS, noop_max=9, fire_on_reset=True, **options)
    pool.hold_ram([PADDLE, 3], [[90, 0], [120, 7]], indices=[1, 0])
    held, ale = {PADDLE: 120, 3: 7}, PlainAle(read_rom(bundled_roms()["breakout"])).ale

    def follow(info):
        for code in info["frame_actions"][0][info["frame_actions"][0] != 255].tolist():
            for address, value in held.items():
                ale.setRAM(address, value)
            ale.act(code)
        assert_same(info["ram"][0], ale.getRAM())

    ale.reset_game()
    follow(pool.reset()[1])
    games, sticky = 0, 0
    for step, actions in enumerate(random_actions(pool, 150)):
        if step % 40 == 5:
            pool.set_ram(LIVES, [1], indices=[0])
            ale.setRAM(LIVES, 1)
            assert_same(pool.get_ram([1, 0])[1], ale.getRAM())
        if step == 100:
            pool.hold_ram([], [])
            held = {}
        if ale.game_over():
            ale.reset_game()
            games += 1
        follow(info := pool.step(actions)[-1])
        sticky += info["frame_actions"][0, 0] != info["frame_actions"][0, 3]
    assert games >= 2
    assert sticky > 10


@pytest.mark.filterwarnings("ignore::envwire.FaultWarning")
@pytest.mark.parametrize("transport", ["auto", "zmq"])
def test_edits_survive_recoveries_snapshots_and_branches(make, transport):
    pools = [make("breakout", 2, seed=1, transport=transport, envs_per_worker=2) for _ in range(2)]
    actions, results = random_actions(pools[0], 20), []
    for pool in pools:
        pool.reset()
        pool.hold_ram(PADDLE, [60, 100])
        play(pool, actions)
        pool.set_ram([LIVES], [2])
        if pool is pools[1]:
            os.kill(pool.worker_pids[0], signal.SIGKILL)
        stored = [each.to_bytes() for each in pool.clone_state()]
        results.append([*play(pool, actions), pool.get_ram()])
    assert pools[1].counters()["recoveries"] == 1
    assert_same(*results)

    other = make("breakout", 2, emulator="ale" if transport == "zmq" else "console")
    snapshots = [*map(envwire.Snapshot.from_bytes, stored)]
    start = other.reset() and other.clone_state()
    other.branch(other.states_of(snapshots), actions)
    assert_same(other.get_ram(), results[0][-1])
    other.restore_state(start)  # These hold nothing.
    pools[0].restore_state(start)
    assert_same(play(other, actions), play(pools[0], actions))
    assert (other.get_ram()[:, PADDLE] != results[0][-1][:, PADDLE]).all()


@pytest.mark.filterwarnings("ignore::envwire.FaultWarning")
def test_ram_stays_held_in_an_env_that_is_made_anew(make):
    pool = make("breakout", on_fault="truncate")
    pool.hold_ram(LIVES, 9)
    pool.reset()
    os.kill(pool.worker_pids[0], signal.SIGKILL)
    assert [each[-1]["lives"][0] for each in play(pool, [[0]] * 3)][-1] == 9


def test_bad_edits_are_refused_and_change_nothing(make):
    pool = make("pong", 2)
    with pytest.raises(envwire.UsageError, match="reset"):
        pool.set_ram(0, 0)
    pool.reset()
    before = pool.get_ram()
    for addresses, values, message in [
        (0x8D, 0, "write 0x0D"),
        (-1, 0, "0 to 127"),
        ([1, 1], 0, "repeats"),
        (0, 256, "0 to 255"),
        (0, 1.5, "integers"),
        ([0, 1, 2], [1, 2], "for each address"),
    ]:
        for edit in (pool.set_ram, pool.hold_ram):
            with pytest.raises(envwire.UsageError, match=message):
                edit(addresses, values)
    assert_same(pool.get_ram(), before)
    with pytest.raises(envwire.UsageError, match="no Atari game"):
        make("mock").hold_ram(0, 0)
