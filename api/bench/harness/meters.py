"""What processes use, as the kernel counts it."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import struct
import time
from pathlib import Path

_BYTES_ACKED_AND_RECEIVED = struct.Struct("=120xQQ")  # In Linux's `struct tcp_info`.


def family(pid: int) -> list[int]:
    """Return a process and all its descendants."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            parents[int(path.parent.name)] = int(path.read_bytes().rpartition(b")")[2].split()[1])
    found = [pid]
    for member in found:
        found += [child for child, parent in parents.items() if parent == member]
    return found


def pss_mb(pids: list[int]) -> float:
    """Return the proportional set size, in which a shared page is split among its users."""
    name = "smaps_rollup" if os.path.exists("/proc/self/smaps_rollup") else "smaps"
    total_kib = 0
    for pid in pids:
        with contextlib.suppress(OSError):
            text = Path(f"/proc/{pid}/{name}").read_bytes()
            total_kib += sum(map(int, re.findall(rb"(?m)^Pss:\s*(\d+)", text)))
    return total_kib * 1024 / 1e6


def cpu_seconds(pids: list[int]) -> float:
    """Return the time that all threads of these processes have run."""
    total = 0.0
    for pid in pids:
        with contextlib.suppress(OSError):
            total += time.clock_gettime((~pid << 3) | 2)  # What clock_getcpuclockid returns.
    return total


def tcp_bytes() -> int:
    """Return the payload that this process's open TCP connections have carried, both ways."""
    total, form = 0, _BYTES_ACKED_AND_RECEIVED
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError, struct.error):
            if os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(name))) as twin:
                    info = twin.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, form.size)
                total += sum(form.unpack(info))
    return total
