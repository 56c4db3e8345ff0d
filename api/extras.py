"""Names a missing extra, and how to install it."""

from __future__ import annotations

import importlib.util

from envwire.protocol.errors import Error


def require(extra: str, purpose: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise Error(
                f"{purpose} needs {module}, which is not installed: pip install 'envwire[{extra}]'"
            )
