"""The portable version of `linux_meters`.

It measures processes with `ps`. Measurements that POSIX does not offer are zero or empty.
"""

from __future__ import annotations

import functools
import platform
import subprocess


def parents() -> dict[int, int]:
    numbers = [*map(int, _ps("-A", "-o", "pid=", "-o", "ppid="))]
    return dict(zip(numbers[::2], numbers[1::2], strict=True))


def memory_bytes(pid: int) -> int:
    """Return the resident set size, which counts a shared page in full for each of its users."""
    return 1024 * sum(map(int, _ps("-o", "rss=", "-p", str(pid))))


def cpu_seconds(pid: int) -> float:
    days, _, clock = "".join(_ps("-o", "time=", "-p", str(pid))).rpartition("-")
    seconds = functools.reduce(
        lambda so_far, part: 60 * so_far + float(part or 0), clock.split(":"), 0.0
    )
    return 86_400 * int(days or 0) + seconds


def tcp_bytes(descriptor: int) -> tuple[int, int]:
    return 0, 0


def writable_mappings(path: str) -> list[range]:
    return []


def processor_name() -> str:
    return platform.processor() or platform.machine()


def core_ticks(cores: list[int]) -> tuple[int, int]:
    return 0, 0


def _ps(*arguments: str) -> list[str]:
    return subprocess.run(["ps", *arguments], capture_output=True, text=True).stdout.split()
