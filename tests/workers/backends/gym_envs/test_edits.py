"""What `set_attr` and `call` did survives clones and kills, however the env changed it since."""

import argparse
import collections
import enum
import os
import signal
import zlib

import numpy as np
import pytest
from helpers import FIXTURES, SUPPORT, play
from sample_envs import Bonus, LateBonus, NativeBonus

import envwire
from envwire.testing import server_process
from envwire.workers.backends.gym.state.tracker import StateTracker

Way = enum.IntEnum("Way", "UP")
Point = collections.namedtuple("Point", "x y")

STEPS = 13  # Three episodes with their resets, and one step more.
EDITS = {
    "assignment": lambda pool: pool.set_attr("bonus", 64.0, [0]),
    "method": lambda pool: pool.call_at([0], "grant", 64.0),
    "method in place": lambda pool: pool.call_at([0], "enqueue", list(range(1, 20))),
}


def shown(pool, steps):
    return np.array([obs[:, 0] for obs, *_ in play(pool, [[0] * pool.num_envs] * steps)])


def test_a_copy_shows_what_the_original_does(make):
    pool = make(Bonus, 2, address=None)
    pool.reset()
    pool.set_attr("bonus", 64.0, [0])
    shown(pool, 4)
    pool.restore_state(pool.clone_state([0]), [1])
    assert shown(pool, 1).tolist() == [[4.0, 4.0]]


@pytest.mark.parametrize("env", [Bonus, LateBonus, NativeBonus])
def test_a_clone_at_any_offset_goes_on_alike_in_its_own_slot_and_another(make, env):
    pool = make(env, 2, address=None)
    pool.reset(seed=0)
    unedited = pool.clone_state([1])
    for edit in EDITS.values():
        pool.restore_state(unedited)
        edit(pool)
        snapshots, expected = [], []
        for _ in range(STEPS + 4):
            snapshots.append(envwire.Snapshot.from_bytes(pool.clone_state([0])[0].to_bytes()))
            expected += shown(pool, 1)[:, 0].tolist()
        assert len(set(expected)) > 3
        for offset in range(STEPS):
            pool.restore_state(snapshots[offset])
            assert shown(pool, 4).T.tolist() == [expected[offset : offset + 4]] * 2, offset


@pytest.mark.filterwarnings("ignore::envwire.FaultWarning")
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("env", [Bonus, LateBonus])
def test_a_kill_at_any_offset_after_a_checkpoint_changes_no_byte(make, monkeypatch, env, edit):
    monkeypatch.setattr("envwire.client.recovery.journal.Journal.count", lambda *_: True)
    pool = make(env, 1, address=None)
    pool.reset(seed=0)
    unedited = pool.clone_state()
    EDITS[edit](pool)
    expected = shown(pool, STEPS)
    pool.restore_state(unedited)
    EDITS[edit](pool)
    for offset in range(STEPS):
        pool.get_attr("steps")  # Its reply follows that of the last step's checkpoint.
        os.kill(pool.worker_pids[0], signal.SIGKILL)
        assert shown(pool, 1)[0] == expected[offset], offset
    assert pool.counters()["recoveries"] == STEPS
    assert pool.counters()["faults"] == 0


@pytest.mark.parametrize("env", [Bonus, NativeBonus])
@pytest.mark.released_files
def test_a_snapshot_of_version_0_1_brings_its_edits(make, env):
    stored = (FIXTURES / f"{env.__name__.lower()}.edited.format1.snapshot").read_bytes()
    pool = make(env, address=None)
    for _ in range(2):
        pool.restore_state(envwire.Snapshot.from_bytes(stored))
        assert shown(pool, 6)[:, 0].tolist() == [7.0, 7.0, 0.0, 7.5, 8.25, 9.125]


@pytest.mark.released_files
def test_a_stored_state_of_format_2_continues(make):
    pool = make("hidden_state:Stored-v0", address=None)
    stored = (FIXTURES / "hidden.state2.snapshot").read_bytes()
    pool.restore_state(envwire.Snapshot.from_bytes(stored))
    assert [obs[0, 1] for obs, *_ in play(pool, [[2]] * 6)] == [3316, 3880, 3880, 4047, 4593, 4593]


def test_a_daemon_carries_the_attributes_that_it_allows_and_refuses_to_guess_others(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT), prepend=os.pathsep)
    flags = ["--import", "sample_envs", "--allow", "LateBonus-v0"]
    for name in ("extras", "enqueue", "grant", "jump"):
        flags += ["--allow-attribute", name]
    with (
        server_process(*flags) as daemon,
        envwire.make("LateBonus-v0", 2, address=daemon.address) as pool,
    ):
        pool.reset()
        pool.call_at([0], "enqueue", list(range(1, 20)))
        pool.call_at([0], "jump", 0)  # `steps` is not allowed, but each reset sets it anyway.
        shown(pool, 4)
        pool.restore_state(pool.clone_state([0]), [1])
        assert shown(pool, 3)[-1].tolist() == [6.0, 6.0]

        shown(pool, 2)  # Granted before a reset, the bonus would be rebuilt by repeating the call.
        pool.call_at([0], "grant", 64.0)
        shown(pool, 5)
        with pytest.raises(envwire.SnapshotError, match=r"'bonus'.*--allow-attribute"):
            pool.restore_state(pool.clone_state([0]), [1])


@pytest.mark.parametrize(
    "value",
    [
        {"a": (1, np.float32(2), [None, "b"]), 3: np.arange(2)},
        np.zeros((3, 200_000), np.uint8, order="F"),
        [0, 0.0, -0.0, False, float("nan"), 2**70, "\udc80", b"x", 1j],
        [Way.UP, Way, np.dtype("f2"), {1, 2}, frozenset("a"), range(3), bytearray(2)],
        collections.defaultdict(int, a=1),
        collections.OrderedDict(b=1, a=collections.deque([2], 3)),
        np.array([None, [1]], object),
        Point(1, [2]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_plain_data_comes_back_as_it_was(value):
    original, copy = Bonus(), Bonus()
    original.kinds = copy.kinds = [Way, Point]  # Only classes that an env knows can be made.
    trackers = [StateTracker([env], lambda _: True) for env in (original, copy)]
    for tracker in trackers:
        tracker.start([])
    original.grant(value)
    assert trackers[1].load(trackers[0].save(False)["state"]) == []
    assert repr(copy.bonus) == repr(value)


def test_a_state_makes_no_object_of_a_class_that_the_env_does_not_know():
    original, copy = Bonus(), Bonus()
    original.grant([argparse.Namespace(a=1)])
    state = StateTracker([original], lambda _: True).save(False)["state"]
    assert StateTracker([copy], lambda _: True).load(state) == ["Bonus.bonus"]
    assert copy.bonus == 0


@pytest.mark.parametrize("allowed", [False, True])
def test_an_attribute_that_a_client_may_not_set_is_not_shown_to_it(allowed):
    env = Bonus()
    env.grant("a secret")
    state = StateTracker([env], lambda _: allowed).save(False)["state"]
    assert (b"a secret" in zlib.decompress(state)) == allowed


def test_an_operator_can_let_snapshots_carry_everything(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(SUPPORT), prepend=os.pathsep)
    flags = "--import", "hidden_state", "--allow", "Counting-v0", "--allow-state"
    with (
        server_process(*flags) as daemon,
        envwire.make("Counting-v0", 2, address=daemon.address) as pool,
    ):
        pool.reset()
        play(pool, [[0, 2]] * 20)
        pool.restore_state(pool.clone_state([0]), [1])
        assert all(np.array_equal(*step[0]) for step in play(pool, [[1, 1]] * 20))
        with pytest.raises(envwire.Error, match="--allow-attribute"):
            pool.get_attr("count")
