import numpy as np
import pytest

from envwire.protocol.errors import ProtocolError
from envwire.steppath.deltas import Deltas


@pytest.mark.parametrize("row_bytes", [8, 64, 88, 1000])
def test_changes_rebuild_the_rows_of_any_envs(row_bytes):
    random, rows, forms = np.random.default_rng(0), np.zeros((3, row_bytes), np.uint8), set()
    sender, reader = Deltas(3, row_bytes), Deltas(3, row_bytes)
    for _ in range(100):
        envs = np.flatnonzero(random.integers(1, 8) & np.array([1, 2, 4])).tolist()
        rows[envs] += random.random((len(envs), row_bytes)) < random.choice([0, 0.02, 1])
        changes = sender.changes(envs, rows[envs])
        sender.keep(envs, rows[envs])
        if changes is None:
            reader.keep(envs, rows[envs])
        else:
            assert reader.apply(envs, changes).tolist() == rows[envs].tolist()
        forms.add(changes is None)
    assert forms == {True, False}


@pytest.mark.parametrize(
    "changes",
    [
        [],
        [np.ones(1, "u1"), np.ones(1, "i8")],
        [np.ones(1, "u1"), np.ones(2, "u8")],
        [np.full(1, 3, "u1"), np.ones(1, "u8")],
        [np.ones(2, "u1"), np.ones(1, "u8")],
        [np.ones(0, "u1"), np.ones(0, "u8")],
    ],
)
def test_changes_that_do_not_fit_are_refused(changes):
    with pytest.raises(ProtocolError, match="hanges"):
        Deltas(1, 64).apply([0], changes)
