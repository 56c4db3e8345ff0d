"""Replays a failed worker's journal on its replacement, and finds the envs that now differ."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from envwire.client.recovery.journal import Assignments, Journal
from envwire.client.transport import faults
from envwire.client.transport.requests import PendingRequest, narrowed
from envwire.client.transport.worker_handle import WorkerHandle
from envwire.protocol import messages as m
from envwire.protocol.rows import Rows


class Replay:
    """One attempt to rebuild a failed worker's envs on a new worker, which is still STARTING.

    `ask` sends the new worker a request and returns the reply.
    """

    def __init__(self, worker: WorkerHandle, ask: Callable[[PendingRequest], Any]) -> None:
        self._worker, self._ask = worker, ask
        self._is_standby = bool(worker.lease and worker.lease.resumed)
        # The checksum of each env's latest replayed result, or None if the env failed since.
        self._checks: dict[int, int | None] = {}
        self._unrestored: dict[int, str] = {}  # Why the checkpoint did not restore an env.
        self._no_standby = ""

    def play(self, journal: Journal) -> None:
        """Restore the checkpoint, and repeat the requests that were answered after it.

        A standby is a fork that was taken at the checkpoint, so it needs no restore.
        """
        if not self._is_standby:
            self._unrestored = dict(journal.unsaved)
            self._no_standby = journal.no_standby or "it was lost too"
            if journal.checkpoint is not None:
                self._play(journal.checkpoint, is_checkpoint=True)
            self.assign(journal.assigned)
        for request in journal.requests():
            self._play(PendingRequest(request))

    def assign(self, assigned: Assignments) -> None:
        """Repeat assignments in the envs that were not restored. Restored envs keep the values."""
        for (env, _), request in assigned.items():
            if self._checks.get(env) is None:
                self._play(PendingRequest(dataclasses.replace(request, envs=[env])))

    def why_lost(self, env: int, check: int | None) -> str | None:
        """Return why an env differs from its state before the fault, or None if it does not.

        `check` is the checksum of its last result before the fault, or None outside an episode.
        """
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
        if type(reply) is m.Error and len(envs) > 1:
            # One env's error fails the whole request, so repeat it for each env separately.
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
