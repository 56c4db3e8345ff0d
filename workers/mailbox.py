"""The worker's side of a mailbox: plays the client's tasks. See docs/step-path.md.

A task is one env's step, reset, clone or restore, and a task batch is all that the client posted at
once. `TaskPlayer` plays a task batch. Its two subclasses differ in how tasks arrive and results
leave: through shared memory, or through ZeroMQ.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import threading
import time
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_int64, c_uint16
from typing import Any

import numpy as np

from envwire.native.settings import fallback_reason
from envwire.protocol import checks
from envwire.protocol import messages as m
from envwire.protocol.errors import UsageError
from envwire.steppath import tasks
from envwire.steppath.infos import InfoWriter
from envwire.steppath.mailbox import CompletionCounter, MailboxMemory, bitmap_bytes
from envwire.steppath.stacking import stacking_for
from envwire.system import host
from envwire.system.files import closer
from envwire.system.spin import Spin
from envwire.workers.config import WorkerConfig
from envwire.workers.env_group import EnvGroup, Outcome, failure_of
from envwire.workers.fd_socket import Offer
from envwire.workers.listener import TICK_MS, Listener

_BATCH_READY = [(-1, 0)]  # A stand-in for a poll's events, which means "a task batch is ready".
_FRAME_BYTES = 1 << 20  # A larger row frame is split, unless it holds only one env.


def compiled_part() -> bool:
    """Load the mailbox's machine code, and return False if this process cannot run any."""
    if fallback_reason():
        return False
    from envwire.steppath import worker_code  # noqa: F401

    return True


class TaskPlayer:
    """Plays task batches on a worker's envs.

    Generated code steps Atari games on the console, on all of the worker's threads. Meanwhile the
    calling thread plays the other tasks in Python.
    """

    def __init__(self, group: EnvGroup, request: m.Share, config: WorkerConfig) -> None:
        if request.mailbox is None or request.mailbox != group.opened.mailbox:
            raise UsageError("Opened has offered no such mailbox. Share the rows alone.")
        from envwire.steppath import worker_code

        self._code, self._group, self._counters = worker_code, group, config.counters.data
        self._format = form = group.task_format(request.frames)
        count = len(group.all)
        self._memory = MailboxMemory(count, group.row.itemsize, form)
        self._batch, self._others = np.zeros(count, form.dtype(0)), np.zeros(count, form.dtype(0))
        # Views that are made once, since a cheap env's step takes no longer than a few numpy calls.
        self._other_envs, self._other_types, self._other_floats = (
            self._others[name].data for name in ("env", "type", "floats")
        )
        self._other_actions = functools.lru_cache(16)(functools.partial(form.actions, self._others))
        self._compiled_envs = np.zeros(count, np.uint16)
        self._player = worker_code.Player(
            batch=self._batch.ctypes.data,
            others=self._others.ctypes.data,
            compiled_envs=self._compiled_envs.ctypes.data_as(POINTER(c_uint16)),
            compiled_tasks=(c_uint16 * count)(),
        )
        self._address = ctypes.addressof(self._player)
        self._play_step = worker_code.step_job(self._player)

    def _use(self, memory: mmap.mmap, is_shared: bool) -> None:
        """Put the mailbox in `memory`, and move the envs' rows there."""
        self._memory.place(memory, self._player.mailbox)
        self._group.move_rows(memory, is_shared)
        self._infos = InfoWriter(self._memory.infos, self._group.sendable_info)
        self._has_had_infos = False  # Until then, the buffers rightly say that there are none.
        self._bind_steps()

    def _bind_steps(self) -> None:
        """Point the generated code at the back end's compiled step, if it has one."""
        player, self._batched = self._player, self._group.batched
        player.step_function = None
        if self._batched is not None and self._format.frames:
            self._step_job = self._batched.step_job(self._format.actions(self._batch, 0))
            player.step_function, player.step_context = self._step_job[:2]
            player.running = self._batched.running.ctypes.data_as(POINTER(POINTER(c_bool)))

    def _play(self, count: int) -> m.Result | None:
        """Play the first `count` tasks of `self._batch`.

        If a task fails or an info does not fit its buffer, the tasks that Python has played are
        left unfinished, and their results are returned as a reply to send.
        """
        if self._group.batched is not self._batched:  # An env was rebuilt.
            self._bind_steps()
        if not (compiled := self._code.sort(self._address, count)):
            return self._play_in_python()
        assert self._batched is not None
        threads = self._batched.prepare()
        threads.start(self._play_step, self._compiled_envs, compiled)
        self._counters[0] += compiled
        try:
            return self._play_in_python() if compiled < count else None
        finally:
            threads.finish()

    def _play_in_python(self) -> m.Result | None:
        steps, count = self._player.python_steps, self._player.python_tasks
        envs = self._other_envs[:count].tolist()
        infos, failures = self._carry_out(envs[:steps], 0) if steps else ([], [])
        if count > steps:
            more_infos, more_failures = self._carry_out(envs[steps:], steps)
            infos, failures = infos + more_infos, failures + more_failures
        self._counters[0] += steps
        if failures or not (self._format.frames or self._write_infos(envs, infos)):
            self._counters[1] += len(failures)
            return self._group.task_result(envs, infos, failures)
        self._code.finish_others(self._address)
        return None

    def _write_infos(self, envs: list[int], infos: list[Any]) -> bool:
        self._has_had_infos = self._has_had_infos or any(infos)
        try:
            return not self._has_had_infos or all(map(self._infos.write, envs, infos))
        except UsageError:  # The info is past the protocol's limits, which a reply will report.
            return False

    def _carry_out(self, envs: list[int], first: int) -> Outcome:
        """Play the tasks of these envs, which have one type, and start at `self._others[first]`."""
        kind, group, count = self._other_types[first], self._group, len(envs)
        try:
            if kind == tasks.STEP:
                actions = self._other_actions(self._other_floats[0])
                return group.step(m.Step(envs=envs, actions=[leaf[:count] for leaf in actions]))
            if kind in (tasks.CLONE, tasks.RESTORE):
                group.use_state_buffers(envs, self._memory.states, restore=kind == tasks.RESTORE)
                return [None] * count, []
            return group.reset(self._format.reset(self._others[first : first + count]))
        except Exception as error:
            return [None] * count, [failure_of(env, error) for env in envs]

    def close(self) -> None:
        pass


class SharedMailbox(TaskPlayer):
    """Serves a client on this host, which posts its tasks to a queue in shared memory.

    `offer` has the descriptors that came with the Share request: the mailbox's memory, the memory
    of the pool's completion counter, this worker's wakeup fd, and the client's.
    """

    def __init__(
        self,
        group: EnvGroup,
        request: m.Share,
        config: WorkerConfig,
        offer: Offer,
        listener: Listener,
    ) -> None:
        super().__init__(group, request, config)
        self._listener, self._spin, self._handled = listener, Spin(config.spin_s), 0
        memory, mailbox = offer.memory(0, self._memory.size), self._player.mailbox
        counter = offer.memory(1, ctypes.sizeof(CompletionCounter))
        mailbox.counter = ctypes.pointer(CompletionCounter.from_buffer(counter))
        with contextlib.ExitStack() as cleanup:
            self._waiter = cleanup.enter_context(contextlib.closing(host.Waiter()))
            self._waiter.watch(listener.descriptor)
            cleanup.callback(closer(self, *(given := offer.split_off(2))))
            try:
                own_wakeup_fd, mailbox.client_wakeup_fd = given
                self._waiter.listen(own_wakeup_fd)
            except (ValueError, OSError):
                raise UsageError("A mailbox needs two eventfds after its two memfds.") from None
            self._cleanup = cleanup.pop_all()
        self._use(memory, is_shared=True)

    def attach(self, request: m.Attach, offer: Offer) -> None:
        """Map the client's history and ring, where observations are to be stacked."""
        history, ring = (offer.memory(each, 1) for each in range(2))
        number = checks.integer("number", request.number, 1, 2**32 - 1)
        stacking = stacking_for(request, self._group.row, len(self._group.all), history, ring)
        mailbox = self._player.mailbox
        mailbox.stacking, mailbox.attachment = ctypes.pointer(stacking), number
        mailbox.first_slot = request.first_slot

    def serve(self, handled: int, stop: threading.Event, may_block: bool) -> m.Result | None:
        """Wait for task batches and play them.

        Args:
            handled: The id of the last request that the worker has answered.
            stop: Ends the wait when it is set.
            may_block: Wait without a timeout. Otherwise `stop` is checked every TICK_MS.

        Returns:
            A reply that must be sent, or None if a message has arrived or `stop` is set.
        """
        listener, wait, self._handled = self._listener, self._spin.wait, handled
        timeout_s = -1 if may_block else TICK_MS / 1000
        if listener.poll(0):  # The socket's descriptor would not report messages already queued.
            return None
        while not stop.is_set():
            if reply := self.play_queued(handled):
                return reply
            for descriptor, _ in wait(self._poll, timeout_s):
                if descriptor == listener.descriptor and listener.poll(0):
                    return None
        return None

    def _poll(self, timeout_s: float) -> list[tuple[int, int]]:
        if self._code.is_due(self._address, self._handled, timeout_s != 0):
            return _BATCH_READY
        return self._waiter.poll(timeout_s, 2)

    def play_queued(self, handled: int) -> m.Result | None:
        """Play the task batches that were posted before any request with an id above `handled`.

        Stops at the first one that needs a reply, and returns that reply.
        """
        code, address = self._code, self._address
        while count := code.take(address, handled):
            began = time.perf_counter_ns()
            reply = self._play(count)
            finished = count - len(reply.played or ()) if reply else count
            code.report(address, finished, time.perf_counter_ns() - began)
            if reply:
                return reply
        return None

    def close(self) -> None:
        self._cleanup.close()


class RemoteMailbox(TaskPlayer):
    """Serves a client that sends its tasks in Tasks messages. `send` passes a row frame to it."""

    def __init__(
        self, group: EnvGroup, request: m.Share, config: WorkerConfig, send: Callable[[Any], None]
    ) -> None:
        super().__init__(group, request, config)
        self._use(mmap.mmap(-1, self._memory.size, mmap.MAP_PRIVATE), is_shared=False)
        self._send, player, memory = send, self._player, self._memory
        widths = memory.rows.shape[1], memory.infos.shape[1]
        player.delta_room = 8 + sum(bitmap_bytes(width) + width for width in widths)
        # The generated code reads a little past the end of what it has sent.
        sizes = memory.rows.size + 64, memory.infos.size + 64, player.delta_room * len(group.all)
        self._arrays = [np.zeros(size, np.uint8) for size in sizes]
        player.sent_rows, player.sent_infos, player.deltas = (a.ctypes.data for a in self._arrays)
        player.delta_sizes = (c_int64 * len(group.all))()
        self._frame = np.zeros(2 + max(_FRAME_BYTES, player.delta_room) // 8, np.int64)
        self._batch_bytes = self._batch.view(np.uint8).data

    def play_message(self, payload: Any, handled: int) -> m.Result | None:
        """Play the task batch of a Tasks message, and send its rows. Return any reply to send."""
        count, rest = divmod(len(payload) - 8, self._format.size)
        if rest or not 0 < count <= len(self._batch):
            raise UsageError(f"Tasks needs a ticket, and 1 to {len(self._batch)} whole tasks.")
        if int.from_bytes(payload[8:16], "little") != handled:
            return None  # The client has abandoned these tasks, and sent newer requests.
        began = time.perf_counter_ns()
        self._batch_bytes[: len(payload) - 8] = payload[8:]
        reply, frame = self._play(count), self._frame
        frame.data.cast("B")[:8], frame[1] = payload[:8], time.perf_counter_ns() - began
        while (end := self._code.gather(self._address, frame, 16, frame.nbytes)) > 16:
            self._send(frame[: end // 8].tobytes())
            frame[1] = 0
        return reply
