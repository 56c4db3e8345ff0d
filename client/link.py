"""The client's end of one worker, across all the processes that take its place."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from envwire.client.faults import Fault
from envwire.client.journal import Job, Journal
from envwire.client.schema import Schema
from envwire.client.sources import Lease, Source
from envwire.protocol import messages as m
from envwire.protocol import seat_names, spaces
from envwire.protocol.deltas import Deltas
from envwire.protocol.errors import ProtocolError
from envwire.protocol.names import CONSOLES
from envwire.protocol.pixels import Reduction, make_reducer
from envwire.protocol.repeats import Repeats
from envwire.protocol.rows import Rows

_OPEN_TIMEOUT_S, _REPLAY_TIMEOUT_S = 120.0, 3600.0


class Link:
    """Sends jobs, matches replies to them in order, and copies results to the pool's stage."""

    schema: Schema

    def __init__(self, source: Source, request: m.Open, timeout_s: float, journaled: bool) -> None:
        self.source, self.open_request = source, request
        self.slots = [spec.index for spec in request.envs]
        self.envs = list(range(len(self.slots)))
        self.journal = Journal(len(self.envs)) if journaled else None
        self.attributes: dict[tuple[int, str], Any] = {}  # What SetAttr has set, by env and name.
        self.pending: deque[Job] = deque()
        self.lease: Lease | None = None
        self.peer: Any = None  # Its line, or its name at the switchboard.
        self.generation = -1
        self.fault: Fault | None = None  # Set until the supervisor has dealt with it.
        self.ready = False  # Whether the worker holds the envs as the pool knows them.
        self.failures = 0  # In a row, with no progress between them.
        self.retry_at = 0.0
        self.deadline = math.inf
        self.timeout_s = timeout_s
        self.shared: Rows | None = None
        self._last_id = 0
        self._consoles = request.envs[0].kind in CONSOLES
        self._reducers: list[tuple[Any, tuple[int, ...]]] = []

    def order(self) -> m.Order:
        """Describe the next generation's worker."""
        request = self.open_request
        games = {spec.name for spec in request.envs}
        first = request.envs[0]
        plain_game = first.kind in seat_names.KINDS or (first.kind == "atari" and not first.options)
        return m.Order(
            envs=len(self.envs),
            generation=self.generation + 1,
            game=games.pop() if plain_game and len(games) == 1 else "",
            reduces=request.observe == "reduced",
        )

    def connect(self, peer: Any, post: Callable[[list[bytes]], None]) -> None:
        """Start afresh on a new connection, to which `post` sends frames."""
        assert self.lease is not None
        self.peer, self._post = peer, post
        self._outgoing, self._incoming = Repeats(), Repeats()
        self._deltas: Deltas | None = None
        self.open_request.deltas = (self._consoles and bool(self.lease.address.host)) or None
        self.pending.clear()
        self.fault, self.deadline = None, math.inf

    def attach(self, stage: Rows) -> None:
        """Direct results to `stage`, which has a row for each env of the pool."""
        self._own_rows = stage.raw[self.slots[0] : self.slots[-1] + 1]
        if self.open_request.observe == "screens" and self._consoles:
            reduction = Reduction(**self.open_request.reduction)
            self._obs_offset = self.schema.row.fields["obs0"][1]  # type: ignore[index]
            self._frames = [stage.fields["obs0"][slot, 0] for slot in self.slots]
            for each in self.schema.envs:
                assert each.console is not None
                height, width = each.console.screen_size
                palettes = each.console.rgb_palette, each.console.gray_palette
                reducer = make_reducer(reduction, (height, width), *palettes)
                self._reducers.append((reducer, (2, height, width)))

    def send(self, job: Job) -> None:
        assert self.lease is not None
        self._last_id += 1
        frames = self._outgoing.encode(
            job.request, self._last_id, self.lease.token, self.generation
        )
        job.id, job.size, job.reply = self._last_id, len(frames[-1]), None
        self.pending.append(job)
        if len(self.pending) == 1:
            self._start_clock()
        self._post(frames)

    def _start_clock(self) -> None:
        request, self.allowed_s = self.pending[0].request, self.timeout_s
        if type(request) is m.Open:  # Imports and ROMs take their time.
            self.allowed_s = max(self.timeout_s, _OPEN_TIMEOUT_S)
        elif type(request) is m.RestoreState and not self._consoles:
            # It may replay whole episodes, whose logs take ten bytes a step or more.
            steps = sum(state.nbytes for state in request.states) / 10
            self.allowed_s += min(steps * min(self.timeout_s, 0.1), _REPLAY_TIMEOUT_S)
        self.deadline, self._extended = time.monotonic() + self.allowed_s, False

    def extend(self, since: float) -> None:
        """Count the time from `since` instead, once for each job."""
        if not self._extended and since + self.allowed_s > self.deadline:
            self.deadline, self._extended = since + self.allowed_s, True

    def accept(self, frames: list[Any]) -> tuple[Job, Any]:
        """Return the job that `frames` answer and the reply, or raise ProtocolError."""
        reply, id, _, generation = self._incoming.decode(frames)
        if not self.pending or (id, generation) != (self.pending[0].id, self.generation):
            said = f": {reply.message:.200}" if type(reply) is m.Error else ""
            raise ProtocolError(f"A reply with id {id} answers no request{said}.")
        job = self.pending[0]
        if type(reply) is not m.Error:
            self._check(job.request, reply)
        self.pending.popleft()
        job.strikes = 0
        if self.pending:
            self._start_clock()
        else:
            self.deadline = math.inf
        return job, reply

    def _check(self, request: Any, reply: Any) -> None:
        kind = type(reply)
        if kind is not m.REPLY_TO[type(request)]:
            raise ProtocolError(f"{kind.__name__} does not answer {type(request).__name__}.")
        if not isinstance(reply, m.EnvReply):
            return
        count, fits = len(request.envs), True
        if isinstance(reply, m.Result):
            fits = reply.infos is None or len(reply.infos) == count
            if self.shared is None:
                fits = fits and self._has_rows(request.envs, reply)
            if type(request) is m.Rollout:
                trace, most = reply.trace or [], request.actions[0].shape[1]
                fits = (
                    fits and len(trace) == count and all(self._are_rows(t, 0, most) for t in trace)
                )
        else:
            fits = len(self.answers_of(reply) or ()) == count
        if isinstance(reply, m.Values):
            for place in set(reply.spaces or ()).intersection(range(len(reply.values))):
                reply.values[place] = spaces.from_data(reply.values[place])
        if not fits or (reply.failures and any(f.env not in request.envs for f in reply.failures)):
            raise ProtocolError(f"{kind.__name__} does not fit the {count} envs of its request.")

    def _has_rows(self, envs: list[int], reply: m.Result) -> bool:
        """Turn any changes into rows, and say whether the reply then has one for each env."""
        if not self.open_request.deltas:
            return self._are_rows(reply.rows, len(envs), len(envs))
        self._deltas = self._deltas or Deltas(len(self.envs), self.schema.row.itemsize)
        if reply.changes is not None:
            reply.rows = self._deltas.apply(envs, reply.changes)
        elif reply.rows is not None and self._are_rows(reply.rows, len(envs), len(envs)):
            self._deltas.keep(envs, reply.rows)
        else:
            return False
        return True

    def _are_rows(self, rows: np.ndarray | None, least: int, most: int) -> bool:
        return (
            rows is not None
            and rows.dtype == np.uint8
            and rows.shape[1:] == (self.schema.row.itemsize,)
            and least <= len(rows) <= most
        )

    def rows_of(self, envs: list[int], reply: m.Result) -> Any:
        if self.shared is None:
            return reply.rows
        return self.shared.raw if len(envs) == len(self.envs) else self.shared.raw[envs]

    def answers_of(self, reply: m.EnvReply) -> list[Any] | None:
        if isinstance(reply, m.Values):
            return reply.values
        return reply.states if isinstance(reply, m.States) else reply.trace

    def stage(self, envs: list[int], rows: np.ndarray) -> None:
        """Copy rows to the stage, reducing their pixels if the worker has not."""
        if self._reducers:
            start = self._obs_offset
            for position, env in enumerate(envs):
                reducer, shape = self._reducers[env]
                self._own_rows[env, :start] = rows[position, :start]
                screens = rows[position, start : start + 2 * shape[1] * shape[2]]
                reducer(screens.reshape(shape), self._frames[env])
        elif len(envs) == len(self.envs):
            self._own_rows[:] = rows
        else:
            self._own_rows[envs] = rows
