"""Measures the memory, CPU time and TCP traffic of processes, from the kernel's counters."""

from __future__ import annotations

from envwire.system import machine, meters


def process_tree(pid: int) -> list[int]:
    """Return a process and all its descendants."""
    parents, found = meters.parents(), [pid]
    for member in found:
        found += [child for child, parent in parents.items() if parent == member]
    return found


def pss_mb(pids: list[int]) -> float:
    """Return the processes' proportional set size in MB, which counts shared pages only once."""
    return sum(map(meters.memory_bytes, pids)) / 1e6


def cpu_seconds(pids: list[int]) -> float:
    return sum(map(meters.cpu_seconds, pids))


def tcp_bytes() -> int:
    """Return the payload that this process's open TCP connections have carried, both ways."""
    return sum(sum(meters.tcp_bytes(each)) for each in machine.open_descriptors())
