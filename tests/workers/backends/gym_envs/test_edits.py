"""What `set_attr` and `call` did survives clones and kills, however the env changed it since."""

import collections
import enum
import os
import signal

import numpy as np
import pytest
from helpers import SUPPORT, play
from sample_envs import Bonus, LateBonus, NativeBonus

import envwire
from envwire.testing import server_process
from envwire.workers.backends.gym.edited_attributes import MAX_BYTES, MAX_ITEMS, EditedAttributes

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

        pool.call_at([0], "grant", 64.0)
        shown(pool, 5)
        with pytest.raises(envwire.SnapshotError, match=r"'bonus'.*--allow-attribute"):
            pool.restore_state(pool.clone_state([0]), [1])


@pytest.mark.parametrize(
    ("value", "carried"),
    [
        ({"a": (1, np.float32(2), [None, "b"]), 3: np.arange(2)}, True),
        (np.zeros(MAX_BYTES, np.uint8), True),
        (np.zeros(MAX_BYTES + 1, np.uint8), False),
        ([0] * (MAX_ITEMS + 1), False),
        ([enum.IntEnum("Way", "UP").UP], False),
        (collections.defaultdict(int), False),
        (np.array([None]), True),
        (np.array([object()]), False),
        (2**70, False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_only_values_that_come_back_as_they_were_are_carried(value, carried):
    original, copy = Bonus(), Bonus()
    attributes = EditedAttributes(original, lambda _: True)
    with attributes.watching("grant"):
        original.grant(value)
    assert EditedAttributes(copy, lambda _: True).load(attributes.save()) == []
    assert repr(copy.bonus) == repr(value if carried else 0.0)


def test_an_attribute_that_a_client_may_not_set_is_not_shown_to_it():
    env = Bonus()
    attributes = EditedAttributes(env, lambda _: False)
    with attributes.watching("grant"):
        env.grant("a secret")
    assert [(name, blob) for _, name, _, blob in attributes.save()] == [("bonus", None)]
