"""A worker's life as a state machine."""

import os
import signal

import pytest

from envwire import WorkerError
from envwire.client.inspection import workers_of
from envwire.client.transport.worker_handle import WorkerHandle

pytestmark = pytest.mark.filterwarnings("ignore::envwire.FaultWarning")


@pytest.fixture
def states(monkeypatch):
    """The name of each state that any worker enters from here on."""
    entered, become = [], WorkerHandle._become

    def noted(self, state):
        become(self, state)
        entered.append(state.name)

    monkeypatch.setattr(WorkerHandle, "_become", noted)
    return entered


def test_a_recovered_worker_goes_round_once_more(make, states):
    pool = make("mock")
    pool.reset()
    assert states == ["STARTING", "SERVING"]
    os.kill(pool.worker_pids[0], signal.SIGKILL)
    pool.step([0])
    pool.close()
    assert states[2:6] == ["FAILED", "DOWN", "STARTING", "SERVING"]
    assert states[6] == "CLOSING"


def test_without_recovery_a_worker_stays_down_until_a_reset(make):
    pool = make("mock", on_fault="raise")
    pool.reset()
    os.kill(pool.worker_pids[0], signal.SIGKILL)
    with pytest.raises(WorkerError):
        pool.step([0])
    assert [(w.state.name, w.generation) for w in workers_of(pool)] == [("DOWN", 0)]
    pool.reset(seed=0)
    assert [(w.state.name, w.generation) for w in workers_of(pool)] == [("SERVING", 1)]


def test_a_serving_worker_cannot_be_launched_again(make):
    (worker,) = make("mock")._core.engine.workers
    lease = worker.lease
    with pytest.raises(AssertionError, match="SERVING cannot become STARTING"):
        worker.launch(None)
    assert (worker.lease, worker.generation) == (lease, 0)
