"""Describes a benchmark run's machine and software, and checks whether the cores are idle."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
import time
from typing import Any

from envwire.system import host, machine, meters

_PACKAGES = ("envwire", "ale-py", "gymnasium", "envpool", "numpy", "llvmlite", "pyzmq")


def describe() -> dict[str, Any]:
    return {
        "cpu": meters.processor_name(),
        "usable_cores": host.usable_cores(),
        "memory_gb": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9, 1),
        "system": f"{platform.system()} {platform.release()}",
    }


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = machine.version_of(package)
    return found


def cores_to_pin() -> list[int]:
    """Return the cores to which processes may be pinned.

    Under a cgroup CPU quota the list is empty, because the allowed cores are then shared with
    processes outside the cgroup.
    """
    cores = host.allowed_cores()
    return cores if len(cores) == host.usable_cores() else []


def wait_for_idle_threads() -> None:
    """Wait until this process uses almost no CPU time, but at most for a second."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


def busy_share(seconds: float) -> float:
    """Sleep for `seconds`, and return the share of that time in which our cores were busy."""
    busy, total = meters.core_ticks(host.allowed_cores())
    time.sleep(seconds)
    busy_after, total_after = meters.core_ticks(host.allowed_cores())
    return (busy_after - busy) / max(total_after - total, 1)
