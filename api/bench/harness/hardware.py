"""The machine and the software that a run's figures belong to."""

from __future__ import annotations

import contextlib
import importlib.metadata
import os
import platform
import re
import time
from pathlib import Path
from typing import Any

from envwire.system import machine

_PACKAGES = ("envwire", "ale-py", "gymnasium", "envpool", "numpy", "llvmlite", "pyzmq")


def describe() -> dict[str, Any]:
    model = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return {
        "cpu": model[1] if model else platform.machine(),
        "usable_cores": machine.usable_cores(),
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
    cores = sorted(os.sched_getaffinity(0))
    return cores if len(cores) == machine.usable_cores() else []


def await_idle_threads() -> None:
    """Return once this process's threads have all but stopped working, or after a second."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


def busy_share(seconds: float) -> float:
    """Sleep, and return the share of our cores' time that anything else used meanwhile."""
    busy, total = _ticks()
    time.sleep(seconds)
    busy_after, total_after = _ticks()
    return (busy_after - busy) / max(total_after - total, 1)


def _ticks() -> tuple[int, int]:
    ours = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    lines = map(str.split, Path("/proc/stat").read_text().splitlines())
    rows = [[int(word) for word in words[1:9]] for words in lines if words[0] in ours]
    total = sum(map(sum, rows))
    return total - sum(row[3] + row[4] for row in rows), total  # All but idle and iowait.
