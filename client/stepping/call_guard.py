"""The frame around each call of a pool: may it start, was it cut short, and what went wrong."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from typing import Any

import numpy as np

from envwire.client.state import selection
from envwire.client.state.env_state import EnvState
from envwire.client.state.selection import Selection
from envwire.client.stepping.engine import Build, Engine
from envwire.client.stepping.episodes import Episodes, PendingFaults
from envwire.client.transport import faults
from envwire.client.transport.faults import Fault
from envwire.protocol.errors import FaultWarning, NeedsResetError, UsageError, printable

log = logging.getLogger("envwire.client")


class CallGuard:
    """A call that was opened and never closed was interrupted, and the next one cleans up.

    That needs no handler, so it holds wherever a Ctrl-C lands.
    """

    def __init__(self, engine: Engine, state: EnvState, episodes: Episodes) -> None:
        self._engine, self._state, self._episodes = engine, state, episodes
        self._changing: list[int] | None = None
        self._pid = os.getpid()
        self.closed = False
        self.faults = 0

    def check_usable(self) -> None:
        if self.closed:
            raise UsageError("This pool is closed. Make a new one with envwire.make().")
        if self._pid != os.getpid():
            raise UsageError(
                "This pool belongs to the process that made it. Make one after the fork."
            )
        if self._changing is not None:
            episodes = self._episodes
            episodes.abandon(sorted({*self._changing, *np.flatnonzero(episodes.doing).tolist()}))
            episodes.pending_faults = PendingFaults()
            self._engine.heal()
            self._changing = None

    def check_idle(self, chosen: Selection, started: bool) -> None:
        if np.count_nonzero(doing := self._episodes.doing[chosen.at]):
            raise UsageError(f"Env {chosen.ascending[doing != 0][0]} is stepping. recv() it first.")
        phase = self._state.phase[chosen.at]
        if started and np.count_nonzero(phase) < len(phase):
            named = faults.name_envs(chosen.ascending[phase == 0].tolist(), self._engine.names)
            raise NeedsResetError(
                f"{named}: no episode is under way. Call reset() or reset_indices() first, also "
                "after an error or an interrupt."
            )

    def open(self, changing: list[int]) -> None:
        self._changing = changing

    def close(self, failed: dict[int, Fault] | None = None) -> None:
        """End the call, then warn and raise. `failed` are faults that changed no record."""
        self._changing = None
        engine, pending_faults = self._engine, self._episodes.pending_faults
        if not (failed or engine.notices or pending_faults.raised or pending_faults.truncated):
            return
        notices, engine.notices, self._episodes.pending_faults = engine.notices, [], PendingFaults()
        if pending_faults.truncated:
            self.faults += len(pending_faults.truncated)
            notices.append(f"{faults.describe(pending_faults.truncated, engine.names)} Truncated.")
            for traceback in {fault.traceback for fault in pending_faults.truncated.values()} - {
                ""
            }:
                log.info("In the worker:\n%s", printable(traceback, keep="\n"))
        for notice in notices:
            warn(notice, FaultWarning)
        if raised := pending_faults.raised | (failed or {}):
            harmed = any(not fault.harmless for fault in raised.values())
            remedy = "Reset the envs named to go on." if harmed else ""
            raise faults.as_error(raised, engine.names, remedy)

    def query(self, chosen: Selection, build: Build) -> tuple[Any, ...]:
        engine = self._engine
        self.open([])
        engine.submit(chosen.slots, build)
        engine.collect(chosen.slots)
        answers = [engine.answers.pop(slot, None) for slot in chosen.given.tolist()]
        self.close(engine.take_faults(chosen.slots))
        return tuple(map(_writable, answers))

    def discard_steps(self, chosen: Selection) -> None:
        """Wait out steps that were sent to envs about to be reset, and drop their results."""
        under_way = chosen.ascending[self._episodes.doing[chosen.at] != 0]
        if len(under_way):
            self._episodes.discard(selection.by_indices(under_way, self._state.count))


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the caller's line, however deep in envwire we are."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("envwire."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def _writable(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value
