"""The figures that `envwire status` and the metrics show."""

from __future__ import annotations

import os
import time
from collections import deque
from typing import Any

from envwire.protocol.errors import printable
from envwire.server.sessions import Session, Sessions
from envwire.system import machine, meters

_RATE_WINDOW_S = 3
_MAX_LISTED_WORKERS = 2048  # Keeps a report within `limits.MAX_HEADER_BYTES`.


class StatusReporter:
    """Builds a server's status report: memory, steps and faults, by session and in total."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._started = time.monotonic()
        self._samples: deque[tuple[float, dict[int, int]]] = deque(maxlen=_RATE_WINDOW_S)

    def sample(self) -> None:
        """Record the step counts. Call about once a second: rates cover the last few samples."""
        steps = {s.number: self._totals(s)[0] for s in self._sessions.live.values()}
        self._samples.append((time.monotonic(), steps))

    def report(self) -> dict[str, Any]:
        sessions = self._sessions
        exits = sessions.template.exits()
        listed = [self._session(session, exits) for session in sessions.live.values()]

        def total(key: str) -> Any:
            return sum(session[key] for session in listed)

        own_bytes = meters.memory_bytes(os.getpid()) + meters.memory_bytes(sessions.template.pid)
        report = {
            "version": machine.version_of(),
            "pid": os.getpid(),
            "uptime_s": time.monotonic() - self._started,
            "envs": total("envs"),
            "workers": len(sessions.workers),
            "steps": sessions.past.steps + total("steps"),
            "steps_per_s": total("steps_per_s"),
            "faults": sessions.past.faults + total("faults"),
            "memory_bytes": total("memory_bytes") + own_bytes,
            "sessions": listed,
        }
        room = _MAX_LISTED_WORKERS
        for session in listed:
            session["workers"] = session["workers"][:room]
            room -= len(session["workers"])
        return report

    def _session(self, session: Session, exits: dict[int, int]) -> dict[str, Any]:
        steps, faults = self._totals(session)
        now = time.monotonic()
        then, before = self._samples[0] if self._samples else (self._started, {})
        workers: list[dict[str, Any]] = [
            {
                "pid": worker.pid,
                "game": printable(worker.order.game)[:40],
                "envs": worker.order.envs,
                "generation": worker.order.generation,
                "alive": worker.pid not in exits,
                "memory_bytes": meters.memory_bytes(worker.pid),
            }
            for worker in session.workers.values()
        ]
        return {
            "session": session.number,
            "client": session.label,
            "age_s": now - session.started,
            "envs": sum(worker["envs"] for worker in workers),
            "steps": steps,
            "steps_per_s": (steps - before.get(session.number, 0))
            / max(now - max(then, session.started), 1e-3),
            "faults": faults,
            "memory_bytes": sum(worker["memory_bytes"] for worker in workers),
            "worker_count": len(workers),
            "workers": workers,
        }

    def _totals(self, session: Session) -> tuple[int, int]:
        """Return the session's (steps, faults), including those of workers that have ended."""
        rows = [worker.counter for worker in session.workers.values()]
        steps, errors = self._sessions.template.counters[rows, :2].sum(axis=0).tolist()
        return session.past.steps + steps, session.past.faults + errors
