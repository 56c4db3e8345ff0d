"""The client's side of the mailboxes, which carry tasks to workers and their results back.

A task is one env's step or reset, and a task batch is all that one call posts to one worker.
Generated code (`steppath/client_code.py`) posts tasks and collects their rows. This module sets up
the memory, and handles the rare cases: logging tasks for recovery, timeouts and failed workers.

Tasks are numbered from 0 in each mailbox. Each env has a "ticket" that says what it waits for: 0
for nothing, BY_MESSAGE for the reply to a message, or else 1 + the number of the first task in its
task batch. Its "stage", in the mailbox, says how far its task has got.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
from collections.abc import Iterator, Sequence
from ctypes import POINTER, c_int64, c_uint8
from typing import Any

import numpy as np

from envwire.client.transport.relay import Relay, zmq_function
from envwire.client.transport.requests import PendingRequest
from envwire.client.transport.router_socket import Loss
from envwire.client.transport.servers import WorkerLease
from envwire.protocol import codec
from envwire.protocol import messages as m
from envwire.protocol.keys import Keys
from envwire.protocol.rows import Rows, observation_bytes
from envwire.steppath.infos import InfoReader
from envwire.steppath.mailbox import (
    PLAYED,
    POSTED,
    Channel,
    CompletionCounter,
    Dispatch,
    MailboxMemory,
)
from envwire.steppath.stacking import Stacking
from envwire.steppath.tasks import CLONE, NOTHING, RESET, RESTORE, TaskFormat
from envwire.system import host
from envwire.system.files import closer
from envwire.system.memory.mapping import map_file
from envwire.system.memory.pages import sealed_file

BY_MESSAGE = -1
_NAMES = {RESET: "Reset", CLONE: "CloneState", RESTORE: "RestoreState"}
_MAX_RELAYS = 8


class Mailboxes:
    """What all mailboxes of a pool have in common. Arrays are indexed by slot.

    Args:
        form: The layout of a task.
        tickets: int64, each env's ticket.
        latest: Where rows are collected.
        wakeup_fd: The descriptor through which workers and relays end the client's wait.

    Attributes:
        tasks: uint8 (envs, task size). Each env's next task is written here, and then posted.
        stacked: Whether the observation in `latest` has already been stacked.
        infos: Where info buffers are collected, or None for Atari envs.
        is_current: False if a mailbox was opened or closed since the last `bind`.
    """

    def __init__(self, form: TaskFormat, tickets: np.ndarray, latest: Rows, wakeup_fd: int) -> None:
        self.form, self.tickets, self.latest, self.wakeup_fd = form, tickets, latest, wakeup_fd
        self.tasks = np.zeros((count := len(tickets), form.size), np.uint8)
        self.types = form.view(self.tasks)["type"]
        self.stacked = np.zeros(count, np.bool_)
        self.infos = None if form.frames else InfoReader(count)
        self.is_current = False
        self.counter_file = sealed_file("envwire-counter", mmap.PAGESIZE)
        self._close_file = closer(self, self.counter_file)
        self._counter: Any = CompletionCounter.from_buffer(map_file(self.counter_file))
        self.dispatch = Dispatch(
            counter=ctypes.cast(ctypes.addressof(self._counter), POINTER(CompletionCounter)),
            tickets=tickets.ctypes.data_as(POINTER(c_int64)),
            stacked=self.stacked.ctypes.data_as(POINTER(c_uint8)),
            tasks=self.tasks.ctypes.data,
            rows=latest.raw.ctypes.data,
            infos=self.infos and self.infos.buffers.ctypes.data,
            task_bytes=form.size,
            head_bytes=min([latest.row.itemsize, *(at for _, at in observation_bytes(latest.row))]),
            **{name: zmq_function(name) for name in ("zmq_send", "zmq_errno")},
        )
        self.address = ctypes.addressof(self.dispatch)
        self.relays: list[Relay] = []

    def bind(self, mailboxes: Sequence[ClientMailbox | None]) -> None:
        """Tell the generated code each env's mailbox. An env with None gets no tasks."""
        addresses = [ctypes.addressof(each.channel) if each else 0 for each in mailboxes]
        self._channels: list[Any] = [np.array(addresses, np.uintp), *set(mailboxes)]
        self.dispatch.channels = ctypes.cast(
            self._channels[0].ctypes.data, POINTER(POINTER(Channel))
        )
        self.is_current = True

    def least_busy_relay(self) -> Relay:
        """Return the relay for a further remote worker. There is one for every two cores."""
        most = min(math.ceil(host.usable_cores() / 2), _MAX_RELAYS)
        if len(self.relays) < most and all(relay.channels for relay in self.relays):
            self.relays.append(Relay(self.dispatch))
        return min(self.relays, key=lambda relay: len(relay.channels))

    @contextlib.contextmanager
    def relays_paused(self) -> Iterator[None]:
        with contextlib.ExitStack() as resume:
            for relay in self.relays:
                resume.enter_context(relay.paused())
            yield

    def attach_relays(self, stacking: Stacking, number: int) -> None:
        """Do for the relays what an Attach request does for a local worker."""
        with self.relays_paused():
            for channel in (each for relay in self.relays for each in relay.channels.values()):
                channel.mailbox.attachment, channel.mailbox.stacking = 0, ctypes.pointer(stacking)
                channel.mailbox.attachment = number

    def close(self) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._close_file)
            while self.relays:
                cleanup.callback(self.relays.pop().close)
        self._channels, self._counter = [], None  # Lets their memory be unmapped.


class ClientMailbox:
    """The mailbox of one worker process. A replacement worker gets a new one.

    Set it up with `use_shared` or `use_remote`.

    The queue is circular, so posted tasks are copied to a log before they are overwritten. They
    stay there until the recovery journal takes them.
    """

    def __init__(self, owner: Mailboxes, slots: list[int]) -> None:
        self._owner, self.form, self._first_slot = owner, owner.form, slots[0]
        self._tickets = owner.tickets[slots[0] : slots[-1] + 1]
        self.memory = MailboxMemory(len(slots), owner.latest.row.itemsize, owner.form)
        self.channel = Channel(wakeup_fd=host.new_wakeup_fd())
        self.channel.mailbox.first_slot = slots[0]
        self._close_wakeup_fd = closer(self, self.channel.wakeup_fd)
        self.descriptors = [owner.counter_file, self.channel.wakeup_fd, owner.wakeup_fd]
        self._relay: Relay | None = None
        self._log = bytearray()
        # Three task numbers: the first task in the log, the next task to copy to the log, and the
        # next task to count towards a recovery checkpoint.
        self._log_start = self._logged = self._counted = 0

    @property
    def is_remote(self) -> bool:
        return self._relay is not None

    def use_shared(self, memory: mmap.mmap) -> None:
        """Put the mailbox in `memory`, which has `self.memory.size` bytes."""
        self.memory.place(memory, self.channel.mailbox)
        self._owner.is_current = False

    def use_remote(self, lease: WorkerLease, generation: int) -> None:
        """Put the mailbox in private memory, for a relay to fill. Call `connect` next."""
        self._close_wakeup_fd()
        self.use_shared(mmap.mmap(-1, self.memory.size, mmap.MAP_PRIVATE))
        channel, owner, self._address = self.channel, self._owner, lease.address
        channel.mailbox.counter = owner.dispatch.counter
        channel.mailbox.client_wakeup_fd = owner.wakeup_fd
        self._envelope = np.frombuffer(codec.encode(m.Tasks(), 0, lease.token, generation)[0], "u1")
        self._payload = np.zeros(8 + len(self._tickets) * self.form.size, np.uint8)
        channel.envelope, channel.envelope_bytes = self._envelope.ctypes.data, self._envelope.size
        channel.payload = self._payload.ctypes.data
        vars(channel)["keeps_mapped"] = self.memory  # For as long as the relay has the channel.
        self._relay = owner.least_busy_relay()

    def connect(self, keys: Keys | None, share: list[bytes]) -> None:
        """Have the relay connect to the worker, and send it the frames of a Share request."""
        assert self._relay is not None
        self._relay.add(self.channel, self._address, keys, share)

    def send_tasks_to(self, peer: bytes) -> None:
        """Note the worker's id at the socket that sends tasks, if it is remote."""
        if self._relay is not None:
            self.channel.peer = c_int64.from_buffer_copy(peer).value

    def loss(self) -> Loss | None:
        """Return why a remote worker's rows can no longer arrive, or None."""
        return None if self._relay is None else self._relay.loss_of(self.channel)

    def close(self) -> None:
        self._owner.is_current = False
        self._close_wakeup_fd()
        if self._relay is not None and self._relay in self._owner.relays:
            self._relay.remove(self.channel, self._address)

    def awaits(self, envs: list[int]) -> bool:
        """Return whether all of these envs are waiting for a task."""
        return bool((self._tickets[envs] > 0).all())

    def is_writing(self) -> bool:
        """Return whether observations are being stacked now, or the worker died while it was."""
        return PLAYED in self.memory.stages.tobytes()

    def oldest_ticket(self) -> int:
        """Return the ticket of the oldest unfinished task batch, or 0 if there is none."""
        pairs = zip(self._tickets.tolist(), self.memory.stages.tobytes(), strict=True)
        return min([ticket for ticket, stage in pairs if ticket > 0 and stage <= PLAYED], default=0)

    def request_name(self, ticket: int) -> str:
        """Return what a task batch asks for, as a request's name for a timeout message."""
        return _NAMES.get(int(self.form.view(self._task_batch(ticket))["type"].min()), "Step")

    def _task_batch(self, ticket: int) -> np.ndarray:
        queue = self.memory.queue
        tasks = queue[(ticket - 1 + np.arange(len(self._tickets))) % len(queue)]
        return tasks[: self.form.view(tasks)["last"].argmax() + 1]

    # The log

    def update_log(self, wanted: bool) -> tuple[int, int]:
        """Copy new tasks to the log before the queue wraps around, or drop them if not `wanted`.

        Returns the number of task batches and of bytes posted since the last call.
        """
        if not wanted:
            self.drop_log()
        self._copy_new()
        batches, size = self.channel.batches, (self._logged - self._counted) * self.form.size
        self.channel.batches, self._counted = 0, self._logged
        return batches, size

    def drop_log(self) -> None:
        posted = self.channel.posted
        self._log, self._log_start, self._logged = bytearray(), posted, posted

    def _copy_new(self) -> None:
        count, queue = self.channel.posted, self.memory.queue
        start = self._logged % len(queue)
        stop = start + count - self._logged
        new = queue[start:stop].tobytes() + queue[: max(stop - len(queue), 0)].tobytes()
        self._log[(self._logged - self._log_start) * self.form.size :] = new
        self._logged = count

    def logged(self) -> np.ndarray:
        """Return a copy of all logged tasks, uint8 (tasks, task size)."""
        self._copy_new()
        return self._rows_of(self._log[:])

    def take_log(self, stop: int) -> np.ndarray | None:
        """Remove the tasks before number `stop` from the log, and return them, or None if none."""
        if (size := (stop - self._log_start) * self.form.size) <= 0:
            return None
        self._copy_new()
        tasks = self._rows_of(self._log[:size])
        self._log, self._log_start = self._log[size:], stop
        return tasks

    def _rows_of(self, tasks: bytearray) -> np.ndarray:
        return np.ndarray((len(tasks) // self.form.size, self.form.size), np.uint8, tasks)

    def withdraw(self) -> list[PendingRequest]:
        """Stop waiting for this worker, and return its unplayed tasks as requests to send again.

        The results of the tasks that it has played are collected. Only steps and resets become
        requests. Withdrawn tasks are blanked in the log, so that a replay does not play them too.

        The caller must first revoke all workers' access to the history, or a late write would go
        unnoticed. A remote worker's relay must be paused, or this mailbox closed.
        """
        self._copy_new()
        owner, tickets, withdrawn = self._owner, self._tickets, []
        played = np.flatnonzero((tickets > 0) & (self.memory.stages.copy() != POSTED))
        owner.latest.raw[self._first_slot + played] = self.memory.rows[played]
        if owner.infos is not None:
            owner.infos.buffers[self._first_slot + played] = self.memory.infos[played]
        tickets[played] = 0
        for ticket in np.unique(tickets[tickets > 0]).tolist():
            tasks = self._task_batch(ticket)
            envs = self.form.view(tasks)["env"]
            unplayed = tickets[envs] == ticket
            tickets[envs[unplayed]] = 0
            for request in self.form.requests(tasks[unplayed]):
                slots = [self._first_slot + env for env in request.envs]
                tickets[request.envs] = BY_MESSAGE
                withdrawn.append(PendingRequest(request, slots, tasks=ticket - 1))
            if (start := ticket - 1 - self._log_start) >= 0:
                logged: Any = self.form.view(self._rows_of(self._log))
                logged["type"][start + np.flatnonzero(unplayed)] = NOTHING
                del logged  # A view would keep the log from growing.
        return withdrawn
