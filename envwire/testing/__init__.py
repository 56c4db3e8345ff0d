"""Daemons, workers and protocol compliance suites for your own tests. See docs/testing.md.

`processes` starts the daemons and workers. `compliance` and `console_compliance` hold the suites,
which talk to a worker through `probe`.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from envwire.testing.processes import Daemon, server_process, worker_process, worker_thread

if TYPE_CHECKING:
    from envwire.testing.compliance import WorkerCompliance
    from envwire.testing.console_compliance import ConsoleCompliance

__all__ = [
    "ConsoleCompliance",
    "Daemon",
    "WorkerCompliance",
    "server_process",
    "worker_process",
    "worker_thread",
]

# Only the suites need pytest, so they load on first use.
_SUITES = {"WorkerCompliance": "compliance", "ConsoleCompliance": "console_compliance"}


def __getattr__(name: str) -> Any:
    if name not in _SUITES:
        raise AttributeError(f"module 'envwire.testing' has no attribute {name!r}")
    try:
        import pytest
    except ImportError:
        raise ImportError(f"{name} needs pytest. Install it with: pip install pytest") from None
    pytest.register_assert_rewrite(*(f"{__name__}.{each}" for each in ("probe", *_SUITES.values())))
    return getattr(importlib.import_module(f"{__name__}.{_SUITES[name]}"), name)
