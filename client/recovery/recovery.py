"""Starts a link's worker, and after a fault replaces it and replays its journal."""

from __future__ import annotations

import dataclasses
import logging
import time
from typing import Any

from envwire.client.recovery.journal import PendingRequest, narrowed
from envwire.client.recovery.placement import Placement
from envwire.client.state.settings import PoolSettings
from envwire.client.transport import faults
from envwire.client.transport.faults import Fault
from envwire.client.transport.memory import offer_memory
from envwire.client.transport.poller import Poller
from envwire.client.transport.schema import read_schema
from envwire.client.transport.servers import ServerConnection
from envwire.client.transport.worker_handle import WorkerHandle
from envwire.protocol import messages as m
from envwire.protocol.errors import ConnectError, Error, ErrorCode, ProtocolError, error_for
from envwire.protocol.rows import Rows

log = logging.getLogger("envwire.client")

# A kill can hit any request once. One that three workers in a row fail at is the cause itself.
_MAX_STRIKES = 3
_REST_S = 60.0  # How long on_fault="truncate" leaves a link alone once it has given up.


class GaveUpError(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class _FailedAgainError(Exception):
    """The link's `fault` says how."""


class Recovery:
    def __init__(self, poller: Poller, settings: PoolSettings) -> None:
        self._poller, self._settings = poller, settings

    def start(self, workers: list[WorkerHandle]) -> None:
        """Bring up a new pool's workers, all at once. Any failure is raised."""
        self._placement = Placement(workers, self._settings.reconnect_timeout_s)
        try:
            for server in dict.fromkeys(worker.server for worker in workers):
                self._launch([worker for worker in workers if worker.server is server])
            self._open(workers)
        except _FailedAgainError:
            worker = next(worker for worker in workers if worker.fault is not None)
            names = {spec.index: spec.name for spec in worker.open_request.envs}
            lost = dict.fromkeys(worker.slots, self.retire(worker))
            raise faults.as_error(lost, names, "It failed while making its envs.") from None
        for worker in workers:
            worker.ready = True

    def retire(self, worker: WorkerHandle) -> Fault:
        """End the faulty worker, and return its fault with all that is known of the cause."""
        fault, lease = worker.fault, worker.lease
        assert fault is not None
        worker.ready = False
        self._poller.disconnect(worker)
        if lease is not None:
            death = worker.server.release(lease, gone=fault.code == ErrorCode.CRASH)
            cause = (
                f"the worker (pid {lease.pid} of {worker.server.address}) {death or fault.cause}"
            )
            fault = Fault(ErrorCode.CRASH if death else fault.code, cause)
            if worker.pending:
                worker.pending[0].strikes += 1
        worker.lease = worker.shared = None
        worker.fault = None
        worker.failures += 1
        self._poller.faulty.pop(worker, None)
        return fault

    def rebuild(self, worker: WorkerHandle, fault: Fault, replay: bool) -> dict[int, int]:
        """Give a retired link a new worker. Return the replayed checks by env, or give up."""
        while True:
            if worker.pending and worker.pending[0].strikes >= _MAX_STRIKES:
                asked = type(worker.pending[0].request).__name__
                raise self._give_up(worker, fault, f"this came back on each replay of {asked}")
            if worker.failures > self._settings.max_restarts:
                raise self._give_up(worker, fault, "its restarts are used up (max_restarts)")
            if worker.failures > 1:
                time.sleep(min(0.01 * 2 ** min(worker.failures - 1, 10), 1.0))
            try:
                self._place(worker)
                checks = self._replay(worker) if replay else {}
                for (env, name), value in worker.attributes.items():
                    if env not in checks:  # The others' states and journal have brought theirs.
                        self._ask(
                            worker,
                            PendingRequest(m.SetAttr(envs=[env], name=name, values=[value]), []),
                        )
                return checks
            except _FailedAgainError:
                fault = self.retire(worker)
            except Error as error:
                if worker.lease is not None:
                    self._poller.fail(worker, error.code, "")
                    self.retire(worker)
                traceback = getattr(error, "remote_traceback", "")
                fault = dataclasses.replace(fault, traceback=traceback)
                raise self._give_up(worker, fault, f"no new one started: {error.args[0]}") from None

    def _give_up(self, worker: WorkerHandle, fault: Fault, why: str) -> GaveUpError:
        worker.pending.clear()
        worker.retry_at = time.monotonic() + _REST_S
        return GaveUpError(dataclasses.replace(fault, cause=f"{fault.cause}, and {why}"))

    def _place(self, worker: WorkerHandle) -> None:
        """Open the link's envs in a new worker: of its own source, or failing that of another."""
        placement, home, pause_s = self._placement, worker.server, 0.02
        while True:
            for server in placement.choices(worker):
                if server is not home:
                    if self._move(worker, server):
                        return
                    continue
                try:
                    self._launch([worker])
                except ConnectError as error:
                    placement.failed(home)
                    refusal = error
                else:
                    placement.answered(home)
                    self._open([worker])
                    return
            if placement.is_overdue(home):
                raise refusal
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 1.0)

    def _move(self, worker: WorkerHandle, server: ServerConnection) -> bool:
        """Say whether `source` has taken the envs. If not, the link is as it was."""
        home, worker.server = worker.server, server
        try:
            self._launch([worker])
            self._placement.answered(server)
            self._open([worker])
        except (Error, _FailedAgainError) as error:
            if worker.lease is None:
                self._placement.failed(server)
            else:
                self._placement.refused(worker, server)
                self._poller.fail(worker, ErrorCode.CRASH, "")
                self.retire(worker)
                worker.failures -= 1
            log.info("Envs %s cannot move to %s: %r", worker.slots, server.address, error)
            worker.server = home
            return False
        log.warning("Envs %s moved from %s to %s.", worker.slots, home.address, server.address)
        return True

    def _launch(self, workers: list[WorkerHandle]) -> None:
        orders = [worker.order() for worker in workers]
        for worker, lease in zip(workers, workers[0].server.launch(orders), strict=True):
            worker.lease = lease
            worker.generation += 1
            self._poller.connect(worker)

    def _open(self, workers: list[WorkerHandle]) -> None:
        openings = [PendingRequest(worker.open_request, []) for worker in workers]
        for worker, job in zip(workers, openings, strict=True):
            worker.send(job)
        offers = []
        for worker, job in zip(workers, openings, strict=True):
            schema = read_schema(worker.open_request, _granted(self._wait(worker, job)))
            if hasattr(worker, "schema"):
                same = [e.identity for e in schema.envs] == [e.identity for e in worker.schema.envs]
                if not same or schema.row != worker.schema.row:
                    raise ProtocolError(f"{worker.server.address} now serves a different env.")
            worker.schema = schema
            assert worker.lease is not None
            if worker.lease.address.path:
                try:
                    memory = offer_memory(worker.lease, schema.row.itemsize * len(worker.envs))
                except OSError:  # No side socket: rows come in frames, as over TCP.
                    continue
                offers.append((worker, PendingRequest(m.Share(), []), memory))
                worker.send(offers[-1][1])
        for worker, job, memory in offers:
            _granted(self._wait(worker, job))
            worker.shared = Rows(worker.schema.row, len(worker.envs), memory)

    def _replay(self, worker: WorkerHandle) -> dict[int, int]:
        """Replay blindly. Whether an env has followed shows in the check it ends up with."""
        assert worker.journal is not None
        checks: dict[int, int] = {}

        def play(job: PendingRequest) -> None:
            envs, reply = job.request.envs, self._ask(worker, job)
            if type(reply) is m.Result:
                rows = Rows(worker.schema.row, len(envs), worker.rows_of(envs, reply))
                checks.update(zip(envs, rows.fields["check"].tolist(), strict=True))
                for failure in reply.failures or ():
                    if not Fault(failure.code, "").harmless:
                        del checks[failure.env]
            elif type(reply) is m.Error and len(envs) > 1:  # One env's detour refused them all.
                for position in range(len(envs)):
                    play(PendingRequest(narrowed(job.request, [position]), []))

        for job in filter(None, [worker.journal.checkpoint, *worker.journal.jobs]):
            play(job)
        return checks

    def _ask(self, worker: WorkerHandle, job: PendingRequest) -> Any:
        worker.send(job)
        return self._wait(worker, job)

    def _wait(self, worker: WorkerHandle, job: PendingRequest) -> Any:
        if (reply := self._poller.wait_for(worker, job)) is None:
            raise _FailedAgainError
        return reply


def _granted(reply: Any) -> Any:
    if type(reply) is m.Error:
        raise error_for(reply.code, reply.message, reply.traceback)
    return reply
