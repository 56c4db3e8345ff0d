"""Keeps compiled code between runs. Whatever goes wrong with it costs only time."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_PATIENCE_S = 30.0  # For another process that is compiling, and may have been stopped.


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """Return what `make` has returned under this name, or call it."""
    if (folder := cache_folder()) is None:
        return make()
    if (content := _read(folder / name)) is None:
        with _in_turn(folder / f"{name}.lock"):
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
    return stored[32:] if hashlib.sha256(stored[32:]).digest() == stored[:32] else None


def _write(path: Path, content: bytes) -> None:
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=path.parent) as file:
        file.write(hashlib.sha256(content).digest() + content)
        file.flush()
        os.replace(file.name, path)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


@contextlib.contextmanager
def _in_turn(path: Path) -> Iterator[None]:
    """Let one of many workers that start together compile for all."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.callback(os.close, lock := os.open(path, os.O_RDONLY | os.O_CREAT, 0o600))
            give_up = time.monotonic() + _PATIENCE_S
            while time.monotonic() < give_up:
                with contextlib.suppress(BlockingIOError):
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # A fork may hold a copy.
                    stack.callback(_remove, path)
                    break
                time.sleep(0.05)
        yield
