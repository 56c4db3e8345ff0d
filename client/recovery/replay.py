"""Brings a new worker to where the lost one was, and finds the envs that did not get there."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from envwire.client.recovery.journal import Assignments, Journal
from envwire.client.transport import faults
from envwire.client.transport.requests import PendingRequest, narrowed
from envwire.client.transport.worker_handle import WorkerHandle
from envwire.protocol import messages as m
from envwire.protocol.rows import Rows


class Replay:
    """One attempt, on a worker that is STARTING. `ask` sends it a request and returns the reply."""

    def __init__(self, worker: WorkerHandle, ask: Callable[[PendingRequest], Any]) -> None:
        self._worker, self._ask = worker, ask
        self._is_standby = bool(worker.lease and worker.lease.resumed)
        self._checks: dict[int, int | None] = {}  # By env: that of its last row, unless it failed.
        self._unrestored: dict[int, str] = {}  # Envs that were made anew, and why.
        self._no_standby = ""

    def play(self, journal: Journal) -> None:
        if not self._is_standby:
            self._unrestored = dict(journal.unsaved)
            self._no_standby = journal.no_standby or "it was lost too"
            if journal.checkpoint is not None:
                self._play(journal.checkpoint, is_checkpoint=True)
            self.assign(journal.assigned)
        for request in journal.requests():
            self._play(PendingRequest(request))

    def assign(self, assigned: Assignments) -> None:
        """Repeat SetAttr for the envs that no state has brought their attributes."""
        for (env, name), value in assigned.items():
            if self._checks.get(env) is None:
                self._play(PendingRequest(m.SetAttr(envs=[env], name=name, values=[value])))

    def why_lost(self, env: int, check: int | None) -> str | None:
        """Say why an env is not as it was. `check` is its last row's, if it has an episode."""
        if env in self._unrestored:
            return (
                f"the env was made anew, and has lost all its state but what set_attr gave it. "
                f"No standby took over ({self._no_standby}). {self._unrestored[env]}"
            )
        is_untouched = self._is_standby and env not in self._checks
        if check is None or is_untouched or self._checks.get(env) == check:
            return None
        return "the episode could not be replayed: the env is not deterministic"

    def _play(self, pending: PendingRequest, is_checkpoint: bool = False) -> None:
        request, worker = pending.request, self._worker
        envs, reply = request.envs, self._ask(pending)
        if type(reply) is m.Error and len(envs) > 1:  # One env's refusal has refused them all.
            for position in range(len(envs)):
                self._play(PendingRequest(narrowed(request, [position])), is_checkpoint)
            return
        failures = {each.env: each for each in getattr(reply, "failures", None) or ()}
        if type(reply) is m.Error:
            failures = {envs[0]: reply}
        elif type(reply) is m.Result:
            rows = Rows(worker.schema.row, len(envs), worker.rows_of(envs, reply))
            self._checks.update(zip(envs, rows.fields["check"].tolist(), strict=True))
        for env in envs if type(request) is m.RestoreState else ():
            if env not in failures:
                self._unrestored.pop(env, None)
            elif is_checkpoint:
                self._unrestored[env] = failures[env].message
        for env, failure in failures.items() if type(reply) is m.Result else ():
            if is_checkpoint or not faults.from_reply(failure).harmless:
                self._checks[env] = None
