"""Whatever an env hides, a recovery or a restore is exact, or says that it is not."""

import functools
import os
import signal
import threading

import gymnasium
import hidden_state
import numpy as np
import pytest
from gymnasium.wrappers import NormalizeReward
from helpers import assert_same, play
from hidden_state import OPAQUE, PLAIN, SHARED, Hidden

import envwire
from envwire.client.inspection import workers_of

pytestmark = pytest.mark.filterwarnings("ignore::envwire.FaultWarning")

STEPS = 70


def generated(chance, first):
    """Return a factory for an env that hides state in `first` and perhaps another place."""
    places = [first, *chance.choice(PLAIN, chance.integers(2))]
    settings = {
        "moves_at": str(chance.choice(["step", "reset"])),
        "shows_from": int(chance.choice([0, 9])),
    }
    normalizes = chance.random() < 0.5

    def factory(thread=False):
        env = Hidden(places, **settings, thread=thread)
        return NormalizeReward(env) if normalizes else env

    return factory


@pytest.fixture
def checkpoints_often(monkeypatch):
    monkeypatch.setattr("envwire.client.recovery.journal.Journal.count", lambda *_: True)


def take_checkpoint(pool):
    """Under `checkpoints_often`, one follows the first call and is answered before the second."""
    for _ in range(3):
        pool.get_attr("episodes")


@pytest.mark.parametrize("share", range(4))
def test_no_run_differs_unflagged_and_a_standby_is_always_exact(make, checkpoints_often, share):
    """One pool holds many envs, each three times: undisturbed, with a standby, and without."""
    chance, firsts = np.random.default_rng(share), [*PLAIN, *OPAQUE][share::4]
    factories = [generated(chance, first) for first in firsts]
    kinds = [(each, each, functools.partial(each, thread=True)) for each in factories]
    pool = make([each for kind in kinds for each in kind], address=None)
    count = len(firsts)
    pool.reset(seed=np.repeat(np.arange(count), 3).tolist())
    kill_at = chance.integers(8, 40, count)
    seen, codes = [], []
    for step, action in enumerate(chance.integers(3, size=(STEPS, count))):
        for env in np.flatnonzero(kill_at == step).tolist():
            if chance.random() < 0.7 or firsts[env] in OPAQUE:
                take_checkpoint(pool)
            for pid in pool.worker_pids[3 * env + 1 : 3 * env + 3]:
                os.kill(pid, signal.SIGKILL)
        obs, reward, terminated, _, info = pool.step(np.repeat(action, 3))
        seen.append(np.column_stack([obs, reward, terminated]).reshape(count, 3, -1))
        codes.append(info["error_code"].reshape(count, 3))
    seen, flagged = np.array(seen), np.any(codes, axis=0)
    assert pool.counters()["recoveries"] == 2 * count
    for env, first in enumerate(firsts):
        calm, standby, snapshot = seen[:, env].swapaxes(0, 1)
        assert np.array_equal(standby, calm), first.__name__
        assert flagged[env].tolist() == [False, False, first in OPAQUE], first.__name__
        assert flagged[env, 2] or np.array_equal(snapshot, calm), first.__name__


@pytest.mark.parametrize("seed", range(2))
def test_a_restore_is_exact_or_refused_by_name(make, seed):
    chance, firsts = np.random.default_rng(seed), [*PLAIN, *OPAQUE]
    factories = [generated(chance, first) for first in firsts]
    source, other = (make(factories, address=None, on_fault="raise") for _ in range(2))
    actions = chance.integers(3, size=(STEPS, len(firsts)))
    source.reset(seed=0)
    # Before the third episode, a replay can bring the iterator to its saved position.
    play(source, actions[: chance.integers(16, 40)])
    snapshots = [envwire.Snapshot.from_bytes(each.to_bytes()) for each in source.clone_state()]
    expected = play(source, actions)
    plain = list(range(len(PLAIN)))
    for pool in (other, source):
        for env, first in list(enumerate(firsts))[len(PLAIN) :]:
            name = {"generator_function": "totals", "iterator": "numbers"}[first.__name__]
            with pytest.raises(envwire.SnapshotError, match=rf"Hidden\.{name}.*envwire_replayed"):
                pool.restore_state(snapshots[env], [env])
        pool.restore_state(snapshots[: len(PLAIN)], plain)
        for action, step in zip(actions, expected, strict=True):
            ours = pool.step(action[plain], plain)
            differs = (ours[0] != step[0][plain]).any(axis=1) | (ours[1] != step[1][plain])
            assert [firsts[env].__name__ for env in np.flatnonzero(differs)] == []


def test_a_recovery_that_loses_state_says_what_and_why(make, checkpoints_often):
    pool = make(lambda: Hidden([hidden_state.generator_function], thread=True), address=None)
    pool.reset(seed=0)
    play(pool, [[0]] * 20)
    take_checkpoint(pool)
    os.kill(pool.worker_pids[0], signal.SIGKILL)
    with pytest.warns(envwire.FaultWarning, match=r"made anew.*a thread.*Hidden\.totals"):
        *_, truncated, info = pool.step([0])
    assert (truncated[0], info["error_code"][0]) == (True, envwire.ErrorCode.CRASH)


def test_a_killed_private_server_costs_no_plain_state(make, checkpoints_often):
    pool, calm = (make(lambda: Hidden(PLAIN), address=None, seed=0) for _ in range(2))
    assert_same(*([each.reset(), play(each, [[1]] * 20)] for each in (pool, calm)))
    take_checkpoint(pool)
    os.kill(workers_of(pool)[0].server.welcome.pid, signal.SIGKILL)
    while not pool.counters()["recoveries"]:
        assert_same(pool.step([2]), calm.step([2]))
    assert_same(*(play(each, [[1]] * 20) for each in (pool, calm)))


class PerEpisode(Hidden):
    """Its generator cannot be looked into, but each reset makes a new one."""

    def reset(self, *, seed=None, options=None):
        self.numbers = (self.episodes * each for each in range(100))
        return super().reset(seed=seed)

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, float(next(self.numbers)), *rest


class Declared(Hidden):
    envwire_replayed = ("idle",)

    def __init__(self):
        super().__init__([hidden_state.attribute])
        self.idle = threading.Thread()


@pytest.mark.parametrize("make_env", [lambda: PerEpisode([hidden_state.closure]), Declared])
def test_what_a_replay_rebuilds_need_not_be_plain(make, make_env):
    pool = make(lambda: NormalizeReward(make_env()), 2, address=None, seed=0)
    pool.reset()
    for steps in (9, 1, 5):
        play(pool, [[1, 2]] * steps)
        pool.restore_state(pool.clone_state([0]), [1])
        assert all(step[1][0] == step[1][1] for step in play(pool, [[1, 1]] * 12))


@pytest.mark.parametrize("place", SHARED)
def test_envs_that_share_a_global_are_restored_together_or_not_at_all(make, place):
    pool = make(lambda: Hidden([place]), 2, address=None, seed=0, envs_per_worker=2)
    pool.reset()
    play(pool, [[1, 2]] * 9)
    snapshots, expected = pool.clone_state(), play(pool, [[1, 2]] * 18)
    pool.restore_state(snapshots)
    first_half = play(pool, [[1, 2]] * 9)
    with pytest.raises(envwire.SnapshotError, match=r"share .*envs_per_worker=1"):
        pool.restore_state(snapshots[0], [0])
    assert_same(first_half + play(pool, [[1, 2]] * 9), expected)


def test_each_env_keeps_its_own_paths_and_render_mode(make):
    def factory(folder, render_mode):
        env = gymnasium.make("FrozenLake-v1", render_mode=render_mode)
        env.unwrapped.folder = folder
        return env

    source = make(lambda: factory("/data/first", None), address=None, seed=0)
    target = make(lambda: factory("/data/second", "rgb_array"), address=None, seed=1)
    source.reset(), target.reset(), target.render()
    target.restore_state(source.clone_state())
    assert target.get_attr("folder") == ("/data/second",)
    assert target.render()[0].shape == (256, 256, 3)


def test_a_snapshot_needs_the_wrappers_that_it_was_taken_under(make):
    pool = make([lambda: NormalizeReward(Hidden([])), lambda: Hidden([])], address=None)
    pool.reset()
    for source, target in ((0, 1), (1, 0)):
        with pytest.raises(envwire.SnapshotError, match="NormalizeReward"):
            pool.restore_state(pool.clone_state([source]), [target])


def test_an_env_that_cannot_be_read_still_runs(make):
    def factory():
        env = Hidden([])
        for _ in range(2000):
            env.chain = [getattr(env, "chain", None), object()]
        return env

    pool = make(factory, address=None)
    pool.reset()
    play(pool, [[0]] * 10)
    with pytest.raises(envwire.SnapshotError, match="Hidden cannot be read"):
        pool.restore_state(pool.clone_state())
