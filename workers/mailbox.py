"""The worker's side of a mailbox: a queue of tasks in memory shared with a local client.

A task is one env's step, reset, clone or restore, and a task batch is all that the client posted at
once. Generated code (`steppath/worker_code.py`) takes each batch from the queue. After the envs
have played it, that code stacks their observations into the client's memory and wakes the client.
No message is sent, unless the envs return infos or fail. See docs/step-path.md.
"""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from envwire.native.settings import fallback_reason
from envwire.protocol import checks
from envwire.protocol import messages as m
from envwire.protocol.errors import UsageError
from envwire.steppath import mailbox, tasks
from envwire.steppath.stacking import Stacking, stacking_for
from envwire.system import host
from envwire.system.files import closer
from envwire.system.spin import Spin
from envwire.workers.config import WorkerConfig
from envwire.workers.env_group import EnvGroup, failure_of
from envwire.workers.fd_socket import Offer
from envwire.workers.listener import TICK_MS, Listener

_BATCH_READY = [(-1, 0)]  # A stand-in for a poll's events, which means "a task batch is ready".


def compiled_part() -> bool:
    """Load the mailbox's machine code, and return False if this process cannot run any."""
    if fallback_reason():
        return False
    from envwire.steppath import worker_code  # noqa: F401

    return True


class WorkerMailbox:
    """Plays the tasks that a client posts.

    Args:
        group: The envs. Their rows move to the shared memory.
        request: The Share request that set up this mailbox.
        offer: The descriptors sent for that request: the memory of the rows and the queue, the
            memory of the pool's completion counter, our wakeup fd, and the client's.
        listener: The ZeroMQ socket. A message on it ends `serve`.
        config: The worker's settings.
        handle: Carries out a Step or a Reset request.
    """

    def __init__(
        self,
        group: EnvGroup,
        request: m.Share,
        offer: Offer,
        listener: Listener,
        config: WorkerConfig,
        handle: Callable[[Any], m.Result],
    ) -> None:
        if request.mailbox != group.opened.mailbox:
            raise UsageError("Opened has offered no such mailbox. Share the rows alone.")
        from envwire.steppath import worker_code

        self._code = worker_code
        self._group, self._listener = group, listener
        self._form = form = group.task_form(request.frames)
        sizes = group.row.itemsize, len(group.all), form
        memory = offer.memory(0, mailbox.memory_bytes(*sizes))
        self._counter = mailbox.Tally.from_buffer(offer.memory(1, ctypes.sizeof(mailbox.Tally)))
        with contextlib.ExitStack() as cleanup:
            self._waiter = cleanup.enter_context(contextlib.closing(host.Waiter()))
            self._waiter.watch(listener.descriptor)
            cleanup.callback(closer(self, *(given := offer.split_off(2))))
            try:
                own_wakeup_fd, client_wakeup_fd = given
                self._waiter.listen(own_wakeup_fd)
            except (ValueError, OSError):
                raise UsageError("A mailbox needs two eventfds after its two memfds.") from None
            self.close = cleanup.pop_all().close

        self._mailbox, self._task_batch = mailbox.Mailbox(), np.zeros(len(group.all), form.dtype(0))
        *self._mapped, self._state_buffers = mailbox.lay_out(
            self._mailbox, memory, *sizes, client_wakeup_fd
        )
        self._types = self._task_batch["type"]
        self._addresses = ctypes.addressof(self._mailbox), self._task_batch.ctypes.data
        self._handle, self._spin, self._handled = handle, Spin(config.spin_s), 0
        self._deliver_to(Stacking(), 0)
        self._counters = config.counters.data
        group.share(memory)
        self._bind_steps()

    def _bind_steps(self) -> None:
        """Prepare the fast path, in which compiled code steps the envs straight from the tasks."""
        self._batched = batched = self._group.batched
        self._step = None
        if batched is not None and self._form.frames:
            self._step = batched.stepper(self._task_batch["env"], self._task_batch["action0"])

    def attach(self, request: m.Attach, offer: Offer) -> None:
        """Map the client's frame stacks and output batches, where observations are to go."""
        history, ring = (np.frombuffer(offer.memory(each, 1), np.uint8) for each in range(2))
        number = checks.integer("number", request.number, 1, 2**32 - 1)
        stacking = stacking_for(request, self._group.row, len(self._group.all), history, ring)
        self._mailbox.first_slot = request.first_slot
        self._deliver_to(stacking, number)

    def _deliver_to(self, stacking: Stacking, number: int) -> None:
        self._stacking = stacking
        self._destination = ctypes.addressof(stacking), number, ctypes.addressof(self._counter)

    def serve(self, handled: int, stop: threading.Event, may_block: bool) -> m.Result | None:
        """Wait for task batches and play them.

        Args:
            handled: The id of the last request that the worker has answered.
            stop: Ends the wait when it is set.
            may_block: Wait without a timeout. Otherwise `stop` is checked every TICK_MS.

        Returns:
            A reply that must be sent (see `play`), or None if a message has arrived or `stop` is
            set.
        """
        listener, wait, self._handled = self._listener, self._spin.wait, handled
        timeout_s = -1 if may_block else TICK_MS / 1000
        if listener.poll(0):  # The socket's descriptor would not report messages already queued.
            return None
        while not stop.is_set():
            if reply := self.play(handled):
                return reply
            for descriptor, _ in wait(self._poll, timeout_s):
                if descriptor == listener.descriptor and listener.poll(0):
                    return None
        return None

    def _poll(self, timeout_s: float) -> list[tuple[int, int]]:
        if self._code.is_due(self._addresses[0], self._handled, timeout_s != 0):
            return _BATCH_READY
        return self._waiter.poll(timeout_s, 2)

    def play(self, handled: int) -> m.Result | None:
        """Play the waiting task batches, except those that must wait for an unanswered request.

        `handled` is the id of the last request answered. A batch stays in the queue if the client
        sent a newer request before posting it.

        Stops at the first batch that has infos or failures, and returns them as a reply to send.
        That batch's observations are not stacked here: the client does so when it gets the reply.
        """
        code, task_batch = self._code, self._task_batch
        while counts := code.take(*self._addresses, handled):
            others, steps = divmod(counts, tasks.OTHERS_UNIT)  # The steps come first in a batch.
            notes, (stacking, attachment, counter) = None, self._destination
            if self._group.batched is not self._batched:  # An env was rebuilt.
                self._bind_steps()
            if self._step is not None and self._step(steps) is None:
                self._counters[0] += steps
            elif steps:
                notes = self._carry_out(tasks.STEP, task_batch[:steps], None)
            if others:
                kind = int(self._types[steps])
                notes = self._carry_out(kind, task_batch[steps : steps + others], notes)
                attachment *= kind == tasks.RESET  # Clones and restores stack nothing.
            if notes is not None:
                played = task_batch["env"][: steps + others].tolist()
                infos = [notes[0].get(env, {}) for env in played] if notes[0] else None
                return m.Result(played=played, infos=infos, failures=notes[1] or None)
            code.finish(*self._addresses, steps + others, stacking, attachment, counter)
        return None

    def _carry_out(self, kind: int, part: np.ndarray, notes: _Notes | None) -> _Notes | None:
        """Play tasks of one kind in Python. Return `notes` with their infos and failures added."""
        try:
            if kind in (tasks.CLONE, tasks.RESTORE):
                envs, restore = part["env"].tolist(), kind == tasks.RESTORE
                result = self._group.use_state_buffers(envs, self._state_buffers, restore)
            else:
                request_of = self._form.step if kind == tasks.STEP else self._form.reset
                result = self._handle(request_of(part))
        except Exception as error:
            result = m.Result(failures=[failure_of(env, error) for env in part["env"].tolist()])
        if result.infos is None and result.failures is None:
            return notes
        infos, failures = notes or ({}, [])
        if result.infos is not None:
            infos.update(zip(part["env"].tolist(), result.infos, strict=True))
        return infos, failures + (result.failures or [])


_Notes = tuple[dict[int, dict[Any, Any]], list[m.Failure]]  # Infos by env, and failures.
