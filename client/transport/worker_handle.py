"""The client's end of one worker, across all the processes that take its place."""

from __future__ import annotations

import enum
import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from envwire.client.transport.faults import Fault
from envwire.client.transport.mailboxes import ClientMailbox
from envwire.client.transport.requests import (
    PendingRequest,
    are_rows,
    check_env_reply,
    steps_to_replay,
)
from envwire.client.transport.schema import Schema
from envwire.client.transport.servers import ServerConnection, WorkerLease
from envwire.protocol import codec
from envwire.protocol import messages as m
from envwire.protocol.errors import ProtocolError, UsageError
from envwire.protocol.rows import Rows
from envwire.steppath.deltas import Deltas

_OPEN_TIMEOUT_S, _REPLAY_TIMEOUT_S = 120.0, 3600.0


class WorkerState(enum.Enum):
    """The usual round is DOWN, `launch`, STARTING, `serve`, SERVING, `fail`, FAILED, `retire`."""

    DOWN = enum.auto()  # It has no process.
    STARTING = enum.auto()  # Its process is making its envs, or replaying their past.
    SERVING = enum.auto()  # Its process holds the envs as the pool knows them.
    FAILED = enum.auto()  # Its process is in doubt. Requests wait for the next one.
    CLOSING = enum.auto()


DOWN, STARTING, SERVING, FAILED, CLOSING = WorkerState
_MAY_FOLLOW = {
    DOWN: (STARTING, FAILED),  # An interrupt can cut a recovery short, which then begins again.
    STARTING: (SERVING, FAILED, CLOSING),
    SERVING: (FAILED, CLOSING),
    FAILED: (DOWN,),
    CLOSING: (FAILED,),
}


class WorkerHandle:
    """Sends requests, and matches replies to them in order. Only its methods change its fields.

    An interrupt can land between any two lines, so a transition orders its assignments such that
    DOWN and SERVING are never claimed wrongly. All other states lead to a new process.
    """

    schema: Schema  # From the first Opened.

    def __init__(self, server: ServerConnection, request: m.Open, timeout_s: float) -> None:
        if request.conventions and "conventions" not in server.welcome.capabilities:
            raise UsageError(
                f"{server.address} does not offer the Atari conventions {request.conventions}, "
                "which these settings need. Use another preset, or an envwire daemon."
            )
        self.server, self.open_request = server, request
        self.slots = [spec.index for spec in request.envs]  # Its envs as the pool numbers them,
        self.envs = list(range(len(self.slots)))  # and as the worker does.
        self.state = DOWN
        self.generation = -1
        self.checkpoint = 0  # The number of the one that the next process is to resume from.
        self.lease: WorkerLease | None = None
        self.peer = b""  # Its name at the router socket.
        self.shared: Rows | None = None
        self.mailbox: ClientMailbox | None = None
        self.fault = Fault(0, "")  # Why it last FAILED.
        self.hung_up = False  # Whether that was by ending a connection that it had taken.
        self.unanswered: deque[PendingRequest] = deque()
        self.deadline = math.inf  # For the first of those.
        self._timeout_s = timeout_s
        self._last_id = 0
        self._watched: tuple[int, float] = (-1, 0.0)  # A run of tasks, and since when it is due.
        self.has_atari_envs = request.envs[0].kind in m.ATARI_KINDS

    # Transitions

    def launch(self, lease: WorkerLease) -> None:
        self._become(STARTING)
        self.generation += 1
        self.lease, self.hung_up = lease, False

    def serve(self) -> None:
        """A process that has failed right after its last reply stays FAILED."""
        if self.state is not FAILED:
            self._become(SERVING)

    def fail(self, fault: Fault, hung_up: bool = False) -> None:
        """Of several faults, the first is the cause."""
        if self.state is not FAILED:
            self.fault, self.hung_up = fault, hung_up
            self._become(FAILED)

    def retire(self, withdrawn: Sequence[PendingRequest] = ()) -> list[PendingRequest]:
        """Forget the process. Return what it has not answered, with its `withdrawn` tasks."""
        unanswered = sorted([*self.unanswered, *withdrawn], key=lambda pending: pending.tasks)
        if unanswered and self.lease is not None:
            unanswered[0].strikes += 1
        self.forget_requests()
        self.share(None)
        self.lease = None
        self._become(DOWN)
        return unanswered

    def close(self) -> None:
        self._become(CLOSING)

    def _become(self, state: WorkerState) -> None:
        assert state in _MAY_FOLLOW[self.state], f"{self.state.name} cannot become {state.name}"
        self.state = state

    # Setting a process up

    def order(self) -> m.Order:
        """Describe the next generation's worker."""
        request = self.open_request
        first = request.envs[0]
        preloads = first.kind in m.MULTI_AGENT_KINDS or (
            first.kind == "atari" and not request.emulator
        )
        return m.Order(
            envs=len(self.envs),
            generation=self.generation + 1,
            game=first.name if preloads else "",
            reduces=request.observe == "reduced",
            mailbox=bool(request.mailbox and self.server.address.path),
            checkpoint=self.checkpoint or None,
        )

    def move_to(self, server: ServerConnection) -> None:
        assert self.state is DOWN
        self.server = server

    def connect(self, peer: bytes, post: Callable[[list[bytes]], None]) -> None:
        """Start afresh on a new connection, to which `post` sends frames."""
        assert self.lease is not None
        self.peer, self._post = peer, post
        self._deltas: Deltas | None = None
        self.open_request.deltas = (self.has_atari_envs and bool(self.lease.address.host)) or None
        self.forget_requests()

    def opened(self, schema: Schema) -> None:
        """Every generation must host the same envs."""
        known = getattr(self, "schema", schema)
        same = [each.identity for each in schema.envs] == [each.identity for each in known.envs]
        if not same or schema.row != known.row:
            raise ProtocolError(f"{self.server.address} now serves a different env.")
        self.schema = schema

    def share(self, memory: Any, mailbox: ClientMailbox | None = None) -> None:
        """Read rows from this memory, which may have a mailbox too. None lets go of both."""
        if self.mailbox is not None:
            self.mailbox.close()
        if mailbox is not None:
            mailbox.lay_out(memory)
        self.mailbox, self._watched = mailbox, (-1, 0.0)
        if mailbox is not None:
            mailbox.open()
        self.shared = None if memory is None else Rows(self.schema.row, len(self.envs), memory)

    # Requests and replies

    def send(self, pending: PendingRequest) -> None:
        request, self._last_id = pending.request, self._last_id + 1
        pending.id, pending.reply, pending.tasks = self._last_id, None, 0
        assert self.lease is not None
        frames = codec.encode(request, pending.id, self.lease.token, self.generation)
        if self.mailbox is not None:
            pending.tasks, self.mailbox.view.sent = self.mailbox.view.count, pending.id
        pending.size = len(frames[-1])
        self._post(frames)  # First, so that the worker starts sooner.
        self.unanswered.append(pending)
        if len(self.unanswered) == 1:
            self._start_clock()

    def accept(self, frames: list[Any]) -> tuple[PendingRequest, Any]:
        """Return the request that `frames` answer and the reply, or raise ProtocolError."""
        unanswered = self.unanswered
        reply, id, _, generation = codec.decode(frames)
        if (id, generation) == (0, self.generation) and type(reply) is m.Result and reply.played:
            return self._accept_notes(reply.played, reply)
        if not unanswered or (id, generation) != (unanswered[0].id, self.generation):
            said = f": {reply.message:.200}" if type(reply) is m.Error else ""
            raise ProtocolError(f"A reply with id {id} answers no request{said}.")
        if type(reply) is not m.Error:
            self._check(unanswered[0].request, reply)
        pending = unanswered.popleft()
        pending.strikes = 0
        if unanswered:
            self._start_clock()
        else:
            self.deadline = math.inf
        return pending, reply

    def _accept_notes(self, envs: list[int], reply: m.Result) -> tuple[PendingRequest, Any]:
        """Take the answer to a run of tasks. One that an interrupt gave up gets no slots."""
        if self.mailbox is None or len(set(envs).intersection(self.envs)) < len(envs):
            raise ProtocolError("A Result answers tasks that were not given.")
        request = m.Step(envs=envs, actions=[])
        check_env_reply(request, reply, self.schema.row.itemsize, with_rows=False)
        slots = [self.slots[env] for env in envs] if self.mailbox.awaits(envs) else []
        return PendingRequest(request, slots), reply

    def forget_requests(self) -> None:
        self.unanswered.clear()
        self.deadline = math.inf

    def rows_of(self, envs: list[int], reply: m.Result) -> Any:
        if self.shared is None:
            return reply.rows
        return self.shared.raw if len(envs) == len(self.envs) else self.shared.raw[envs]

    def _check(self, request: Any, reply: Any) -> None:
        kind = type(reply)
        if kind is not m.REPLY_TO[type(request)]:
            raise ProtocolError(f"{kind.__name__} does not answer {type(request).__name__}.")
        if isinstance(reply, m.EnvReply):
            with_rows = self.shared is None
            if with_rows and self.open_request.deltas and isinstance(reply, m.Result):
                self._expand_changes(request.envs, reply)
            check_env_reply(request, reply, self.schema.row.itemsize, with_rows)

    def _expand_changes(self, envs: list[int], reply: m.Result) -> None:
        row_bytes = self.schema.row.itemsize
        self._deltas = self._deltas or Deltas(len(self.envs), row_bytes)
        if reply.changes is not None:
            reply.rows = self._deltas.apply(envs, reply.changes)
        elif reply.rows is not None and are_rows(reply.rows, row_bytes, len(envs), len(envs)):
            self._deltas.keep(envs, reply.rows)

    # Deadlines

    def _start_clock(self) -> None:
        request, self.allowed_s = self.unanswered[0].request, self._timeout_s
        if type(request) is m.Open:  # Imports and ROMs take their time.
            self.allowed_s = max(self._timeout_s, _OPEN_TIMEOUT_S)
        elif type(request) is m.Close:  # It has a limit of its own.
            self.allowed_s = math.inf
        elif type(request) is m.RestoreState and not self.has_atari_envs:
            steps = sum(map(steps_to_replay, request.states))
            self.allowed_s += min(steps * min(self._timeout_s, 0.1), _REPLAY_TIMEOUT_S)
        self.deadline = time.monotonic() + self.allowed_s

    def overdue(self, now: float) -> str | None:
        """Say what is late, if anything. A run's clock starts when this first finds it due."""
        run = (
            self.mailbox.oldest_task_batch() if self.mailbox and self.state is not CLOSING else None
        )
        if run and not (self.unanswered and self.unanswered[0].tasks <= run[0]):
            if self.unanswered:
                self.deadline = now + self.allowed_s
            if self._watched[0] != run[0]:
                self._watched = run[0], now
            asked, allowed_s, late = (
                run[1],
                self._timeout_s,
                now >= self._watched[1] + self._timeout_s,
            )
        elif late := now >= self.deadline:
            asked, allowed_s = type(self.unanswered[0].request).__name__, self.allowed_s
        return f"did not answer {asked} within {allowed_s:g} s (step_timeout_s)" if late else None
