"""A worker trusts nothing that its client puts in a mailbox, an Attach or a Branch."""

import dataclasses
import os

import numpy as np
import pytest

from envwire.client.transport.memory import hand_over, offer_memory
from envwire.protocol import messages as m
from envwire.protocol.errors import ErrorCode
from envwire.steppath import mailbox, state_buffers, tasks
from envwire.system import host
from envwire.system.memory.mapping import map_file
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
    """A probe of two consoles on two threads, with the `header` and `memory` of their mailbox."""
    with connect_probe(ipc, "pong", {}, 60) as probe:
        fields = {"observe": "reduced", "mailbox": m.MAILBOX, "threads": 2}
        opened = probe.open(share=False, **fields)
        form = tasks.TaskFormat(probe.open_request(**fields), probe.schema.action_space, None, 4)
        probe.files = [sealed_file("test", 8 * FRAME), *(host.new_wakeup_fd() for _ in range(2))]
        probe.memory, view = mailbox.MailboxMemory(2, opened.row_bytes, form), mailbox.Mailbox()
        probe.memory.place(offer_memory(probe.lease, probe.memory.size, probe.files), view)
        probe.ask(m.Share(mailbox=m.MAILBOX, frames=4))
        probe.tasks, probe.header = form.view(probe.memory.queue), view.header[0]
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


def test_a_task_batch_is_played_before_any_later_request_and_a_bad_one_is_answered(worker):
    for number, env in enumerate([1, 2]):
        task = worker.tasks[number]
        task["type"], task["env"], task["last"], task["after"] = tasks.STEP, env, 1, worker.last_id
    worker.header.posted = 2
    (notes,) = notes_before_a_ping(worker)
    assert (notes.played, notes.failures[0].code) == ([2], ErrorCode.BAD_REQUEST)
    states = worker.ask(m.CloneState(envs=[0, 1])).states
    assert [state[0] for state in states] == [0, 4]  # Their frame numbers.


def test_random_tasks_and_states_harm_nobody(worker):
    random = np.random.default_rng(0)
    attach(worker)
    for turn in range(300):
        worker.memory.queue[:] = random.integers(256, size=worker.memory.queue.shape)
        for name, top in {"after": 1, "type": 6, "env": 3, "attachment": 2, "noops": 9}.items():
            worker.tasks[name] = random.integers(top, size=len(worker.tasks))
        worker.tasks["batch"][::2] = 0
        worker.memory.states[:, random.integers(100)] ^= turn % 2
        worker.header.posted += 3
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
    assert worker.refusal(request) == ErrorCode.BAD_STATE  # Its state buffer is empty.


def test_a_branch_equals_a_restore_a_rollout_and_a_clone(worker):
    hand_over(worker.lease, worker.files[:1], 7)
    buffers = state_buffers.in_memory(map_file(worker.files[0]))
    (start,) = worker.ask(m.CloneState(envs=[0])).states
    state_buffers.write(buffers[1], start)
    codes, sources = np.full((2, 3, 4), 3, np.uint8), np.ones(2, np.int64)
    request = m.Branch(
        envs=[0, 1],
        memory=7,
        sources=sources,
        targets=np.array([2, 3]),
        playing=np.array([False, True]),
        actions=codes,
    )
    reply = worker.send(request)
    worker.send(m.RestoreState(envs=[0], states=[start]))
    (trace,) = worker.send(m.Rollout(envs=[0], actions=[codes[:1]])).trace
    (end,) = worker.ask(m.CloneState(envs=[0])).states
    assert reply.steps.tolist() == [0, 3]
    assert np.array_equal(reply.trace[0][:, 1], trace)
    assert [state_buffers.read(each).tolist() for each in buffers[2:4]] == [
        start.tolist(),
        end.tolist(),
    ]


def test_a_remote_mailbox_refuses_or_plays_any_payload(tcp):
    random = np.random.default_rng(0)
    with connect_probe(tcp, "pong", {}, 60) as probe:
        probe.open(share=False, observe="reduced", mailbox=m.MAILBOX, threads=2)
        header = probe.encode(m.Tasks(), id=0)[0]
        assert probe.exchange([header, bytes(72)]).message.code == ErrorCode.BAD_REQUEST
        with probe.second_connection(same_session=True) as rows:
            rows.connection.hello(60)
            rows.connection._router.send(
                rows.connection._peer,
                probe.encode(m.Share(mailbox=m.MAILBOX, frames=4, remote=True)),
            )
            assert probe.exchange([]).message == m.Done()
            probe.send(m.Reset(envs=[0, 1], seeds=[0, 1]))
            foreign = probe.encode(m.Tasks(), id=0, token=b"other")[0]
            assert probe.exchange([foreign, bytes(72)]).message.code == ErrorCode.DENIED
            form = tasks.TaskFormat(probe.open_request(), probe.schema.action_space, None, 4)
            for _ in range(200):
                raw = random.integers(256, size=(random.integers(4), form.size), dtype=np.uint8)
                for name, top in {"type": 6, "env": 3, "noops": 9}.items():
                    form.view(raw)[name] = random.integers(top, size=len(raw))
                form.view(raw)["after"] = probe.last_id
                payload = bytes(random.choice([8, 8, 8, 5])) + raw.tobytes()
                probe.connection._router.send(probe.connection._peer, [header, payload])
                notes_before_a_ping(probe)
            assert probe.send(m.Reset(envs=[0, 1], seeds=[0, 1])).failures is None
