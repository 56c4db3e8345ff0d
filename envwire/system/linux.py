"""System calls that only Linux has. `posix` has a portable version of each function.

Python exposes some of these calls only if it was built against a recent C library, and conda's
Python is not. So we call the running C library through ctypes, with constants from Linux's headers.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import gc
import glob
import math
import mmap
import os
import resource
import select
import signal
import socket
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Pipe
from pathlib import Path
from typing import Any

from envwire.system import linux_meters
from envwire.system.processes.children import run_to_the_end

START_METHOD = "fork"  # For multiprocessing.
NO_SIGPIPE = socket.MSG_NOSIGNAL

_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_F_SEAL_SEAL, _F_SEAL_SHRINK, _F_SEAL_GROW = 1, 2, 4
_FALLOC_FL_KEEP_SIZE, _FALLOC_FL_PUNCH_HOLE = 1, 2
_LOCKABLE_BYTES = 64 << 10  # The lowest default of `ulimit -l`.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_ARMING_TIMEOUT_S = 60.0  # How long a new child may take to set its parent-death signal.
_libc = ctypes.CDLL(None, use_errno=True)


# Memory


def memory_file(name: str) -> int:
    """Return the descriptor of an empty memfd: a nameless file that is freed when last closed."""
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def seal(descriptor: int) -> None:
    """Fix a memfd's size for good. If it shrank, processes that have mapped it would get SIGBUS."""
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_GROW | _F_SEAL_SEAL)


def is_sealed(descriptor: int) -> bool:
    """Return whether a memfd is unable to shrink. Raises OSError for other kinds of file."""
    return bool(fcntl.fcntl(descriptor, _F_GET_SEALS) & _F_SEAL_SHRINK)


@contextlib.contextmanager
def path_to(content: bytes) -> Iterator[Path]:
    """Yield a temporary path at which this process can read `content`."""
    with open(memory_file("content"), "wb", buffering=0) as file:
        file.write(content)
        yield Path(f"/proc/self/fd/{file.fileno()}")


def zeros_for_children(size: int) -> mmap.mmap:
    """Return zeroed memory that is shared with a child when it is passed to `start_child`."""
    return mmap.mmap(-1, size)


def free_pages(descriptor: int, start: int, size: int) -> None:
    """Free a range of a memfd's memory. If that succeeds, the range reads as zeros."""
    mode = _FALLOC_FL_KEEP_SIZE | _FALLOC_FL_PUNCH_HOLE
    _libc.fallocate(descriptor, mode, ctypes.c_long(start), ctypes.c_long(size))


def copy_pages(start: int, stop: int) -> bool:
    """Give a private file mapping its own copy of these addresses. Return whether that worked.

    Locking a page triggers the kernel's copy-on-write, as a write would. Unlike copying the bytes
    ourselves, this cannot lose what another thread writes meanwhile. MADV_POPULATE_WRITE does the
    same, but needs Linux 5.14.
    """
    for address in range(start - start % mmap.PAGESIZE, stop, _LOCKABLE_BYTES):
        span = ctypes.c_void_p(address), ctypes.c_size_t(min(_LOCKABLE_BYTES, stop - address))
        failed = _libc.mlock2(*span, 0)  # Sanitizers make `mlock` succeed without any effect.
        _libc.munlock(*span)
        if failed:
            return False
    return True


def limit_memory(more_bytes: int) -> None:
    """Make allocations fail once this process's private memory has grown by `more_bytes`."""
    status = _words(Path("/proc/self/status"))
    limit = int(status[status.index("VmData:") + 1]) * 1024 + more_bytes
    soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard))


# Waiting


def new_wakeup_fd() -> int:
    """Return an eventfd. Writing a u64 to it wakes the Waiter that listens to it."""
    return _checked(_libc.eventfd(0, os.O_CLOEXEC | os.O_NONBLOCK))


class Waiter:
    """Waits for file descriptors to become readable.

    `poll(timeout_s)` returns `(descriptor, POLLIN)` for each one that is ready. A timeout of -1
    waits without limit.
    """

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self.poll: Callable[..., list[tuple[int, int]]] = self._epoll.poll

    def watch(self, descriptor: int) -> None:
        """Report this descriptor for as long as it is readable."""
        self._epoll.register(descriptor, select.EPOLLIN)

    def listen(self, wakeup_fd: int) -> None:
        """Report this wakeup fd once after each write to it. The caller need not read it."""
        self._epoll.register(wakeup_fd, select.EPOLLIN | select.EPOLLET)

    def close(self) -> None:
        self._epoll.close()


def widen_pipe(descriptor: int, size: int) -> None:
    """Enlarge a pipe's buffer to `size` bytes, if the system allows it."""
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETPIPE_SZ, size)


# Cores


def allowed_cores() -> list[int]:
    """Return the cores that `pin_to` accepts. The POSIX back end cannot pin, and returns none."""
    return sorted(os.sched_getaffinity(0))


def pin_to(cores: Sequence[int]) -> None:
    os.sched_setaffinity(0, cores)


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Count the cores that both the affinity mask and the cgroup quotas allow."""
    cores = len(allowed_cores())
    own = next((line[3:] for line in _words(Path("/proc/self/cgroup")) if line[:3] == "0::"), "/")
    quotas = [_words(cgroups / f"./{group}/cpu.max") for group in (own, *Path(own).parents)]
    quotas.append([w for n in ("quota", "period") for w in _words(cgroups / f"cpu/cpu.cfs_{n}_us")])
    for quota in quotas:
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(cores, 1)


@contextlib.contextmanager
def batch_threads(wanted: bool = True) -> Iterator[None]:
    """Run this thread under SCHED_BATCH within the block. Threads that it starts keep that policy.

    A batch thread that wakes up does not preempt the running one. When there are more workers than
    cores, the client can then send all its requests before any worker runs, which saves many
    context switches. With `wanted=False` this does nothing.
    """

    def become(policy: int) -> None:
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            os.sched_setscheduler(0, policy, os.sched_param(0))

    if wanted := wanted and os.sched_getscheduler(0) == os.SCHED_OTHER:
        become(os.SCHED_BATCH)
    try:
        yield
    finally:
        if wanted:
            become(os.SCHED_OTHER)


# Processes


def signal_at_parents_death(number: signal.Signals) -> None:
    """Have the kernel send us a signal when the thread that started us ends."""
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent dies."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def children() -> list[int]:
    """Return the pids of this process's children. This scans all processes, so it is slow."""
    return [pid for pid, parent in linux_meters.parents().items() if parent == os.getpid()]


def shared_memory_files() -> set[str]:
    """Return the paths of all POSIX shared memory objects."""
    return set(glob.glob("/dev/shm/*"))


def mapped_shared_memory(group: int | None = None) -> set[str]:
    """Return the paths of the POSIX shared memory objects that are mapped. This is slow.

    With `group`, count only that process group's writable mappings.
    """
    found: set[str] = set()
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if group is None or os.getpgid(int(path.name)) == group:
                lines = (path / "maps").read_text(errors="replace").splitlines()
                wanted = (line for line in lines if group is None or " rw-s " in line)
                found.update(line.split(maxsplit=5)[-1] for line in wanted)
    return found & shared_memory_files()


def start_child(main: Callable[..., None], arguments: Sequence[Any], ours: Sequence[Any]) -> int:
    """Fork a child that runs `main(*arguments)`, and return its pid.

    The kernel kills the child when this process dies, even if the child is stopped. The child
    inherits the sockets and pipes in `arguments`. `ours` lists the parent's own ends, which the
    child closes.
    """
    parent = os.getpid()
    armed, arming = Pipe(duplex=False)

    def child() -> None:
        signal_at_parents_death(signal.SIGKILL)
        for end in (armed, arming, *ours):
            end.close()
        if os.getppid() == parent:
            main(*arguments)

    gc.freeze()  # Stops each child's garbage collector from touching, and so copying, shared pages.
    with armed:
        with arming:
            if not (pid := os.fork()):
                run_to_the_end(child)
        # Wait until the child closes the pipe, which shows that its parent-death signal is set. A
        # child that was stopped before that point would outlive us, so it is killed.
        if not armed.poll(_ARMING_TIMEOUT_S):
            os.kill(pid, signal.SIGKILL)
    return pid


def _checked(descriptor: int) -> int:
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
