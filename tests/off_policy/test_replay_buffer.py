"""ReplayBuffer, beside a naive list of transitions."""

import collections
import gc
import re
import weakref
import zipfile

import numpy as np
import pytest
from daemon_tools import python
from gymnasium.vector.utils import iterate
from helpers import ROOT, digest, play, random_actions
from hypothesis import given, settings
from hypothesis import strategies as st
from naive_episodes import EVERYTHING, Driver
from sample_envs import Nested

import envwire
from envwire import ReplayBuffer, SnapshotError, UsageError
from envwire.client.preprocessing.presets import PRESETS
from envwire.replay_buffer import frames

FIXTURE = ROOT / "tests" / "fixtures" / "breakout.format1.buffer"
MODES = ["NextStep", "SameStep", "Disabled"]
SCRIPT = {"episode_length": 70, "lives": [3] * 9 + [2, 2] + [1] * 20, "rewards": [0.0, 2.5, -1.0]}


def key(obs, action, next_obs):
    return digest([np.asarray(action).astype(np.float32), obs, next_obs])


def naive_transitions(driver, n_step, gamma):
    """Return (key, reward, discount) for each transition whose steps are all known."""
    found = []
    for each in driver.episodes:
        for start in range(len(each.actions) - (0 if each.is_over else n_step - 1)):
            stop = min(start + n_step, len(each.actions))
            reward = sum(r * gamma**i for i, r in enumerate(each.rewards[start:stop]))
            discount = 0 if each.terminations[stop - 1] else gamma ** (stop - start)
            pair = each.observations[start], each.actions[start], each.observations[stop]
            found.append((key(*pair), reward, discount))
    return found


def sampled_transitions(buffer, pool):
    """Return the same for each of the buffer's transitions, by its index."""
    found = {}
    while len(found) < len(buffer):
        batch = buffer.sample(256)
        obs, next_obs = (
            list(iterate(pool.observation_space, each)) for each in (batch.obs, batch.next_obs)
        )
        for row, index in enumerate(batch.indices.tolist()):
            if index not in found:
                known = key(obs[row], batch.actions[row], next_obs[row])
                found[index] = known, batch.rewards[row], batch.discounts[row]
    return found


def assert_like_naive(pool, capacity, n_step, seed, calls=150):
    """Play beside a small buffer and one that keeps all. The small one must have the newest."""
    small, whole = (ReplayBuffer(pool, size, n_step, 0.5, seed=0) for size in (capacity, 10**4))
    driver = Driver(pool, seed).play(calls, **EVERYTHING)
    kept, expected = sampled_transitions(whole, pool), naive_transitions(driver, n_step, 0.5)
    for ours, theirs in zip(sorted(kept.values()), sorted(expected), strict=True):
        assert ours[0] == theirs[0]
        assert ours[1:] == pytest.approx(theirs[1:], abs=1e-5)
    assert sampled_transitions(small, pool) == {i: kept[i] for i in sorted(kept)[-capacity:]}


@settings(max_examples=25)
@given(
    preset=st.sampled_from(list(PRESETS)),
    mode=st.sampled_from(MODES),
    life_loss=st.sampled_from(["ignore", "restart", "continue", "resume", "stop"]),
    padding=st.sampled_from(["first", "zero"]),
    limit=st.sampled_from([None, 250]),
    n_step=st.integers(1, 6),
    capacity=st.integers(3, 200),
    seed=st.integers(0, 99),
)
def test_every_sample_equals_a_naive_list(
    ipc, preset, mode, life_loss, padding, limit, n_step, capacity, seed
):
    options = {"life_loss": life_loss, "stack_padding": padding, "max_episode_frames": limit}
    options |= {"address": ipc, "envs_per_worker": 3, "screen_size": (9, 7), **SCRIPT}
    with envwire.make("mock", 3, preset=preset, autoreset_mode=mode, **options) as pool:
        assert_like_naive(pool, capacity, n_step, seed)


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("breakout", {"life_loss": "resume", "preset": "sb3"}),
        ("breakout", {"obs_type": "ram", "preprocess_at": "client", "autoreset_mode": "SameStep"}),
        ("CartPole-v1", {"max_episode_steps": 15}),
        ("Pendulum-v1", {"max_episode_steps": 15, "autoreset_mode": "Disabled"}),
        ("Taxi-v4", {"autoreset_mode": "SameStep"}),
    ],
)
def test_real_envs_on_a_remote_pool_equal_a_naive_list(make, tcp, env, options):
    pool = make(env, 3, address=tcp, transport="zmq", envs_per_worker=3, **options)
    assert_like_naive(pool, 100, 3, seed=1)


def test_without_machine_code_the_samples_are_the_same(make, monkeypatch):
    monkeypatch.setattr(frames, "fallback_reason", lambda: "a test")
    assert_like_naive(make("mock", 3, screen_size=(30, 21), **SCRIPT), 100, 3, seed=2)


def test_nested_observations_and_actions_keep_their_structure():
    with envwire.make(Nested, 1) as pool:
        buffer, (obs, _) = ReplayBuffer(pool, 1), pool.reset(seed=0)
        next_obs, *_ = pool.step(action := pool.action_space.sample())
    batch = buffer.sample(1)
    assert digest([batch.obs, batch.actions, batch.next_obs]) == digest([obs, action, next_obs])


@pytest.mark.filterwarnings("ignore::envwire.FaultWarning")
@pytest.mark.parametrize("mode", MODES)
def test_a_faulted_step_is_no_transition(make, mode):
    pool = make("mock", 2, raise_at=5, on_fault="truncate", fault_reward=-9, autoreset_mode=mode)
    buffer = ReplayBuffer(pool, 100, n_step=2, gamma=0.5)
    expected = naive_transitions(Driver(pool).play(20), 2, 0.5)
    assert sorted(sampled_transitions(buffer, pool).values()) == sorted(expected)
    assert pool.counters()["faults"] >= 4


def test_a_buffer_can_join_in_the_middle_of_an_episode(make):
    pool = make("mock", 1)
    pool.reset()
    obs = play(pool, random_actions(pool, 6))[-1][0]
    buffer = ReplayBuffer(pool, 9)
    next_obs, *_ = pool.step([1])
    batch = buffer.sample(1)
    assert digest([batch.obs, batch.next_obs]) == digest([obs, next_obs])


def test_a_sequence_follows_its_episode_and_is_masked_after_it(make):
    pool = make("mock", 3, life_loss="resume", screen_size=(8, 8), **SCRIPT)
    buffer = ReplayBuffer(pool, 150, seed=0)
    tails = collections.defaultdict(list)
    for each in Driver(pool).play(150, **EVERYTHING).episodes:
        keys = [*map(key, each.observations, each.actions, each.observations[1:])]
        for start, first in enumerate(keys):
            tails[first].append(keys[start : start + 60])
    batch = buffer.sample(100, length=60)
    assert 0 < batch.mask.mean() < 1
    for row, mask in enumerate(batch.mask):
        keys = [*map(key, batch.obs[row, mask], batch.actions[row], batch.next_obs[row])]
        assert keys in tails[keys[0]]
    for array in (batch.obs, batch.next_obs, batch.actions, batch.rewards, batch.discounts):
        assert not array[~batch.mask].any()


def filled(make, steps, *arguments, **keywords):
    pool = make("breakout", 2, seed=0)
    buffer = ReplayBuffer(pool, *arguments, **keywords)
    pool.reset()
    play(pool, random_actions(pool, steps))
    return pool, buffer


def content(batch):
    return digest([getattr(batch, name) for name in batch.__slots__])


def test_transitions_are_drawn_by_priority_and_weighted_against_it(make):
    pool, buffer = filled(make, 25, 40, alpha=0.5, seed=0)
    priorities = np.arange(50.0) ** 2
    buffer.update_priorities(np.arange(50), priorities)  # The first ten are gone.
    drawn = np.concatenate([buffer.sample(500).indices for _ in range(20)])
    shares = np.arange(50) * (np.arange(50) >= 10)
    assert np.bincount(drawn) / len(drawn) == pytest.approx(shares / shares.sum(), abs=0.007)
    batch = buffer.sample(50, beta=1)
    assert batch.weights == pytest.approx(batch.indices.min() / batch.indices, rel=1e-4)
    pool.step([0, 0])
    batch = buffer.sample(500, beta=1)
    assert set(batch.weights[batch.indices >= 49].tolist()) == {batch.weights.min()}


def test_a_seed_decides_the_samples(make):
    one, same, other = (content(filled(make, 9, 99, seed=s)[1].sample(9)) for s in (1, 1, 2))
    assert one == same != other


def test_memory_stops_growing_once_the_buffer_is_full(make):
    pool, buffer = filled(make, 400, 500)
    before = buffer.nbytes
    play(pool, random_actions(pool, 1500))
    assert buffer.nbytes < 1.5 * before < 500 * 84 * 84 / 5


def test_a_loaded_buffer_samples_the_same_and_follows_a_new_pool(make, tmp_path):
    pool, buffer = filled(make, 130, 200, alpha=0.6, seed=0)
    buffer.update_priorities([100, 101], [5, 9])
    buffer.save(path := tmp_path / "my buffer é")
    loaded = ReplayBuffer.load(path, pool)
    assert content(loaded.sample(64, length=3)) == content(buffer.sample(64, length=3))
    play(pool, random_actions(pool, 60))
    assert sampled_transitions(loaded, pool) == sampled_transitions(buffer, pool)
    with pytest.raises(UsageError, match="envs=2, and the pool 3"):
        ReplayBuffer.load(path, make("breakout", 3))


@pytest.mark.released_files
def test_a_stored_buffer_of_format_1_opens_whole():
    buffer = ReplayBuffer.load(FIXTURE)
    assert (len(buffer), content(buffer.sample(500))[:16]) == (104, "7ea782c1ab4ae92d")


def test_damage_is_named(tmp_path):
    data = FIXTURE.read_bytes()
    with zipfile.ZipFile(FIXTURE) as archive:
        middles = [each.header_offset + 65 + each.file_size // 2 for each in archive.infolist()]
    flipped = [data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :] for at in middles]
    for damaged in (b"", data[:-30], *flipped):
        (tmp_path / "bad").write_bytes(damaged)
        with pytest.raises(SnapshotError, match="damaged"):
            ReplayBuffer.load(tmp_path / "bad")
    with pytest.raises(UsageError, match="No such file"):
        ReplayBuffer.load(tmp_path / "none")


def test_bad_input_is_refused(make):
    pool = make("mock", 2)
    buffer, prioritised = ReplayBuffer(pool, 9), ReplayBuffer(pool, 9, alpha=1)
    for call, message in [
        (lambda: ReplayBuffer(pool, 1), "capacity"),
        (lambda: ReplayBuffer(pool, 9, n_step=0), "n_step"),
        (lambda: ReplayBuffer(pool, 9, gamma=1.5), "gamma"),
        (lambda: ReplayBuffer("pong", 9), "follows a pool"),
        (lambda: buffer.sample(1), "empty"),
        (lambda: buffer.update_priorities([0], [1]), "alpha"),
        (lambda: prioritised.update_priorities([0], [np.nan]), "finite"),
        (lambda: prioritised.update_priorities([0], [1, 2]), "a priority for each"),
    ]:
        with pytest.raises(UsageError, match=message):
            call()


def test_the_pool_keeps_no_dropped_buffer_alive(make):
    pool, buffer = filled(make, 2, 9)
    table = weakref.ref(buffer._table)
    del buffer
    gc.collect()
    assert table() is None
    pool.step([0, 0])


@pytest.mark.parametrize("mode", MODES[:2])
def test_the_episode_flags_let_a_user_rebuild_every_stack(make, mode):
    pool = make("mock", 1, life_loss="resume", autoreset_mode=mode, episode_flags=True, **SCRIPT)
    _, info = pool.reset()
    assert info["is_first"][0] & info["stack_cleared"][0]
    firsts, cleared, ended = 0, 0, False
    for _ in range(160):
        obs, _, terminated, _, info = pool.step([0])
        is_reset = ended and mode == "NextStep"
        assert info["is_transition"][0] != is_reset
        assert info["is_first"][0] == (terminated[0] if mode == "SameStep" else is_reset)
        assert info["stack_cleared"][0] == (obs[0] == obs[0, -1]).all()
        firsts, cleared = firsts + info["is_first"][0], cleared + info["stack_cleared"][0]
        ended = terminated[0]
    assert (firsts, cleared) == (8, 2)


def test_the_dqn_example_learns_cartpole():
    done = python(ROOT / "examples" / "dqn.py", "CartPole-v1", "--steps=48000")
    assert done.returncode == 0, done.stderr
    scores = [*map(float, re.findall(r": (\S+)$", done.stdout, re.MULTILINE))]
    assert scores[0] < 40
    assert scores[-1] > 150
