"""What this process may use of the machine."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import os
import resource
import signal

from envwire.protocol.errors import UsageError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

# Workers are the parallelism, and a thread pool does not survive a fork.
ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def open_descriptors() -> list[int]:
    return [*map(int, os.listdir("/dev/fd"))]


def reserve_files(count: int) -> None:
    """Make room for `count` more descriptors by raising the soft limit, or say why not."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    needed = len(open_descriptors()) + count
    if needed > hard:
        raise UsageError(
            f"This needs {needed} open files, and the hard limit is {hard}. Raise it with "
            "`ulimit -Hn`, or use fewer workers with envs_per_worker='auto'."
        )
    if needed + 256 > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, needed + 1024), hard))


def keep_freed_memory() -> None:
    """Have glibc reuse large blocks, whose fresh pages cost more than filling them does.

    The trim threshold is also what each thread may keep for good: `malloc_trim` leaves that part.
    """
    with contextlib.suppress(AttributeError):
        for parameter, size in ((_M_MMAP_THRESHOLD, 16 << 20), (_M_TRIM_THRESHOLD, 32 << 20)):
            ctypes.CDLL(None).mallopt(parameter, size)


@functools.cache
def version_of(package: str = "envwire") -> str:
    return importlib.metadata.version(package)


def describe_exit(code: int) -> str:
    """Word an exit code, which is negative for a signal."""
    if code >= 0:
        return f"exited with status {code}"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name}"
