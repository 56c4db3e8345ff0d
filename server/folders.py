"""The private folder that holds a server's socket files."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from envwire.protocol.addresses import Address
from envwire.protocol.errors import ConnectError

_MAX_BASE_BYTES = 60  # Leaves room for our names within a unix socket's path.


def user_folder() -> Path:
    """Return a folder that only this user can enter, making it if needed."""
    bases = (os.environ.get("XDG_RUNTIME_DIR", ""), tempfile.gettempdir(), "/tmp")
    for base in bases:
        if os.path.isabs(base) and len(os.fsencode(base)) <= _MAX_BASE_BYTES:
            folder = Path(base, f"envwire-{os.getuid()}")
            with contextlib.suppress(OSError):
                folder.mkdir(mode=0o700, exist_ok=True)
                found = folder.lstat()
                if (found.st_uid, found.st_mode & ~stat.S_ISGID) == (os.getuid(), 0o40700):
                    return folder
    raise ConnectError(
        "Found no private folder for sockets. Set XDG_RUNTIME_DIR to a short path that you own."
    )


def default_address() -> Address:
    return Address(path=str(user_folder() / "daemon"))


@contextlib.contextmanager
def socket_folder() -> Iterator[Path]:
    """Make a folder for one server, and remove those that dead servers left.

    A folder is live for as long as some process holds its lock.
    """
    root = user_folder()
    with _locked(root, 0):  # Nobody may sweep between our mkdtemp and our lock.
        for stale in root.glob("run-*"):
            with contextlib.suppress(OSError), _locked(stale, fcntl.LOCK_NB):
                shutil.rmtree(stale)
        folder = Path(tempfile.mkdtemp(prefix="run-", dir=root))
        held = contextlib.ExitStack()
        held.enter_context(_locked(folder, 0))
    with held:
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _locked(folder: Path, flags: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
        yield
    finally:
        os.close(descriptor)
