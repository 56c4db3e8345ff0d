"""A read-only look at a pool's workers, for the tests and the benchmark. It is not public."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from envwire.client.multi_agent.pool import MultiAgentPool
from envwire.client.pool import Pool
from envwire.client.recovery.journal import Journal, Tasks
from envwire.client.transport.servers import ServerConnection
from envwire.client.transport.worker_handle import WorkerHandle, WorkerState
from envwire.protocol.messages import Open


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerStatus:
    """One worker's status. The last four fields are empty unless `on_fault` is "recover"."""

    slots: list[int]
    state: WorkerState
    generation: int
    pid: int  # 0 while it has no process.
    server: ServerConnection
    open_request: Open
    has_mailbox: bool
    # Whether the process is writing frames to shared memory, or died doing so.
    is_writing: Callable[[], bool]
    no_standby: str  # Why its checkpoint has no standby, if it has none.
    has_checkpoint: bool
    journal_length: int  # How many requests and task batches a recovery would replay.
    checkpoint_interval: int  # The fewest steps from one checkpoint to the next.


def _journal_length(journal: Journal, worker: WorkerHandle) -> int:
    entries = [*journal.answered, *([Tasks(m.logged(), m.form)] if (m := worker.mailbox) else [])]
    return sum(
        int(e.form.view(e.raw)["last"].sum()) if isinstance(e, Tasks) else 1 for e in entries
    )


def workers_of(pool: Pool | MultiAgentPool, journals: bool = True) -> list[WorkerStatus]:
    """Return each worker's status. With `journals=False`, another thread may be using the pool."""
    engine, found = pool._core.engine, []
    for worker in engine.workers:
        journal = engine.recovery.journal_of(worker) if journals else None
        found.append(
            WorkerStatus(
                slots=worker.slots.copy(),
                state=worker.state,
                generation=worker.generation,
                pid=lease.pid if (lease := worker.lease) else 0,
                server=worker.server,
                open_request=worker.open_request,
                has_mailbox=worker.mailbox is not None,
                is_writing=worker.mailbox.is_writing if worker.mailbox else lambda: False,
                no_standby=journal.no_standby if journal else "",
                has_checkpoint=bool(journal and journal.checkpoint),
                journal_length=_journal_length(journal, worker) if journal else 0,
                checkpoint_interval=journal.interval if journal else 0,
            )
        )
    return found
