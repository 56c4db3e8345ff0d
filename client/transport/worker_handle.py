"""The client's handle on one worker. The handle stays when the worker's process is replaced."""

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

Post = Callable[[list[bytes]], None]  # Sends the frames of a message.
_OPEN_TIMEOUT_S, _REPLAY_TIMEOUT_S = 120.0, 3600.0


class WorkerState(enum.Enum):
    """A worker's life cycle.

    WorkerHandle's methods move it on: DOWN -launch-> STARTING -serve-> SERVING -fail-> FAILED
    -retire-> DOWN.
    """

    DOWN = enum.auto()  # No process.
    STARTING = enum.auto()  # The process is making its envs, or replaying the journal.
    SERVING = enum.auto()  # The process's envs are in the state that the pool expects.
    FAILED = enum.auto()  # The process cannot be trusted. Requests wait for its replacement.
    CLOSING = enum.auto()


DOWN, STARTING, SERVING, FAILED, CLOSING = WorkerState
_TRANSITIONS = {
    DOWN: (STARTING, FAILED),  # FAILED if an interrupt cut a recovery short.
    STARTING: (SERVING, FAILED, CLOSING),
    SERVING: (FAILED, CLOSING),
    FAILED: (DOWN,),
    CLOSING: (FAILED,),
}


class WorkerHandle:
    """Sends one worker's requests, matches replies to them in order, and tracks their deadlines.

    Only its own methods may change its fields.

    A KeyboardInterrupt can arrive between any two lines. So each transition orders its assignments
    such that the state is never wrongly DOWN or SERVING. Every other state is safe, because
    recovery then starts a new process.
    """

    schema: Schema  # Set once the worker has answered Open.

    def __init__(self, server: ServerConnection, request: m.Open, timeout_s: float) -> None:
        if request.conventions and "conventions" not in server.welcome.capabilities:
            raise UsageError(
                f"{server.address} does not offer the Atari conventions {request.conventions}, "
                "which these settings need. Use another preset, or an envwire daemon."
            )
        self.server, self.open_request = server, request
        self.slots = [spec.index for spec in request.envs]  # The envs' indices in the pool.
        self.envs = list(range(len(self.slots)))  # The envs' indices in the worker.
        self.threads = request.threads or 1
        self.state = DOWN
        self.generation = -1
        self.checkpoint = 0  # The recovery checkpoint that the next process resumes from.
        self.lease: WorkerLease | None = None
        self.peer = b""  # The worker's id at the RouterSocket.
        self.shared: Rows | None = None  # The rows in shared memory, if they are shared.
        self.mailbox: ClientMailbox | None = None
        self.fault = Fault(0, "")  # Why it last FAILED.
        self.hung_up = False  # Whether it failed by closing an established connection.
        self.unanswered: deque[PendingRequest] = deque()
        self.deadline = math.inf  # For the oldest unanswered request.
        self._timeout_s = timeout_s
        self._last_id = 0
        # The ticket of the oldest unfinished task batch, and when we first saw it.
        self._batch_timer: tuple[int, float] = (-1, 0.0)
        self.has_atari_envs = request.envs[0].kind in m.ATARI_KINDS

    # Transitions

    def launch(self, lease: WorkerLease) -> None:
        self._become(STARTING)
        self.generation += 1
        self.lease, self.hung_up = lease, False

    def serve(self) -> None:
        """Mark the worker as SERVING, unless it has failed since its last reply."""
        if self.state is not FAILED:
            self._become(SERVING)

    def fail(self, fault: Fault, hung_up: bool = False) -> None:
        """Mark the worker as FAILED. If it already is, keep the first fault as the cause."""
        if self.state is not FAILED:
            self.fault, self.hung_up = fault, hung_up
            self._become(FAILED)

    def retire(self, withdrawn: Sequence[PendingRequest] = ()) -> list[PendingRequest]:
        """Forget the process, and return its unanswered requests in the order they were made.

        `withdrawn` are the requests for its mailbox's unplayed tasks, which are merged in.
        """
        asked = [pending for pending in self.unanswered if not pending.is_aside]
        unanswered = sorted([*asked, *withdrawn], key=lambda pending: pending.tasks)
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
        assert state in _TRANSITIONS[self.state], f"{self.state.name} cannot become {state.name}"
        self.state = state

    # Setting a process up

    def order(self) -> m.Order:
        """Return the Order that asks a server for this worker's next process."""
        request = self.open_request
        first = request.envs[0]
        on_console = first.kind == "atari" and not request.emulator
        preloads = on_console or first.kind in m.MULTI_AGENT_KINDS
        return m.Order(
            envs=len(self.envs),
            generation=self.generation + 1,
            game=first.name if preloads else "",
            reduces=request.observe == "reduced",
            mailbox=bool(request.mailbox),
            threads=self.threads,
            checkpoint=self.checkpoint or None,
        )

    def move_to(self, server: ServerConnection) -> None:
        assert self.state is DOWN
        self.server = server

    def connect(self, peer: bytes, post: Post) -> None:
        """Start afresh on a new connection, to which `post` sends frames."""
        assert self.lease is not None
        self.peer, self._post = peer, post
        self._deltas: Deltas | None = None
        request, is_remote = self.open_request, bool(self.lease.address.host)
        request.deltas = (self.has_atari_envs and is_remote and not request.mailbox) or None
        if self.mailbox is not None:
            self.mailbox.send_tasks_to(peer)
        self.forget_requests()

    def opened(self, schema: Schema) -> None:
        """Store the schema. Raises ProtocolError if a replacement hosts other envs than before."""
        known = getattr(self, "schema", schema)
        same = [each.identity for each in schema.envs] == [each.identity for each in known.envs]
        if not same or schema.row != known.row:
            raise ProtocolError(f"{self.server.address} now serves a different env.")
        self.schema = schema

    def share(self, memory: Any, mailbox: ClientMailbox | None = None) -> None:
        """Read rows from the shared `memory`, and post tasks to `mailbox`. Either may be None."""
        if self.mailbox is not None:
            self.mailbox.close()
        if mailbox is not None:
            mailbox.send_tasks_to(self.peer)
        self.mailbox, self._batch_timer = mailbox, (-1, 0.0)
        self.shared = None if memory is None else Rows(self.schema.row, len(self.envs), memory)

    # Requests and replies

    def send(self, pending: PendingRequest, post: Post | None = None) -> None:
        """Send a request. `post`, if given, sends its frames in place of the main connection."""
        request, self._last_id = pending.request, self._last_id + 1
        pending.id, pending.reply, pending.tasks = self._last_id, None, 0
        assert self.lease is not None
        frames = codec.encode(request, pending.id, self.lease.token, self.generation)
        if self.mailbox is not None:
            pending.tasks, self.mailbox.channel.last_id = self.mailbox.channel.posted, pending.id
        pending.size = len(frames[-1])
        (post or self._post)(frames)  # Before the bookkeeping, so that the worker starts sooner.
        self.unanswered.append(pending)
        if len(self.unanswered) == 1:
            self._start_clock()

    def reply_is_early(self) -> bool:
        """Return whether rows are still to come for tasks before the oldest unanswered request."""
        if not (self.unanswered and self.mailbox and self.mailbox.is_remote):
            return False
        return 0 < self.mailbox.oldest_ticket() <= self.unanswered[0].tasks

    def accept(self, envelope: codec.Envelope) -> tuple[PendingRequest, Any]:
        """Return the request that a message answers and the reply, or raise ProtocolError."""
        unanswered = self.unanswered
        reply, id, _, generation = envelope
        if (id, generation) == (0, self.generation) and type(reply) is m.Result and reply.played:
            return self._accept_task_reply(reply.played, reply)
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

    def _accept_task_reply(self, envs: list[int], reply: m.Result) -> tuple[PendingRequest, Any]:
        """Handle the Result that a worker sends when tasks have failures or large infos.

        If the pool stopped waiting for the batch after an interrupt, the request gets no slots.
        """
        if self.mailbox is None or envs != sorted(set(envs).intersection(self.envs)):
            raise ProtocolError("A Result answers tasks that were not given.")
        request = m.Step(envs=envs, actions=[])
        check_env_reply(request, reply, self.schema.row.itemsize, with_rows=self.shared is None)
        slots = [self.slots[env] for env in envs] if self.mailbox.awaits(envs) else []
        return PendingRequest(request, slots), reply

    def forget_requests(self) -> None:
        self.unanswered.clear()
        self.deadline = math.inf

    def rows_of(self, envs: list[int], reply: m.Result) -> Any:
        """Return the raw rows of these envs, from shared memory or else from the reply."""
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
        """Rebuild `reply.rows` if only their changes came, and keep them as the next baseline."""
        row_bytes = self.schema.row.itemsize
        self._deltas = self._deltas or Deltas(len(self.envs), row_bytes)
        if reply.changes is not None:
            reply.rows = self._deltas.apply(envs, reply.changes)
        elif reply.rows is not None and are_rows(reply.rows, row_bytes, len(envs)):
            self._deltas.keep(envs, reply.rows)

    # Deadlines

    def _start_clock(self) -> None:
        """Set the deadline for the oldest unanswered request."""
        request, self.allowed_s = self.unanswered[0].request, self._timeout_s
        if type(request) is m.Open:  # Imports and loading ROMs are slow.
            self.allowed_s = max(self._timeout_s, _OPEN_TIMEOUT_S)
        elif type(request) is m.Close:  # The engine applies close_timeout_s.
            self.allowed_s = math.inf
        elif type(request) is m.RestoreState and not self.has_atari_envs:
            steps = sum(map(steps_to_replay, request.states))
            self.allowed_s += min(steps * min(self._timeout_s, 0.1), _REPLAY_TIMEOUT_S)
        self.deadline = time.monotonic() + self.allowed_s

    def overdue(self, now: float) -> str | None:
        """Describe the request or task batch that has timed out, or return None.

        Posting tasks reads no clock, so a task batch's timer starts when this method first sees it.
        A request that is queued behind a task batch has its deadline pushed back meanwhile.
        """
        mailbox = None if self.state is CLOSING else self.mailbox
        ticket = mailbox.oldest_ticket() if mailbox else 0
        if mailbox and ticket and not (self.unanswered and self.unanswered[0].tasks < ticket):
            if self.unanswered:
                self.deadline = now + self.allowed_s
            if self._batch_timer[0] != ticket:
                self._batch_timer = ticket, now
            allowed_s = self._timeout_s
            if late := now >= self._batch_timer[1] + allowed_s:
                asked = mailbox.request_name(ticket)
        elif late := now >= self.deadline:
            asked, allowed_s = type(self.unanswered[0].request).__name__, self.allowed_s
        return f"did not answer {asked} within {allowed_s:g} s (step_timeout_s)" if late else None
