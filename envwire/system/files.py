"""Atomic file writes, and closing file descriptors together with their owner.

A reader of an atomically written file finds either the old content or all of the new content, even
if the writer crashed.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from envwire.protocol import checks
from envwire.protocol.errors import UsageError


def check_writable(path: str | os.PathLike[str]) -> Path:
    """Return the path, or raise UsageError if it is clear already that writing it would fail."""
    target = checks.path("The file", path)
    if target.is_dir() or not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
        raise UsageError(
            f"Cannot write {os.fspath(path)!r}. Choose a file in a folder that exists and is "
            "writable."
        )
    return target


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Like `replace_file`, for a path that a user chose: a failure raises UsageError."""
    with writing_atomically(path) as file:
        file.write(data)


@contextlib.contextmanager
def writing_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Like `write_atomically`, for content that is written bit by bit."""
    try:
        with _replacing(checks.path("The file", path)) as file:
            yield file
    except OSError as error:
        raise UsageError(
            f"Cannot write {os.fspath(path)!r}: {error.strerror}. Choose a file in a folder that "
            "exists, is writable and has room."
        ) from None


def replace_file(path: Path, data: bytes) -> None:
    """Write the whole file, or raise OSError and leave the old one."""
    with _replacing(path) as file:
        file.write(data)


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    target = Path(os.path.realpath(path))  # Replace a symlink's target, not the link.
    partial = target.parent / f".envwire-{secrets.token_hex(8)}.partial"
    try:
        if target.exists() and not target.is_file():
            raise OSError(0, "it is not a regular file")
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def closer(owner: object, *descriptors: int) -> Callable[[], object]:
    """Return a function that closes these descriptors, at most once.

    They are also closed when `owner` is garbage collected.
    """
    close = weakref.finalize(owner, _close, descriptors)
    close.atexit = False  # A pool that closes at exit still needs them.
    return close


def _close(descriptors: tuple[int, ...]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
