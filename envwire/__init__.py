"""An environment server for reinforcement learning. Start with `envwire.make`.

The public names are those in `__all__`, `envwire.compat`, `envwire.ray` and `envwire.testing`. They
load on first use, so that the command line starts quickly and a server imports no client.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from envwire import moved
from envwire.protocol.errors import (
    ConnectError,
    Error,
    ErrorCode,
    FaultWarning,
    ProtocolError,
    SnapshotError,
    UsageError,
    WorkerError,
)

if TYPE_CHECKING:
    from envwire.atari.games.suites import BASELINES, SUITES
    from envwire.client.multi_agent.lineup import Lineup
    from envwire.client.multi_agent.pool import MultiAgentPool
    from envwire.client.multi_agent.results import AgentBatch, AgentRollout, Game, Swap
    from envwire.client.pool import Pool
    from envwire.client.state.layout import Buffers, Layout
    from envwire.client.state.snapshot import Snapshot
    from envwire.collecting import attach_batches, open_batches, serve_batches
    from envwire.compat.gymnasium import make_env
    from envwire.evaluation import Evaluation, evaluate
    from envwire.factory import make
    from envwire.multi_agent import make_multi_agent, parallel_env
    from envwire.recording.episodes import Episode, EpisodeSummary
    from envwire.recording.reader import Recording, open_recording
    from envwire.replay_buffer.buffer import ReplayBuffer, Sample
    from envwire.trainer.batches.consumer import Batch, BatchData, Batches
    from envwire.trainer.evaluation.suite import SuiteEvaluation
    from envwire.workers.backends.base import CloneableEnv

__all__ = [
    "BASELINES",
    "SUITES",
    "AgentBatch",
    "AgentRollout",
    "Batch",
    "BatchData",
    "Batches",
    "Buffers",
    "CloneableEnv",
    "ConnectError",
    "Episode",
    "EpisodeSummary",
    "Error",
    "ErrorCode",
    "Evaluation",
    "FaultWarning",
    "Game",
    "Layout",
    "Lineup",
    "MultiAgentPool",
    "Pool",
    "ProtocolError",
    "Recording",
    "ReplayBuffer",
    "Sample",
    "Snapshot",
    "SnapshotError",
    "SuiteEvaluation",
    "Swap",
    "UsageError",
    "WorkerError",
    "attach_batches",
    "evaluate",
    "make",
    "make_env",
    "make_multi_agent",
    "open_batches",
    "open_recording",
    "parallel_env",
    "serve_batches",
]

# The public names that are imported on first use, by the module that defines them.
_LAZY = {
    "atari.games.suites": ["BASELINES", "SUITES"],
    "client.multi_agent.lineup": ["Lineup"],
    "client.multi_agent.pool": ["MultiAgentPool"],
    "client.multi_agent.results": ["AgentBatch", "AgentRollout", "Game", "Swap"],
    "client.pool": ["Pool"],
    "client.state.layout": ["Buffers", "Layout"],
    "client.state.snapshot": ["Snapshot"],
    "collecting": ["attach_batches", "open_batches", "serve_batches"],
    "compat.gymnasium": ["make_env"],
    "evaluation": ["Evaluation", "evaluate"],
    "factory": ["make"],
    "multi_agent": ["make_multi_agent", "parallel_env"],
    "recording.episodes": ["Episode", "EpisodeSummary"],
    "recording.reader": ["Recording", "open_recording"],
    "replay_buffer.buffer": ["ReplayBuffer", "Sample"],
    "trainer.batches.consumer": ["Batch", "BatchData", "Batches"],
    "trainer.evaluation.suite": ["SuiteEvaluation"],
    "workers.backends.base": ["CloneableEnv"],
}

if sys.platform == "win32":
    raise ImportError(
        "envwire runs on Linux and macOS. On Windows, install it in WSL 2 (`wsl --install`)."
    )

moved.install()


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("envwire.system.machine").version_of()
    if name == "ray":
        return importlib.import_module("envwire.ray")
    for module, names in _LAZY.items():
        if name in names:
            return getattr(importlib.import_module(f"envwire.{module}"), name)
    raise AttributeError(f"module 'envwire' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
