"""This user's private folder, for socket files and small temporary files."""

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
    for base in _bases():
        if os.path.isabs(base) and len(os.fsencode(base)) <= _MAX_BASE_BYTES:
            folder = Path(base, f"envwire-{os.getuid()}")
            with contextlib.suppress(OSError):
                folder.mkdir(mode=0o700, exist_ok=True)
                found = folder.lstat()
                is_private = (found.st_uid, found.st_mode & ~stat.S_ISGID) == (os.getuid(), 0o40700)
                if is_private and os.access(folder, os.W_OK):  # Its disk may have become read-only.
                    return folder
    raise ConnectError(
        "Found no writable folder for sockets in XDG_RUNTIME_DIR, TMPDIR or /tmp. Set "
        f"XDG_RUNTIME_DIR to a folder that you own, with a path of at most {_MAX_BASE_BYTES} bytes."
    )


def _bases() -> Iterator[str]:
    yield os.environ.get("XDG_RUNTIME_DIR", "")
    with contextlib.suppress(FileNotFoundError):  # No temporary folder is writable.
        yield tempfile.gettempdir()
    yield "/tmp"


def default_address() -> Address:
    """Return where `envwire serve` listens without --bind."""
    return Address(path=str(user_folder() / "daemon"))


@contextlib.contextmanager
def socket_folder() -> Iterator[Path]:
    """Yield a new folder for one server's sockets, and remove it afterwards.

    A server holds a lock on its folder. Unlocked folders were left by dead servers, and are removed
    here too.
    """
    root = user_folder()
    with _locked(root, 0):  # Stops others from removing our folder before we have locked it.
        for stale in root.glob("run-*"):
            with contextlib.suppress(OSError), _locked(stale, fcntl.LOCK_NB):
                shutil.rmtree(stale)
        try:
            folder = Path(tempfile.mkdtemp(prefix="run-", dir=root))
        except OSError as error:
            raise ConnectError(
                f"Cannot make a folder for sockets in {root}: {error.strerror}. Make room there, "
                "or set XDG_RUNTIME_DIR to another folder."
            ) from None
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
