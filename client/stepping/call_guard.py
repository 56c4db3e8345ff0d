"""Brackets each call of a pool: refuses it if need be, notices interrupts, and reports faults."""

from __future__ import annotations

import logging
import os
import sys
import warnings
from collections.abc import Sequence

import numpy as np

from envwire.client.engine.engine import Engine
from envwire.client.state.env_state import UNSTARTED, EnvState, any_set
from envwire.client.state.selection import Selection
from envwire.client.stepping.episodes import Episodes, PendingFaults
from envwire.client.transport import faults
from envwire.client.transport.faults import Faults
from envwire.protocol.errors import FaultWarning, NeedsResetError, UsageError, printable

log = logging.getLogger("envwire.client")


class CallGuard:
    """A call that was opened and never closed was interrupted, and the next one cleans up.

    This needs no exception handler, so it works at whichever line a Ctrl-C arrives.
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
            episodes.faults = PendingFaults()
            self._engine.after_interrupt()
            self._changing = None

    def check_idle(self, chosen: Selection, started: bool) -> None:
        """Refuse envs that are stepping, and if `started`, envs that have no episode."""
        if any_set(doing := self._episodes.doing[chosen.at]):
            raise UsageError(f"Env {chosen.ascending[doing != 0][0]} is stepping. recv() it first.")
        phase = self._state.phase[chosen.at]
        if started and UNSTARTED in phase.tobytes():
            named = faults.name_envs(chosen.ascending[phase == 0].tolist(), self._engine.names)
            raise NeedsResetError(
                f"{named}: no episode is under way. Call reset() or reset_indices() first, also "
                "after an error or an interrupt."
            )

    def open(self, changing: list[int]) -> None:
        """Begin a call. If it is interrupted, the slots `changing` will need a reset."""
        self._changing = changing

    def close(self, failed: Faults | None = None, notices: Sequence[str] = ()) -> None:
        """End the call, then warn and raise. `failed` are faults that changed no env's state."""
        self._changing = None
        recovery, pending = self._engine.recovery, self._episodes.faults
        news = recovery.notices or pending.raised or pending.truncated
        if not (failed or notices or news):
            return
        replaced, names = recovery.take_notices(), self._engine.names
        self._episodes.faults = PendingFaults()
        notices = [*replaced, *notices]
        if pending.truncated:
            self.faults += len(pending.truncated)
            notices.append(f"{faults.describe(pending.truncated, names)} Truncated.")
            for traceback in {fault.traceback for fault in pending.truncated.values()} - {""}:
                log.info("In the worker:\n%s", printable(traceback, keep="\n"))
        for notice in notices:
            warn(notice, FaultWarning)
        if raised := pending.raised | (failed or {}):
            harmed = any(not fault.harmless for fault in raised.values())
            raise faults.as_error(raised, names, "Reset the envs named to go on." * harmed)


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the caller's line, however deep in envwire we are."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("envwire."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
