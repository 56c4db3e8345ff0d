"""Decides whether this process can run machine code. Importing it does not import llvmlite.

Callers fall back to numpy, ZeroMQ or ALE only for a reason that `fallback_reason` gives. An
exception from our own code generators is a bug, and is raised.
"""

# mypy: disable-error-code="import-untyped"

from __future__ import annotations

import functools
import importlib
import os

SWITCHED_OFF = "ENVWIRE_NO_COMPILE is set"


def fallback_reason() -> str | None:
    """Return why this process cannot run machine code, or None if it can."""
    if os.environ.get("ENVWIRE_NO_COMPILE", "") not in ("", "0"):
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


@functools.cache  # Python repeats a failed import in full.
def _llvmlite_import_error() -> str | None:
    try:
        importlib.import_module("llvmlite.binding")
    except (ImportError, OSError) as error:  # OSError: its shared library does not load.
        return " ".join(str(error).split())
    return None
