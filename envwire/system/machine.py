"""Process-wide settings and facts: open-file limits, malloc tuning, versions, exit codes."""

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

# Environment variables that turn off numerical libraries' thread pools. Workers already use all
# cores, and a thread pool does not survive a fork.
ONE_THREAD = dict.fromkeys(("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def open_descriptors() -> list[int]:
    return [*map(int, os.listdir("/dev/fd"))]


def reserve_files(count: int) -> None:
    """Raise the soft limit so that `count` more files can be opened, or raise UsageError."""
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
    """Make glibc's malloc keep and reuse large freed blocks, instead of unmapping them.

    Faulting in fresh pages for each block costs more than filling the block. The price is that each
    thread may keep up to the trim threshold for good: `malloc_trim` does not release that part.
    """
    with contextlib.suppress(AttributeError):
        for parameter, size in ((_M_MMAP_THRESHOLD, 16 << 20), (_M_TRIM_THRESHOLD, 32 << 20)):
            ctypes.CDLL(None).mallopt(parameter, size)


@functools.cache
def version_of(package: str = "envwire") -> str:
    return importlib.metadata.version(package)


def describe_exit(code: int) -> str:
    """Describe an exit code in words. A negative code is the signal that killed the process."""
    if code >= 0:
        return f"exited with status {code}"
    name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
    return f"was killed by {name}"
