"""Gets the workers' part of envs' states, the "blobs", and puts them back.

Blobs are passed as the rows of an array: see `steppath/state_buffers.py`. Games on the console of a
local worker cross through its mailbox's state buffers, and all other blobs in messages.
"""

from __future__ import annotations

import numpy as np

from envwire.client.engine.engine import Engine
from envwire.client.recovery.journal import Restored
from envwire.client.transport.faults import Faults
from envwire.client.transport.mailboxes import ClientMailbox
from envwire.client.transport.worker_handle import WorkerHandle
from envwire.protocol import messages as m
from envwire.protocol.limits import STATE_BUFFER_BYTES
from envwire.steppath import state_buffers
from envwire.steppath.tasks import CLONE, RESTORE

# A worker, its mailbox, its own indices of some envs, and those envs' positions in the call.
_Part = tuple[WorkerHandle, ClientMailbox, list[int], slice]


def clone_blobs(engine: Engine, at: np.ndarray) -> tuple[np.ndarray, Faults]:
    """Return the blobs of these ascending int64 slots, and the faults. A failed env has no blob."""
    if (parts := _local_parts(engine, slots := at.tolist())) and _run_tasks(engine, at, CLONE):
        blobs = np.empty((len(at), STATE_BUFFER_BYTES), np.uint8)
        for worker, mailbox, envs, part in parts:
            blobs[part] = mailbox.memory.states[_index(worker, envs)]
        return blobs, {}
    states, failed = engine.ask(slots, lambda envs, _: m.CloneState(envs=envs))
    return state_buffers.holding([b"" if s in failed else states[s] for s in slots]), failed


def restore_blobs(
    engine: Engine, at: np.ndarray, blobs: np.ndarray, seeds: list[int | None], observe: bool
) -> Faults:
    """Restore these ascending int64 slots, and return the faults. The journal keeps `blobs`.

    Unless `observe` is set, the observations in the envs' rows may be left out of date.
    """
    slots, width = at.tolist(), blobs.shape[1]
    if not observe and width <= STATE_BUFFER_BYTES and (parts := _local_parts(engine, slots)):
        for worker, mailbox, envs, part in parts:
            mailbox.memory.states[_index(worker, envs), :width] = blobs[part]
        if _run_tasks(engine, at, RESTORE, after_replies_of=parts):
            for worker, _, envs, part in parts:
                engine.recovery.note_restore(worker, Restored(envs, blobs[part]), slots[part])
            return {}

    def request(envs: list[int], part: slice) -> m.RestoreState:
        states = [*map(state_buffers.read, blobs[part])]
        return m.RestoreState(
            envs=envs, states=states, seeds=seeds[part], blind=not observe or None
        )

    return engine.ask(slots, request)[1]


def _local_parts(engine: Engine, slots: list[int]) -> list[_Part]:
    """Divide the slots by worker. Return nothing unless all can use state buffers."""
    parts = []
    for worker, envs, part in engine.split(slots):
        mailbox = worker.mailbox
        if mailbox is None or mailbox.is_remote or not worker.schema.branches:
            return []
        parts.append((worker, mailbox, envs, part))
    return [] if engine.recovery.lost else parts


def _index(worker: WorkerHandle, envs: list[int]) -> slice | list[int]:
    return slice(None) if len(envs) == len(worker.envs) else envs  # A slice is faster.


def _run_tasks(
    engine: Engine, at: np.ndarray, kind: int, after_replies_of: list[_Part] | tuple[()] = ()
) -> bool:
    """Post tasks of this type, and wait. After any fault, return False: send messages instead."""
    assert engine.mailboxes is not None
    engine.mailboxes.types[at], retired = kind, engine.recovery.retired
    engine.post(at)
    failed = engine.wait(at)
    # The journal must get an older checkpoint's reply before it gets a restore.
    while any(worker.unanswered for worker, *_ in after_replies_of):
        engine.pump()
    return not failed and engine.recovery.retired == retired
