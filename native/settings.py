"""Whether compiled code can be had. Unlike its neighbours, this module does not import llvmlite."""

from __future__ import annotations

import functools
import importlib
import logging
import os
from typing import Any

log = logging.getLogger("envwire")


def may_compile() -> bool:
    return os.environ.get("ENVWIRE_NO_COMPILE", "") in ("", "0")


def compiled_module(name: str, otherwise: str) -> Any:
    """Return a module that loads generated code, or None. `otherwise` warns of what follows."""
    return _imported(name, otherwise) if may_compile() else None


@functools.cache  # Python repeats a failed import in full.
def _imported(name: str, otherwise: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception as error:  # llvmlite may be missing, too new, or forbidden to map code.
        log.warning("%s, which is slower: llvmlite failed with %r.", otherwise, error)
        return None
