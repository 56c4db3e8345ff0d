"""Decides whether this process can run machine code. Importing this does not import llvmlite.

Importing a compiled module loads llvmlite and may compile, so callers import one inside a
function, after `fallback_reason()` has returned None. They fall back to numpy, ZeroMQ or ALE only
for the reasons given here. An exception from a code generator is a bug, and is never caught.
"""

# mypy: disable-error-code="import-untyped"

from __future__ import annotations

import functools
import importlib
import os

SWITCHED_OFF = "ENVWIRE_NO_COMPILE is set"


def is_set(variable: str) -> bool:
    """Return whether an environment variable is switched on: present, and not empty or "0"."""
    return os.environ.get(variable, "") not in ("", "0")


def fallback_reason() -> str | None:
    """Return why this process cannot run machine code, or None if it can."""
    if is_set("ENVWIRE_NO_COMPILE"):
        return SWITCHED_OFF
    if (cause := _llvmlite_import_error()) is not None:
        return f"llvmlite cannot be loaded ({cause})"
    import llvmlite.binding as llvm

    try:  # Not cached: a process can give up executable memory at any time.
        llvm.check_jit_execution()
    except OSError as error:
        return (
            f"the system refuses executable memory ({os.strerror(error.errno or 0)}), as under "
            "SELinux or systemd's MemoryDenyWriteExecute"
        )
    return None


@functools.cache  # Python does not cache a failed import, and retrying one is slow.
def _llvmlite_import_error() -> str | None:
    try:
        importlib.import_module("llvmlite.binding")
    except (ImportError, OSError) as error:  # OSError: its shared library does not load.
        return " ".join(str(error).split())
    return None
