"""Keeps users' pickles loading after a public class has moved to another module.

A pickle names each class by the module that held it at the time. An import hook resolves those old
module names to the current modules.
"""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Sequence
from types import ModuleType

# Maps a module's name in a past release to its current name. None marks an old parent package,
# which is imported as an empty package.
# This table is a stored format: add to it when a public class moves, and never remove an entry. A
# module that maps to itself still exists, and must keep exporting the names listed beside it.
MOVED: dict[str, str | None] = {
    "envwire.client.adapters": None,
    "envwire.client.adapters.sb3": "envwire.compat.adapters.sb3",
    "envwire.client.layout": "envwire.client.state.layout",
    "envwire.client.seats": None,
    "envwire.client.seats.lineup": "envwire.client.multi_agent.lineup",
    "envwire.client.seats.pool": "envwire.client.multi_agent.pool",
    "envwire.client.seats.results": "envwire.client.multi_agent.results",
    "envwire.client.snapshot": "envwire.client.state.snapshot",
    "envwire.collecting": "envwire.collecting",  # attach_batches, open_batches, serve_batches
    "envwire.evaluation": "envwire.evaluation",  # Evaluation, evaluate
    "envwire.trainer.batches": "envwire.trainer.batches",  # Batch, BatchData, Batches
    "envwire.workers.backend": "envwire.workers.backends.base",
}


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports a name in `MOVED` as its current module, or as an empty package."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if MOVED.get(name, name) == name:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=MOVED[name] is None)

    def exec_module(self, module: ModuleType) -> None:
        if home := MOVED[module.__name__]:
            sys.modules[module.__name__] = importlib.import_module(home)


def install() -> None:
    sys.meta_path.append(_Importer())
