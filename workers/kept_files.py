"""Backs up an env's files, so that creating a replacement env does not erase them.

A constructor that opens its log with mode "w", as Stable-Baselines3's Monitor does, would erase
what the previous env had logged.
"""

from __future__ import annotations

import contextlib
import filecmp
import functools
import itertools
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# For each active `keeping_files` block: the path of each backup, by the path of its original.
_copies: list[dict[Path, Path]] = []


@contextlib.contextmanager
def keeping_files() -> Iterator[None]:
    """Within this block, copy a file to `before-restart-N.NAME` before `open` truncates it."""
    _install_hook()
    copies: dict[Path, Path] = {}
    _copies.append(copies)
    try:
        yield
    finally:
        _copies.pop()
        for original, copy in copies.items():
            with contextlib.suppress(OSError):
                if filecmp.cmp(original, copy, shallow=False):  # Rewritten with the same content.
                    copy.unlink()


@functools.cache  # Install it only once: an audit hook cannot be removed.
def _install_hook() -> None:
    sys.addaudithook(_before_open)


def _before_open(event: str, arguments: tuple[Any, ...]) -> None:
    if not (_copies and event == "open" and arguments[2] & os.O_TRUNC):
        return
    if isinstance(arguments[0], int):
        return
    path = Path(os.fsdecode(arguments[0])).absolute()
    if path in _copies[-1] or not (path.is_file() and path.stat().st_size):
        return
    names = (path.with_name(f"before-restart-{n}.{path.name}") for n in itertools.count(1))
    _copies[-1][path] = copy = next(name for name in names if not name.exists())
    shutil.copy2(path, copy)
