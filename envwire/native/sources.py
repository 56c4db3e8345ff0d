"""Hashes the source files that generated code depends on, as a part of its cache key.

An edit to any of these files thus causes a recompile, with no version number to maintain.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import re
from pathlib import Path

# Captures the subpackage that an import statement names. The keyword, "from" or "import", is
# checked by a lookbehind, because a pattern that starts with a literal is much faster.
_IMPORT = re.compile(rb"envwire(?<=(?:from|port) envwire)(?:\.| import )(\w+)")


def fingerprint(module: str) -> bytes:
    """Return a digest of every file that can affect the code that `module` generates.

    Call this at the module's import time, as `fingerprint(__name__)`. Later, an upgrade may have
    replaced the files on disk while the old generator is still the one in memory.
    """
    digests = (_read(package)[0] for package in sorted(packages_reached(module)))
    return hashlib.sha256(b"".join(digests)).digest()


def packages_reached(module: str) -> set[str]:
    """Return the subpackage that holds `module`, and all that it imports, directly or not."""
    reached: set[str] = set()
    pending = {module.split(".")[1]}
    while pending:
        reached.add(package := pending.pop())
        pending |= _read(package)[1] - reached
    return reached


@functools.cache
def _read(package: str) -> tuple[bytes, frozenset[str]]:
    """Return a digest of a subpackage's files, data included, and the subpackages they import."""
    spec = importlib.util.find_spec(f"envwire.{package}")
    digest, imports = hashlib.sha256(), set()
    for folder in map(Path, (spec and spec.submodule_search_locations) or ()):
        for path in _files(folder):
            content = path.read_bytes()
            digest.update(f"{path.name} {len(content)} ".encode() + content)
            imports.update(_IMPORT.findall(content))
    return digest.digest(), frozenset(name.decode() for name in imports)


def _files(folder: Path) -> list[Path]:
    """List the files under a folder in a fixed order, without bytecode and hidden files."""
    kept = sorted(p for p in folder.iterdir() if not p.name.startswith((".", "__pycache__")))
    return [file for path in kept for file in (_files(path) if path.is_dir() else [path])]
