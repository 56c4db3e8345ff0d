"""A worker trusts nothing that its client puts in a mailbox, an Attach or a Branch."""

import dataclasses
import os

import numpy as np
import pytest

from envwire.client.transport.memory import hand_over, offer_memory
from envwire.protocol import messages as m
from envwire.protocol.errors import ErrorCode
from envwire.steppath import mailbox, tasks
from envwire.system import host
from envwire.system.memory.pages import sealed_file
from envwire.testing.probe import connect_probe

FRAME = 84 * 84
ATTACH = m.Attach(
    number=1,
    first_slot=0,
    depth=4,
    zero_padded=False,
    in_history=[0],
    in_batch=[0],
    batch_bytes=8 * FRAME,
    batch_rows=2,
)


@pytest.fixture
def worker(ipc):
    """A probe of two consoles, with `desk`, `queue` and `cells` of their mailbox."""
    with connect_probe(ipc, "pong", {}, 60) as probe:
        opened = probe.open(share=False, observe="reduced", mailbox=m.MAILBOX)
        form = tasks.TaskForm(probe.schema.action_space, None, 4)
        probe.files = [sealed_file("test", 8 * FRAME), host.new_wakeup_fd(), host.new_wakeup_fd()]
        sizes, probe.view = (opened.row_bytes, 2, form), mailbox.Mailbox()
        memory = offer_memory(probe.lease, mailbox.memory_bytes(*sizes), probe.files)
        probe.ask(m.Share(mailbox=m.MAILBOX, frames=4))
        _, probe.queue, probe.cells = mailbox.lay_out(probe.view, memory, *sizes, 0)
        probe.tasks, probe.desk = probe.queue.view(form.dtype(0))[:, 0], probe.view.desk[0]
        assert probe.send(m.Reset(envs=[0, 1], seeds=[0, 1])) == m.Result()
        yield probe
        for each in probe.files:
            os.close(each)


def attach(worker, **changes):
    hand_over(worker.lease, worker.files[:1] * 2, 1)
    return worker.send(dataclasses.replace(ATTACH, **changes))


def notes_before_a_ping(worker):
    notes = [worker.exchange(worker.encode(m.Ping()))]
    while notes[-1].id == 0:
        notes.append(worker.exchange([]))
    assert notes.pop().message == m.Done()
    return [each.message for each in notes]


@pytest.mark.parametrize(
    "changes",
    [
        {"first_slot": 1},
        {"first_slot": -1},
        {"depth": 5},
        {"depth": 0},
        {"in_history": [1]},
        {"in_history": [-8]},
        {"in_batch": [1]},
        {"in_batch": []},
        {"batch_bytes": 9 * FRAME},
        {"batch_rows": 3},
    ],
)
def test_an_attach_that_reaches_outside_its_memory_is_refused(worker, changes):
    assert attach(worker, **changes).code == ErrorCode.BAD_REQUEST
    assert attach(worker) == m.Done()


def test_a_run_is_played_before_any_later_request_and_a_bad_one_is_answered(worker):
    for number, env in enumerate([1, 2]):
        task = worker.tasks[number]
        task["type"], task["env"], task["last"], task["after"] = tasks.STEP, env, 1, worker.last_id
    worker.desk.posted = 2
    (notes,) = notes_before_a_ping(worker)
    assert (notes.played, notes.failures[0].code) == ([2], ErrorCode.BAD_REQUEST)
    states = worker.ask(m.CloneState(envs=[0, 1])).states
    assert [state[0] for state in states] == [0, 4]  # Their frame numbers.


def test_random_tasks_and_cells_harm_nobody(worker):
    random = np.random.default_rng(0)
    attach(worker)
    for turn in range(300):
        worker.queue[:] = random.integers(256, size=worker.queue.shape)
        for name, top in {"after": 1, "type": 6, "env": 3, "attachment": 2, "noops": 9}.items():
            worker.tasks[name] = random.integers(top, size=len(worker.tasks))
        worker.tasks["batch"][::2] = 0
        worker.cells[:, random.integers(100)] ^= turn % 2
        worker.desk.posted += 3
        notes_before_a_ping(worker)
    assert worker.send(m.Reset(envs=[0, 1], seeds=[0, 1])) == m.Result()


@pytest.mark.parametrize(
    "changes",
    [
        {"sources": np.array([13])},
        {"targets": np.array([-1])},
        {"targets": np.array([0], np.int32)},
        {"playing": np.ones(2, bool)},
        {"actions": np.full((1, 1, 4), 18, np.uint8)},
        {"actions": np.zeros((1, 0, 4), np.uint8)},
        {"memory": 8},
    ],
)
def test_a_malformed_branch_is_refused(worker, changes):
    hand_over(worker.lease, worker.files[:1], 7)
    zero, codes = np.zeros(1, np.int64), np.zeros((1, 1, 4), np.uint8)
    request = m.Branch(
        envs=[0], memory=7, sources=zero, targets=zero, playing=zero == 0, actions=codes
    )
    assert worker.refusal(dataclasses.replace(request, **changes)) == ErrorCode.BAD_REQUEST
    assert worker.refusal(request) == ErrorCode.BAD_STATE  # Its cell is empty.
