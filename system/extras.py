"""Names a missing extra, and how to install it."""

from __future__ import annotations

import importlib.util

from envwire.protocol.errors import Error


class MissingExtraError(Error, ImportError):
    """An optional package is not installed."""


def require(extra: str, purpose: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingExtraError(
                f"{purpose} needs {module}, which is not installed: pip install 'envwire[{extra}]'"
            )
