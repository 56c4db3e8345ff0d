"""The POSIX back end: a portable version of each function in `linux`, for macOS and others.

`linux` documents the functions. The docstrings here give only the differences, which
docs/install.md lists for users.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import pickle
import select
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from envwire.system.memory.mapping import map_file
from envwire.system.processes.children import run_to_the_end

START_METHOD = "spawn"
NO_SIGPIPE = 0  # There is no such flag, but Python ignores SIGPIPE by default.

_PARENT_POLL_S = 0.25
_BOOT = (
    "import json, sys; sys.path[:] = json.loads(sys.argv.pop());"
    "from envwire.system.posix import _be_child; _be_child(*map(int, sys.argv[1:]))"
)


# Memory


def memory_file(name: str) -> int:
    with tempfile.TemporaryFile(prefix=name) as file:
        return os.dup(file.fileno())


def seal(descriptor: int) -> None:
    """Does nothing. Only the same user can send a worker memory, so the worker trusts its size."""


def is_sealed(descriptor: int) -> bool:
    return True


@contextlib.contextmanager
def path_to(content: bytes) -> Iterator[Path]:
    with tempfile.NamedTemporaryFile(buffering=0) as file:
        file.write(content)
        yield Path(file.name)


class _Zeros(mmap.mmap):
    """Shared memory that remembers its file, so that `start_child` can pass it on."""

    descriptor: int


def zeros_for_children(size: int) -> mmap.mmap:
    os.ftruncate(descriptor := memory_file("envwire-zeros"), size)
    return _mapped(descriptor)


def _mapped(descriptor: int) -> _Zeros:
    (memory := map_file(descriptor, _Zeros)).descriptor = descriptor
    return memory


def free_pages(descriptor: int, start: int, size: int) -> None:
    """Does nothing: POSIX cannot free part of a file. The file is on disk, and is freed whole."""


def copy_pages(start: int, stop: int) -> bool:
    return False  # Without `free_pages`, a copy would gain nothing.


def limit_memory(more_bytes: int) -> None:
    """Does nothing: no POSIX limit covers mapped memory."""


# Waiting


def new_wakeup_fd() -> int:
    """Return a FIFO. Unlike a pipe, it can be read and written through one descriptor."""
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(path := os.path.join(folder, "wakeup"))
        return os.open(path, os.O_RDWR | os.O_NONBLOCK)


class Waiter:
    def __init__(self) -> None:
        self._poll, self._wakeup_fds = select.poll(), set[int]()

    def poll(self, timeout_s: float, most: int = 0) -> list[tuple[int, int]]:
        events = self._poll.poll(None if timeout_s < 0 else timeout_s * 1000)
        for descriptor, _ in events:
            if descriptor in self._wakeup_fds:
                with contextlib.suppress(BlockingIOError):
                    os.read(descriptor, 4096)
        return events

    def watch(self, descriptor: int) -> None:
        self._poll.register(descriptor, select.POLLIN)

    def listen(self, wakeup_fd: int) -> None:
        os.set_blocking(wakeup_fd, False)
        self._wakeup_fds.add(wakeup_fd)
        self.watch(wakeup_fd)

    def close(self) -> None:
        """Does nothing: `select.poll` holds no descriptor."""


def widen_pipe(descriptor: int, size: int) -> None:
    """Does nothing: a pipe's size is fixed."""


# Cores


def allowed_cores() -> list[int]:
    return []


def pin_to(cores: Sequence[int]) -> None:
    """Does nothing: POSIX has no CPU affinity."""


def usable_cores(cgroups: Path | None = None) -> int:
    return os.cpu_count() or 1


@contextlib.contextmanager
def batch_threads(wanted: bool = True) -> Iterator[None]:
    yield


# Processes


def signal_at_parents_death(number: signal.Signals) -> None:
    """Poll from a thread. A process that is stopped, or never releases the GIL, gets no signal."""
    parent = os.getppid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_PARENT_POLL_S)
        os.kill(os.getpid(), number)

    threading.Thread(target=watch, name="envwire parent", daemon=True).start()


def adopt_orphans() -> None:
    """Does nothing: orphans always go to `init`."""


def children() -> list[int]:
    """Return none. No orphans are adopted, so the caller already knows all its children."""
    return []


def shared_memory_files() -> set[str]:
    """Return none: POSIX cannot list them."""
    return set()


def mapped_shared_memory(group: int | None = None) -> set[str]:
    return set()


def start_child(main: Callable[..., None], arguments: Sequence[Any], ours: Sequence[Any]) -> int:
    """Start a new interpreter, because macOS's libraries may crash after a fork without exec."""
    with tempfile.TemporaryFile(buffering=0) as file:
        (pickler := _Pickler(file)).dump((main, arguments))
        file.seek(0)
        paths = json.dumps([os.fspath(path) for path in sys.path])
        command = [sys.executable, "-P", "-c", _BOOT, str(os.getpid()), str(file.fileno()), paths]
        with contextlib.ExitStack() as cleanup:
            for descriptor in (file.fileno(), *pickler.descriptors):
                os.set_inheritable(descriptor, True)
                cleanup.callback(os.set_inheritable, descriptor, False)
            return os.posix_spawn(sys.executable, command, os.environ)


class _Pickler(pickle.Pickler):
    """Pickles sockets, pipes and shared memory by descriptor, and lists those for the child."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.descriptors: list[int] = []

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _Zeros):
            rebuild, descriptor = _mapped, value.descriptor
        elif isinstance(value, socket.socket | Connection):
            rebuild = _socket if isinstance(value, socket.socket) else Connection  # type: ignore[assignment]
            descriptor = value.fileno()
        else:
            return NotImplemented
        self.descriptors.append(descriptor)
        return _inherited, (rebuild, descriptor)


def _inherited(rebuild: Callable[[int], Any], descriptor: int) -> Any:
    os.set_inheritable(descriptor, False)
    return rebuild(descriptor)


def _socket(descriptor: int) -> socket.socket:
    blocking = os.get_blocking(descriptor)
    (rebuilt := socket.socket(fileno=descriptor)).setblocking(blocking)
    return rebuilt


def _be_child(parent: int, descriptor: int) -> None:
    """The entry point of `start_child`'s child. `descriptor` has the pickled arguments."""

    def child() -> None:
        signal_at_parents_death(signal.SIGKILL)
        with open(descriptor, "rb") as file:
            main, arguments = pickle.load(file)
        if os.getppid() == parent:
            main(*arguments)

    run_to_the_end(child)
