"""The machine and the software that a run's figures belong to."""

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


def own_cores() -> list[int]:
    """Return the cores to pin to. Under a quota there are none: others share the same cores."""
    cores = host.allowed_cores()
    return cores if len(cores) == host.usable_cores() else []


def await_idle_threads() -> None:
    """Return once this process's threads have all but stopped working, or after a second."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


def busy_share(seconds: float) -> float:
    """Sleep, and return the share of our cores' time that anything else used meanwhile."""
    busy, total = meters.core_ticks(host.allowed_cores())
    time.sleep(seconds)
    busy_after, total_after = meters.core_ticks(host.allowed_cores())
    return (busy_after - busy) / max(total_after - total, 1)
