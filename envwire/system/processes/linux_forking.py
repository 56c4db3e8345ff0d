"""Checks whether a fork would be a complete and independent copy of this process, and makes one.

A fork lacks its parent's threads and children, and shares its open files and shared memory. This
module finds those through Linux's /proc.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import random
import socket
import stat
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from envwire.protocol.addresses import Address
from envwire.system import machine

_OWN_MEMORY = "/memfd:envwire"
_STATELESS_DEVICES = ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom", "/dev/tty")
_EVENT_TARGETS = ("anon_inode:[eventfd]", "anon_inode:[eventpoll]")  # Used by ZeroMQ and mailboxes.
_OOM_SCORE = Path("/proc/self/oom_score_adj")


@dataclass(frozen=True, slots=True)
class Resources:
    descriptors: set[tuple[int, str]]  # (file descriptor, its link target in /proc)
    shared_memory: set[str]


def resources() -> Resources:
    return Resources(set(_descriptors()), set(_shared_memory()))


def obstacle(inherited: Resources, address: Address) -> str | None:
    """Describe the first thing that makes a fork unsafe, or return None.

    That is any thread, child, connection, device or shared memory that is not envwire's own.

    Args:
        inherited: What was open before any env was imported.
        address: Where this process listens. Connections to this address are envwire's own.
    """
    if thread := next(_foreign_threads(), None):
        return f"a thread ({thread})"
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_PGID, os.getpgrp(), os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return "a child process"
    for descriptor, target in _descriptors():
        is_known = (descriptor, target) in inherited.descriptors
        if is_known or target.startswith((_OWN_MEMORY, *_STATELESS_DEVICES)):
            continue
        if not (_is_connection(descriptor, target, address) or _is_one_way_file(descriptor)):
            return f"{target} open"
    for mapping in _shared_memory():
        if mapping not in inherited.shared_memory and _OWN_MEMORY not in mapping:
            return f"shared memory ({mapping.split(maxsplit=5)[-1]})"
    return None


def fork() -> int:
    """Like `os.fork`, but keep the state of `random`, which Python would reseed in the child."""
    state = random.getstate()
    if not (pid := os.fork()):
        random.setstate(state)
    return pid


def close_connections(inherited: Resources, address: Address) -> None:
    """In a fork: close ZeroMQ's descriptors, or the client would not notice the worker's death."""
    for descriptor, target in _descriptors():
        is_inherited = target in _EVENT_TARGETS and (descriptor, target) in inherited.descriptors
        if not is_inherited and _is_connection(descriptor, target, address):
            os.close(descriptor)


def read_positions(inherited: Resources) -> dict[int, int]:
    """Return how far each input file has been read. A fork shares that position with us."""
    positions = {}
    for descriptor, target in set(_descriptors()) - inherited.descriptors:
        with contextlib.suppress(OSError):
            is_input = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_input and not target.startswith("/dev/"):
                positions[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


def set_positions(positions: dict[int, int]) -> None:
    for descriptor, position in positions.items():
        os.lseek(descriptor, position, os.SEEK_SET)


@contextlib.contextmanager
def first_to_be_killed() -> Iterator[None]:
    """Within this block, the kernel kills this process first if memory runs out."""
    before = _OOM_SCORE.read_text()
    with contextlib.suppress(OSError):  # A sandbox may forbid it.
        _OOM_SCORE.write_text("1000")
    yield
    with contextlib.suppress(OSError):
        _OOM_SCORE.write_text(before)


def _descriptors() -> Iterator[tuple[int, str]]:
    for descriptor in machine.open_descriptors():
        with contextlib.suppress(OSError):  # It has been closed since.
            yield descriptor, os.readlink(f"/proc/self/fd/{descriptor}")


def _shared_memory() -> list[str]:
    with open("/proc/self/maps", errors="replace") as mappings:
        return [line.strip() for line in mappings if " rw-s " in line]


def _foreign_threads() -> Iterator[str]:
    python = {thread.native_id: thread for thread in threading.enumerate()}
    for number in {*map(int, os.listdir("/proc/self/task"))} - {threading.get_native_id()}:
        if (thread := python.get(number)) is not None:
            is_ours = thread.name.startswith("envwire") or type(thread).__module__.startswith("zmq")
            if not is_ours:
                yield thread.name
            continue
        with contextlib.suppress(OSError):  # It has ended since.
            if "ZMQbg" not in (name := Path(f"/proc/self/task/{number}/comm").read_text()):
                yield name.strip()


def _is_connection(descriptor: int, target: str, address: Address) -> bool:
    if not target.startswith("socket:"):
        return target in _EVENT_TARGETS
    try:
        with socket.socket(fileno=os.dup(descriptor)) as copy:
            name = copy.getsockname()
    except OSError:  # It has been closed since.
        return False
    if address.path:
        return name in (address.path, address.side_path)
    return isinstance(name, tuple) and name[1] == address.port


def _is_one_way_file(descriptor: int) -> bool:
    """Say whether the descriptor is a file opened only to read, only to write, or to append."""
    try:
        mode, flags = os.fstat(descriptor).st_mode, fcntl.fcntl(descriptor, fcntl.F_GETFL)
    except OSError:  # It has been closed since.
        return True
    is_file = stat.S_ISREG(mode) or stat.S_ISDIR(mode)
    return is_file and bool(flags & os.O_ACCMODE != os.O_RDWR or flags & os.O_APPEND)
