"""A branch is a restore, a rollout and a clone."""

import dataclasses
import errno
import os
import signal
import threading

import numpy as np
import pytest
from helpers import assert_same, play, random_actions, wait_until

import envwire
from envwire.atari.console.states import format2
from envwire.atari.console.states.state import Screen
from envwire.atari.games.rom_file import read_rom
from envwire.atari.games.roms import bundled_roms
from envwire.client.planning import record_store
from envwire.client.transport.worker_handle import WorkerHandle
from envwire.protocol import limits
from envwire.protocol import messages as m


def explore(pool, plain, rounds, disturb=lambda _: None, start=lambda each: each.reset()):
    random, choices = np.random.default_rng(0), pool.single_action_space.n
    assert_same(start(pool), start(plain))
    states, snapshots = pool.keep_states().tolist(), plain.clone_state()
    for turn in range(rounds):
        disturb(turn)
        ids = random.permutation(pool.num_envs)[: random.integers(1, pool.num_envs + 1)]
        oldest = 0 if turn % 3 == 2 else max(len(states) - 6, 0)  # Old ones are compressed.
        picks = random.integers(oldest, len(states), len(ids))
        actions = random.integers(choices, size=(random.integers(1, 9), len(ids)))
        seeds = turn if turn % 2 else None
        *results, info = pool.branch([states[i] for i in picks], actions, ids, seeds=seeds)
        plain.restore_state([snapshots[i] for i in picks], ids, seeds=seeds)
        reached, _ = info.pop("state"), info.pop("_state")
        assert_same((*results, info), plain.rollout(actions, ids))
        states += reached.tolist()
        snapshots += plain.clone_state(ids)
        for ours, theirs in zip(pool.snapshots_of(reached), snapshots[-len(ids) :], strict=True):
            assert ours.to_bytes() == theirs.to_bytes()
        if turn % 5 == 0:
            assert_same(*(play(each, random_actions(pool, 2)) for each in (pool, plain)))
    for ours, theirs in zip(pool.snapshots_of(states[::3]), snapshots[::3], strict=True):
        assert ours.to_bytes() == theirs.to_bytes()


@pytest.mark.parametrize(
    ("env", "options", "by_tasks"),
    [
        ("breakout", {"preset": "sb3", "sticky_p": 0.25}, True),
        ("qbert", {"obs_type": "ram", "info_keys": ["ram"], "max_episode_frames": 300}, True),
        ("seaquest", {"info_keys": ["screen"]}, False),
        ("mock", {"episode_length": 20, "echo": True}, False),
        ("CartPole-v1", {}, False),
    ],
)
def test_a_branch_equals_its_three_parts(make, monkeypatch, env, options, by_tasks):
    pool = make(env, 5, seed=0, envs_per_worker=3, **options)
    plain = make(env, 5, seed=0, preprocess_at="client", **options)
    sent, send, own = set(), WorkerHandle.send, pool.worker_pids

    def noted(self, pending):
        sent.update([type(pending.request)] * (self.lease.pid in own))
        send(self, pending)

    monkeypatch.setattr(WorkerHandle, "send", noted)
    explore(pool, plain, 100)
    assert (m.RestoreState in sent, m.Step in sent) == (not by_tasks, False)


def test_remote_workers_ale_and_states_with_a_random_generator_work_too(make, tcp):
    for options in ({"address": tcp}, {"emulator": "ale"}, {"mode": 1}):
        pool, plain = (make("adventure", 2, seed=0, **options) for _ in range(2))
        explore(pool, plain, 4)
    assert pool.clone_state()[0]._state.size < limits.STATE_BUFFER_BYTES - 8


def test_states_too_large_for_a_cell_work_too(make):
    game, noise = read_rom(bundled_roms()["pong"]).game, np.random.default_rng(0).bytes(9000)

    def start_with_noisy_screens(pool):
        pool.reset()
        snapshot = pool.clone_state()[0]
        counts, state = snapshot._state[:10].tobytes(), snapshot._state[10:].tobytes()
        state = format2.read(game, state)._replace(screens=(Screen(noise),) * 2)
        blob = np.frombuffer(counts + format2.write(game, state), np.uint8)
        restored = pool.restore_state(dataclasses.replace(snapshot, _state=blob))
        assert pool.clone_state()[0]._state.size > limits.STATE_BUFFER_BYTES
        return restored

    pools = (make("pong", 2, seed=0, frame_skip=1) for _ in range(2))
    explore(*pools, 6, start=start_with_noisy_screens)


@pytest.mark.filterwarnings("ignore::envwire.FaultWarning")
def test_kept_states_and_branched_envs_outlive_their_workers(make):
    pool, plain = (make("pong", 4, seed=0, envs_per_worker=2) for _ in range(2))

    def kill(turn):
        if turn % 4 == 1:
            os.kill(pool.worker_pids[turn % 3], signal.SIGKILL)

    explore(pool, plain, 30, kill)
    assert pool.counters()["recoveries"] >= 4


def test_a_fault_elsewhere_during_a_branch_loses_none_of_its_states(make):
    pool, plain = (make("pong", 2, seed=0) for _ in range(2))
    for each in (pool, plain):
        each.reset()
        each.branch(each.keep_states(), np.zeros((1, 2), int))
    state, actions, (busy, other) = pool.keep_states([0]), np.ones((3, 1), int), pool.worker_pids
    os.kill(busy, signal.SIGSTOP)
    os.kill(other, signal.SIGKILL)

    def go_on():
        wait_until(lambda: pool.worker_pids[1] not in (0, other))
        os.kill(busy, signal.SIGCONT)

    threading.Thread(target=go_on).start()
    with pytest.warns(envwire.FaultWarning):
        reached = pool.branch(state, actions, [0])[4]["state"]
    plain.rollout(actions, [0])
    assert pool.snapshots_of(reached)[0].to_bytes() == plain.clone_state([0])[0].to_bytes()


def test_dropped_states_make_room_and_bad_handles_change_nothing(make, monkeypatch):
    pool, other = (make(["pong", "breakout"], seed=0, full_action_space=True) for _ in range(2))
    before = pool.reset()[0]
    other.reset()
    states, actions = pool.keep_states(), np.zeros((1, 2), int)
    for _ in range(300):
        pool.drop_states(dropped := pool.keep_states())
    assert len(pool._branching.kept._store) == 0
    for bad, error, said in [
        (dropped, envwire.UsageError, "keeps no state"),
        (other.keep_states(), envwire.UsageError, "keeps no state"),
        ([0, -1], envwire.UsageError, "keeps no state"),
        (pool.clone_state(), TypeError, "use restore_state"),
        ([*states, *states], envwire.UsageError, "4 states for 2 envs"),
        (states[::-1], envwire.SnapshotError, "foreign"),
    ]:
        with pytest.raises(error, match=said):
            pool.branch(bad, actions)
    with pytest.raises(envwire.UsageError, match="outside"):
        pool.branch(states, actions + 18)
    with monkeypatch.context() as patch:
        patch.setattr(limits, "MAX_KEPT_STATES", 3)
        with pytest.raises(envwire.UsageError, match="at most 3 states"):
            pool.keep_states()
    assert_same(pool.reset_indices([])[0], before)
    assert_same(*(each.snapshots_of(each.keep_states([0]))[0].to_bytes() for each in (pool, other)))


def test_old_states_are_compressed_and_outlast_the_dropping_of_all_others(make):
    pool, random = make("pong", 4, seed=0, envs_per_worker=4), np.random.default_rng(0)
    pool.reset()
    states, expected = [], []
    for actions in random_actions(pool, 60):
        pool.step(actions)
        states += pool.keep_states().tolist()
        expected += [each.to_bytes() for each in pool.clone_state()]
    store = pool._branching.kept._store
    assert sum(map(len, store.read(states[:200]))) < sum(map(len, expected[:200]))
    order = random.permutation(len(states))
    for dropped in np.array_split(order[10:], 5):
        pool.drop_states(np.take(states, dropped))
    left = pool.snapshots_of(np.take(states, order[:10]))
    assert [each.to_bytes() for each in left] == [expected[index] for index in order[:10]]
    with pytest.raises(envwire.UsageError, match="keeps no state"):
        pool.snapshots_of(states[order[10]])
    pool.close()
    assert not store._segments


def test_with_no_memory_for_more_states_a_branch_is_refused_and_loses_none(make, monkeypatch):
    def no_memory(size):
        raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))

    pool = make("mock", 2, seed=0)
    before, expected = pool.reset()[0], pool.clone_state()[0].to_bytes()
    first, last, actions = pool.keep_states(), pool.keep_states(), np.zeros((1, 2), int)
    with monkeypatch.context() as patch:
        patch.setattr(record_store, "Pages", no_memory)
        with pytest.raises(envwire.UsageError, match="no memory for more kept states"):
            pool.branch(last, actions)
    assert_same(pool.reset_indices([])[0], before)
    pool.branch(last, actions)
    assert pool.snapshots_of(first)[0].to_bytes() == expected
