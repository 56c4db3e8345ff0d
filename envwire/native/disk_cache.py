"""A cache of compiled code on disk, in $XDG_CACHE_HOME/envwire or ~/.cache/envwire.

Each file holds a SHA-256 digest followed by the content. A missing, damaged or unwritable cache
is never an error: the code is then compiled again.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_LOCK_TIMEOUT_S = 30.0  # The process that holds the lock may have been suspended.
_MAX_UNUSED_S = 30 * 24 * 3600


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """Return the content stored under `name`. On a miss, call `make` and store its result."""
    if (folder := cache_folder()) is None:
        return make()
    if (content := _read(folder / name)) is None:
        _prune(folder)
        with _locked(folder / f"{name}.lock"):
            if (content := _read(folder / name)) is None:
                _write(folder / name, content := make())
    return content


def stored(name: str) -> bytes | None:
    """Return the content stored under `name`, or None."""
    folder = cache_folder()
    return None if folder is None else _read(folder / name)


def cache_folder() -> Path | None:
    """Create and return the cache folder, or return None if there is no safe one.

    We execute what the folder holds, so it must belong to this user and be writable by no other.
    """
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "envwire"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        found = folder.stat()
    except (OSError, RuntimeError):  # RuntimeError: the user has no home folder.
        return None
    return folder if found.st_uid == os.getuid() and not found.st_mode & 0o022 else None


def _read(path: Path) -> bytes | None:
    """Return a file's content, or None if the file is missing or does not match its digest."""
    try:
        data = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Marks the file as used, for `_prune`.
    return data[32:] if hashlib.sha256(data[32:]).digest() == data[:32] else None


def _write(path: Path, content: bytes) -> None:
    """Write a file atomically, ignoring errors."""
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=path.parent) as file:
        file.write(hashlib.sha256(content).digest() + content)
        file.flush()
        os.replace(file.name, path)


def _prune(folder: Path) -> None:
    """Delete the files that have gone unused for 30 days: old code, stale locks, temporary files.

    We go by age alone, because other installations and hosts may share the folder.
    """
    oldest = time.time() - _MAX_UNUSED_S
    for path in folder.glob("*"):
        with contextlib.suppress(OSError):
            if path.lstat().st_mtime < oldest:
                path.unlink()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Hold a file lock, so that of many processes that start together only one compiles.

    The lock only saves work, so a process that cannot get it goes on without it.
    """
    import filelock  # Imported late: it takes 25 ms, and a warm cache needs no lock.

    with contextlib.ExitStack() as stack:
        # NotImplementedError: the file system has no locks. A timeout is an OSError.
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(filelock.FileLock(path, timeout=_LOCK_TIMEOUT_S, mode=0o600))
        yield
    with contextlib.suppress(OSError):  # A process still waiting for the lock will find the result.
        path.unlink()
