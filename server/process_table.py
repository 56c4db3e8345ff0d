"""Tracks and ends the template's children: workers, their envs' subprocesses, and standbys."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from envwire.system import host

_GRACE_S = 1.0  # From SIGTERM to SIGKILL, for the processes that an env has started.
_DEATH_TIMEOUT_S = 5.0


@dataclass(slots=True)
class _Worker:
    session: bytes
    standbys: np.ndarray  # A (checkpoint, pid) row for each of its standbys. See `Standbys`.
    older_files: set[str]  # Shared memory files that existed before the worker started.
    exit_code: int | None = None


@dataclass(slots=True)
class _Orphans:
    """The processes that are still running in a dead worker's process group."""

    deadline: float  # When they get SIGKILL.
    files: set[str]  # Shared memory files that the dead worker's envs can no longer remove.


class ProcessTable:
    """The template's record of its workers and their standbys.

    Each worker leads a process group. When the worker dies, the rest of its group is ended too.
    """

    def __init__(self) -> None:
        self._workers: dict[int, _Worker] = {}
        self._ending: dict[int, _Orphans] = {}  # By process group.
        self._standbys: dict[tuple[bytes, int], int] = {}  # Pids, by session and checkpoint.
        host.adopt_orphans()

    def __bool__(self) -> bool:
        return bool(self._workers)

    def add(self, pid: int, session: bytes, standbys: np.ndarray, older_files: set[str]) -> None:
        self._workers[pid] = _Worker(session, standbys, older_files)

    def take_standby(self, session: bytes, checkpoint: int) -> int | None:
        """Return the pid of the standby that a lost worker has left at this checkpoint."""
        self.reap()
        return self._standbys.pop((session, checkpoint), None)

    def end_standbys(self, session: bytes) -> None:
        """Kill the standbys that a session's dead workers have left.

        If the client has not released a dead worker yet, that worker's standbys are kept, because
        the recovery may need them.
        """
        awaited = {pid for each in self._workers.values() for pid in each.standbys[:, 1].tolist()}
        for key, pid in list(self._standbys.items()):
            if key[0] == session and pid not in awaited:
                os.kill(self._standbys.pop(key), signal.SIGKILL)

    def end(self, pids: list[int], grace_s: float) -> list[int | None]:
        """Kill workers. Return the exit code of each that ended by itself within `grace_s`."""
        self._wait(lambda: self.exits().keys() >= set(pids), grace_s)
        codes = [self._workers[pid].exit_code for pid in pids]
        for pid, code in zip(pids, codes, strict=True):
            if code is None:
                os.kill(pid, signal.SIGKILL)
        self._wait(lambda: self.exits().keys() - self._ending.keys() >= set(pids), _DEATH_TIMEOUT_S)
        for pid in pids:
            del self._workers[pid]
        return codes

    def end_all(self) -> None:
        """End all workers, then all other children, such as those that left a worker's group."""
        self.end(list(self._workers), 0.0)
        for number, timeout_s in ((signal.SIGTERM, _GRACE_S), (signal.SIGKILL, 0.0)):
            for pid in host.children() if self.reap() else ():
                os.kill(pid, signal.SIGKILL if pid in self._standbys.values() else number)
            self._wait(lambda: not self.reap(), timeout_s)

    def exits(self) -> dict[int, int]:
        """Return the exit codes of the workers that have died but were not yet passed to `end`."""
        self.reap()
        codes = {pid: each.exit_code for pid, each in self._workers.items()}
        return {pid: code for pid, code in codes.items() if code is not None}

    def reap(self) -> bool:
        """Clean up after all children that have died. Say whether any child is left."""
        has_children = True
        try:
            while (found := os.waitpid(-1, os.WNOHANG))[0]:
                self._note_exit(*found)
        except ChildProcessError:
            has_children = False
        for group, orphans in list(self._ending.items()):
            overdue_s = time.monotonic() - orphans.deadline
            is_alive = signal_group(group, signal.SIGKILL if overdue_s >= 0 else 0)
            if not is_alive or overdue_s > _GRACE_S:
                del self._ending[group]
                for path in orphans.files and orphans.files - host.mapped_shared_memory():
                    with contextlib.suppress(OSError):
                        os.unlink(path)
        return has_children

    def _note_exit(self, pid: int, status: int) -> None:
        self._standbys = {key: each for key, each in self._standbys.items() if each != pid}
        if (worker := self._workers.get(pid)) is None:
            return
        worker.exit_code = os.waitstatus_to_exitcode(status)
        for checkpoint, standby in worker.standbys.tolist():
            if standby and is_running_child(standby):
                self._standbys[worker.session, checkpoint] = standby
        if signal_group(pid, 0):
            files = host.mapped_shared_memory(pid) - worker.older_files
            self._ending[pid] = _Orphans(time.monotonic() + _GRACE_S, files)
            signal_group(pid, signal.SIGTERM)  # Not SIGKILL, so that a simulator can clean up.

    def _wait(self, is_done: Callable[[], bool], timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while not is_done() and time.monotonic() < deadline:
            time.sleep(0.001)


def is_running_child(pid: int) -> bool:
    with contextlib.suppress(ChildProcessError):
        return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    return False


def signal_group(group: int, number: int) -> bool:
    """Signal a process group, and return whether it has any member. Signal 0 only checks."""
    try:
        os.killpg(group, number)
    except (ProcessLookupError, PermissionError):
        return False
    return True
