"""The client's end of one worker, across all the processes that take its place."""

from __future__ import annotations

import functools
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from envwire.atari.pixels.reducer import make_reducer
from envwire.client.recovery.journal import Journal, PendingRequest
from envwire.client.transport.faults import Fault
from envwire.client.transport.schema import Schema
from envwire.client.transport.servers import ServerConnection, WorkerLease
from envwire.protocol import messages as m
from envwire.protocol import spaces
from envwire.protocol.errors import ProtocolError
from envwire.protocol.messages import CONSOLE_KINDS, SEAT_KINDS
from envwire.protocol.reduction import Reduction
from envwire.protocol.rows import Rows
from envwire.protocol.shortcuts import briefs
from envwire.protocol.shortcuts.deltas import Deltas
from envwire.protocol.shortcuts.repeats import Repeats

_OPEN_TIMEOUT_S, _REPLAY_TIMEOUT_S = 120.0, 3600.0
_BRIEFLY_ANSWERED = (m.Step, m.Reset)
_FEW_ROWS = 16  # Up to so many are quicker to copy one by one.
BARE = m.Result()  # Stands for every brief reply: the rows are in shared memory, and all went well.


class WorkerHandle:
    """Sends jobs, matches replies to them in order, and copies results to the pool's stage."""

    schema: Schema

    def __init__(
        self, server: ServerConnection, request: m.Open, timeout_s: float, journaled: bool
    ) -> None:
        self.server, self.open_request = server, request
        self.slots = [spec.index for spec in request.envs]
        self.envs = list(range(len(self.slots)))
        self.journal = Journal(len(self.envs)) if journaled else None
        self.attributes: dict[tuple[int, str], Any] = {}  # What SetAttr has set, by env and name.
        self.pending: deque[PendingRequest] = deque()
        self.lease: WorkerLease | None = None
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
        self._consoles = request.envs[0].kind in CONSOLE_KINDS
        self._viewed: Rows | None = None  # The shared rows that the next two show.
        self._views: list[tuple[Any, Any, Callable[[], None] | None]] = []
        self._whole: tuple[Any, Any] = (None, None)
        self._reducers: list[tuple[Any, tuple[int, ...]]] = []

    def order(self) -> m.Order:
        """Describe the next generation's worker."""
        request = self.open_request
        games = {spec.name for spec in request.envs}
        first = request.envs[0]
        plain_game = first.kind in SEAT_KINDS or (first.kind == "atari" and not first.options)
        return m.Order(
            envs=len(self.envs),
            generation=self.generation + 1,
            game=games.pop() if plain_game and len(games) == 1 else "",
            reduces=request.observe == "reduced",
        )

    def connect(self, peer: Any, post: Callable[[list[bytes]], None], direct: bool) -> None:
        """Start afresh on a new connection, to which `post` sends frames."""
        assert self.lease is not None
        self.peer, self._post, self._direct = peer, post, direct
        self._usual: tuple[Any, ...] | None = None  # The form of the last full Step's one array.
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

    def send(self, job: PendingRequest) -> None:
        request, self._last_id = job.request, self._last_id + 1
        job.id, job.reply, form = self._last_id, None, None
        if self._direct and type(request) is m.Step and len(request.actions) == 1:
            form = request.actions[0].dtype, request.actions[0].shape[1:]
        if form is not None and form == self._usual:
            envs = None if len(request.envs) == len(self.envs) else request.envs
            frames = briefs.step(job.id, envs, request.actions[0].tobytes())
        else:
            assert self.lease is not None
            frames = self._outgoing.encode(request, job.id, self.lease.token, self.generation)
            self._usual = form or self._usual
        job.size = len(frames[-1])
        self._post(frames)  # First, so that the worker starts sooner.
        self.pending.append(job)
        if len(self.pending) == 1:
            self._start_clock()

    def _start_clock(self) -> None:
        request, self.allowed_s = self.pending[0].request, self.timeout_s
        if type(request) is m.Open:  # Imports and ROMs take their time.
            self.allowed_s = max(self.timeout_s, _OPEN_TIMEOUT_S)
        elif type(request) is m.RestoreState and not self._consoles:
            # It may replay whole episodes, whose logs take ten bytes a step or more.
            steps = sum(state.nbytes for state in request.states) / 10
            self.allowed_s += min(steps * min(self.timeout_s, 0.1), _REPLAY_TIMEOUT_S)
        self.deadline = time.monotonic() + self.allowed_s

    def extend(self, since: float) -> None:
        """Count the time from `since`, if that is later."""
        self.deadline = max(self.deadline, since + self.allowed_s)

    def accept(self, frames: list[Any]) -> tuple[PendingRequest, Any]:
        """Return the job that `frames` answer and the reply, or raise ProtocolError."""
        pending = self.pending
        if self._direct and pending and frames == briefs.result(pending[0].id):
            reply = BARE
            if self.shared is None or type(pending[0].request) not in _BRIEFLY_ANSWERED:
                raise ProtocolError("A brief Result answers Step or Reset, with shared memory.")
        else:
            reply, id, _, generation = self._incoming.decode(frames)
            if not pending or (id, generation) != (pending[0].id, self.generation):
                said = f": {reply.message:.200}" if type(reply) is m.Error else ""
                raise ProtocolError(f"A reply with id {id} answers no request{said}.")
            if type(reply) is not m.Error:
                self._check(pending[0].request, reply)
        job = pending.popleft()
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

    def stage_shared(self, envs: list[int]) -> None:
        """Do what `stage` does for the shared rows, through views that are made only once."""
        shared = self.shared
        assert shared is not None
        if shared is not self._viewed:
            self._viewed, self._views = shared, [self._view(shared, env) for env in self.envs]
            self._whole = self._own_rows.reshape(-1).data, shared.raw.reshape(-1).data
        if len(envs) == len(self.envs) and not self._reducers:
            self._whole[0][:] = self._whole[1]
            return
        if len(envs) > _FEW_ROWS and not self._reducers:
            picked = np.array(envs)
            self._own_rows[picked] = shared.raw.take(picked, axis=0)
            return
        for env in envs:
            target, row, reduce = self._views[env]
            target[:] = row
            if reduce is not None:
                reduce()

    def _view(self, shared: Rows, env: int) -> tuple[Any, Any, Callable[[], None] | None]:
        own, row = self._own_rows[env], shared.raw[env]
        if not self._reducers:
            return own.data, row.data, None
        (reducer, shape), start = self._reducers[env], self._obs_offset
        screens = row[start : start + math.prod(shape)].reshape(shape)
        reduce = functools.partial(reducer, screens, self._frames[env])
        return own[:start].data, row[:start].data, reduce

    def forget_memory(self) -> None:
        self.shared = self._viewed = None
        self._views, self._whole = [], (None, None)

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
