"""Asks workers to close their envs, and waits for them."""

from __future__ import annotations

import time

from envwire.client.transport.faults import Fault, Faults
from envwire.client.transport.poller import Poller
from envwire.client.transport.requests import PendingRequest
from envwire.client.transport.worker_handle import CLOSING, SERVING, STARTING, WorkerHandle
from envwire.protocol import messages as m

_ATARI_CLOSE_S = 2.0  # Atari envs have nothing to save, so they get less time.


def close_envs(workers: list[WorkerHandle], poller: Poller, timeout_s: float) -> Faults:
    """Close the envs of those workers that are running. Return what went wrong, by slot."""
    alive = [worker for worker in workers if worker.lease and worker.state in (STARTING, SERVING)]
    used = [worker for worker in alive if worker.state is SERVING and not worker.has_atari_envs]
    closing = {worker: PendingRequest(m.Close()) for worker in alive}
    for worker, pending in closing.items():
        worker.close()
        poller.connect(worker)
        worker.send(pending)
    start = time.monotonic()
    while waiting := [worker for worker in alive if worker.unanswered and worker.state is CLOSING]:
        patient = any(worker in waiting for worker in used)
        if time.monotonic() - start > (timeout_s if patient else _ATARI_CLOSE_S):
            break
        poller.pump()
    late = f"close() took over {timeout_s:g} s (close_timeout_s), and was cut short"
    causes = {worker: late for worker in used if worker in waiting}
    for worker in used:
        if type(reply := closing[worker].reply) is m.Error:
            causes[worker] = f"a close() failed with {reply.message}"
        elif reply is None and worker.hung_up:
            causes[worker] = "its worker died in close()"
    return {slot: Fault(0, cause) for worker, cause in causes.items() for slot in worker.slots}
