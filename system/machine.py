"""What this process may use of the machine."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import math
import os
import resource
import signal
from collections.abc import Iterator
from pathlib import Path

from envwire.protocol.errors import UsageError

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

# Workers are the parallelism, and a thread pool does not survive a fork.
ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Count the cores that both the affinity mask and the cgroup quotas allow."""
    cores = len(os.sched_getaffinity(0))
    own = next((line[3:] for line in _words(Path("/proc/self/cgroup")) if line[:3] == "0::"), "/")
    quotas = [_words(cgroups / f"./{group}/cpu.max") for group in (own, *Path(own).parents)]
    quotas.append([w for n in ("quota", "period") for w in _words(cgroups / f"cpu/cpu.cfs_{n}_us")])
    for quota in quotas:
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(cores, 1)


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


@contextlib.contextmanager
def batch_threads(wanted: bool = True) -> Iterator[None]:
    """Make this thread a batch task meanwhile, and the threads that it starts for good.

    A woken batch task waits its turn. Where workers outnumber cores, that lets the client send all
    its requests before any worker runs, and saves many context switches.
    """

    def become(policy: int) -> None:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            os.sched_setscheduler(0, policy, os.sched_param(0))

    if wanted := wanted and os.sched_getscheduler(0) == os.SCHED_OTHER:
        become(os.SCHED_BATCH)
    try:
        yield
    finally:
        if wanted:
            become(os.SCHED_OTHER)


def reserve_files(count: int) -> None:
    """Make room for `count` more descriptors by raising the soft limit, or say why not."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = len(os.listdir("/proc/self/fd")) + count
    if needed > hard:
        raise UsageError(
            f"This needs {needed} open files, and the hard limit is {hard}. Raise it with "
            "`ulimit -Hn`, or use fewer workers with envs_per_worker='auto'."
        )
    if needed + 256 > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, needed + 1024), hard))


def limit_memory(more_bytes: int) -> None:
    """Make allocations fail once this process's private memory has grown by so much."""
    status = _words(Path("/proc/self/status"))
    limit = int(status[status.index("VmData:") + 1]) * 1024 + more_bytes
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, whose fresh pages cost more than filling them does.

    These are the highest thresholds that it would come to by itself.
    """
    with contextlib.suppress(AttributeError):
        for parameter, size in ((_M_MMAP_THRESHOLD, 32 << 20), (_M_TRIM_THRESHOLD, 64 << 20)):
            ctypes.CDLL(None).mallopt(parameter, size)


def signal_at_parents_death(number: signal.Signals) -> None:
    """Have the kernel send us a signal when the thread that started us ends."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


@functools.cache
def version_of(package: str = "envwire") -> str:
    return importlib.metadata.version(package)


def describe_exit(code: int) -> str:
    """Word an exit code, which is negative for a signal."""
    if code >= 0:
        return f"exited with status {code}"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name}"
