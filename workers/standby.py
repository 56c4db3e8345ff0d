"""Standbys: forks of a worker that wait at a checkpoint, and take over if the worker is lost.

A fork has all of an env's state, including what a snapshot cannot hold. It shares the worker's
memory copy-on-write, and uses no CPU while it waits.
"""

from __future__ import annotations

import contextlib
import os
import signal
from typing import Any

import numpy as np

from envwire.protocol.addresses import Address
from envwire.system import host
from envwire.system.processes import children, linux_forking

WAKE = signal.SIGUSR1  # The template sends this to the standby that is to take over.
_PARENT_DIED = signal.SIGCONT  # Unlike other signals, it also wakes a process that is stopped.
_SIGNALS = {WAKE, _PARENT_DIED}


class Forked(BaseException):
    """Raised in a new standby, to leave the worker's loop without closing the envs."""

    group: Any = None  # The worker's `EnvGroup`, attached as this leaves the worker's loop.


class Standbys:
    """The standbys of one worker, of which there are at most two.

    One standby waits at the checkpoint that the client would recover from. The other is at a newer
    checkpoint, which the client has not confirmed yet.

    Args:
        table: int64 (2, 2), in memory shared with the template. Each row holds a checkpoint's
            number and its standby's pid, or zeros if the row is unused.
        address: Where the worker listens.
        inherited: What the process had open before it imported or made any env.
    """

    def __init__(
        self, table: np.ndarray, address: Address, inherited: linux_forking.Resources
    ) -> None:
        self._table, self._address, self._inherited = table, address, inherited
        self._template = os.getppid()
        self._ended: list[int] = []  # Killed, and not yet reaped.
        self.number = 0  # In a standby: the number of the checkpoint at which it was forked.

    def obstacle(self) -> str | None:
        """Describe what makes a fork unsafe, such as an env's thread, or return None."""
        return linux_forking.obstacle(self._inherited, self._address)

    def fork(self, number: int) -> None:
        """Fork a standby at this checkpoint. Raises `Forked` in the child. May raise OSError."""
        children.flush_output()  # Otherwise the standby would print buffered output again.
        self._positions = linux_forking.read_positions(self._inherited)
        self._worker, self.number = os.getpid(), number
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
        pid = -1
        try:
            pid = linux_forking.fork()
        finally:
            if pid:
                signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        if not pid:
            raise Forked
        self._table[self._table[:, 1].argmin()] = number, pid
        with contextlib.suppress(ProcessLookupError):
            os.setpgid(pid, pid)  # Move the standby out of the process group that dies with us.

    def keep_only(self, number: int) -> None:
        """Kill all standbys except the one at checkpoint `number`."""
        for row in self._table:
            if row[1] and row[0] != number:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid := int(row[1]), signal.SIGKILL)
                self._ended.append(pid)
                row[:] = 0
        self._ended = [pid for pid in self._ended if not _reap(pid)]

    def wait(self) -> None:
        """In a standby: sleep until told to take over. Exit if worker and template are gone."""
        linux_forking.close_connections(self._inherited, self._address)
        host.signal_at_parents_death(_PARENT_DIED)
        with linux_forking.first_to_be_killed():
            while os.getppid() in (self._worker, self._template):
                if signal.sigwait(_SIGNALS) == WAKE and os.getppid() == self._template:
                    break
            else:
                os._exit(0)
        host.signal_at_parents_death(signal.SIGKILL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        linux_forking.set_positions(self._positions)


def _reap(pid: int) -> bool:
    try:
        return os.waitpid(pid, os.WNOHANG)[0] == pid
    except ChildProcessError:  # An env has reaped it.
        return True
