"""Whether to compile at all. Unlike its neighbours, this module does not import llvmlite."""

from __future__ import annotations

import os


def may_compile() -> bool:
    return os.environ.get("ENVWIRE_NO_COMPILE", "") in ("", "0")
