"""Keeps compiled code between runs. Whatever goes wrong with it costs only time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_PATIENCE_S = 30.0  # For another process that is compiling, and may have been stopped.
_MAX_UNUSED_S = 30 * 24 * 3600


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """Return what `make` has returned under this name, or call it."""
    if (folder := cache_folder()) is None:
        return make()
    if (content := _read(folder / name)) is None:
        _prune(folder)
        with _locked(folder / f"{name}.lock"):
            if (content := _read(folder / name)) is None:
                _write(folder / name, content := make())
    return content


def stored(name: str) -> bytes | None:
    folder = cache_folder()
    return None if folder is None else _read(folder / name)


def cache_folder() -> Path | None:
    """Return the folder, if it can be made and is ours alone: we run what is in it."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "envwire"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        found = folder.stat()
    except (OSError, RuntimeError):  # RuntimeError: there is no home.
        return None
    return folder if found.st_uid == os.getuid() and not found.st_mode & 0o022 else None


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Marks the file as used, for `_prune`.
    return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else None


def _write(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=path.parent) as file:
        file.write(hashlib.sha256(content).digest() + content)
        file.flush()
        os.replace(file.name, path)


def _prune(folder: Path) -> None:
    """Delete old versions' code, and the locks and temporary files of killed processes.

    Only age tells what is stale, because other installs and hosts may share the folder.
    """
    oldest = time.time() - _MAX_UNUSED_S
    for path in folder.glob("*"):
        with contextlib.suppress(OSError):
            if path.lstat().st_mtime < oldest:
                path.unlink()


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Let one of many processes that start together compile for all.

    The lock only saves work, so a process that cannot get it goes on without it.
    """
    import filelock  # Takes 25 ms, which a start with a warm cache need not pay.

    with contextlib.ExitStack() as stack:
        # NotImplementedError: the file system has no locks. A timeout is an OSError.
        with contextlib.suppress(OSError, NotImplementedError):
            stack.enter_context(filelock.FileLock(path, timeout=_PATIENCE_S, mode=0o600))
        yield
    with contextlib.suppress(OSError):  # Whoever still waits for the lock will find the code.
        path.unlink()
