"""Measures processes' memory, CPU time and traffic on Linux. See also `posix_meters`."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
import re
import socket
import struct
import time
from pathlib import Path

_BYTES_ACKED_AND_RECEIVED = struct.Struct("=120xQQ")  # In `struct tcp_info`.
_libc = ctypes.CDLL(None)


def parents() -> dict[int, int]:
    """Return the parent's pid for the pid of every process."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, IndexError):
            found[int(path.name)] = int((path / "stat").read_bytes().rpartition(b")")[2].split()[1])
    return found


def memory_bytes(pid: int) -> int:
    """Return the proportional set size, in which a shared page is split among its users."""
    name = "smaps_rollup" if os.path.exists("/proc/self/smaps_rollup") else "smaps"
    try:
        text = Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:
        return 0
    return 1024 * sum(map(int, re.findall(rb"(?m)^Pss:\s*(\d+)", text)))


def cpu_seconds(pid: int) -> float:
    """Return the CPU time of all threads of a process, or 0 if it is gone."""
    try:
        # The argument is the id of the process's CPU clock, as `clock_getcpuclockid` computes it.
        return time.clock_gettime((~pid << 3) | 2)
    except OSError:
        return 0.0


def tcp_bytes(descriptor: int) -> tuple[int, int]:
    """Return a TCP socket's (sent, received) payload bytes. Other descriptors give zeros."""
    info = ctypes.create_string_buffer(_BYTES_ACKED_AND_RECEIVED.size)
    size = ctypes.c_uint(len(info))
    _libc.getsockopt(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, info, ctypes.byref(size))
    return _BYTES_ACKED_AND_RECEIVED.unpack(info.raw)


def writable_mappings(path: str) -> list[range]:
    """Return the address ranges of the writable data of the loaded shared library at `path`.

    `ale_memory` searches these ranges for the entries of ALE's global offset table.
    """
    found = []
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, access, *_, mapped = line.split(maxsplit=5)
        if access == "rw-p" and mapped == os.path.realpath(path):
            found.append(range(*(int(edge, 16) for edge in span.split("-"))))
    return found


def processor_name() -> str:
    model = re.search(r"^model name\s*:\s*(.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return model[1] if model else platform.machine()


def core_ticks(cores: list[int]) -> tuple[int, int]:
    """Return (busy, total) clock ticks since boot, summed over these cores."""
    ours = {f"cpu{core}" for core in cores}
    lines = map(str.split, Path("/proc/stat").read_text().splitlines())
    rows = [[int(word) for word in words[1:9]] for words in lines if words[0] in ours]
    total = sum(map(sum, rows))
    return total - sum(row[3] + row[4] for row in rows), total  # All but idle and iowait.
