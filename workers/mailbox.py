"""A worker's end of its mailbox: it plays the tasks that its client leaves in shared memory."""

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

_DUE = [(-1, 0)]  # Stands among a poll's events for a run that can be taken.


def compiled_part() -> bool:
    """Load the mailbox's machine code, and return False if this process cannot run any."""
    if fallback_reason():
        return False
    from envwire.steppath import worker_code  # noqa: F401

    return True


class WorkerMailbox:
    """Has `group` write its rows to the offer's memory. `handle` carries out a Step or a Reset."""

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
        self._tally = mailbox.Tally.from_buffer(offer.memory(1, ctypes.sizeof(mailbox.Tally)))
        with contextlib.ExitStack() as cleanup:
            self._waiter = cleanup.enter_context(contextlib.closing(host.Waiter()))
            self._waiter.watch(listener.descriptor)
            cleanup.callback(closer(self, *(given := offer.split_off(2))))
            try:
                own_bell, clients_bell = given
                self._waiter.listen(own_bell)
            except (ValueError, OSError):
                raise UsageError("A mailbox needs two eventfds after its two memfds.") from None
            self.close = cleanup.pop_all().close

        self._mailbox, self._run = mailbox.Mailbox(), np.zeros(len(group.all), form.dtype(0))
        *self._mapped, self._cells = mailbox.lay_out(self._mailbox, memory, *sizes, clients_bell)
        self._types = self._run["type"]
        self._addresses = ctypes.addressof(self._mailbox), self._run.ctypes.data
        self._handle, self._spin, self._handled = handle, Spin(config.spin_s), 0
        self._deliver_to(Stacking(), 0)
        self._counters = config.counters.data
        group.share(memory)
        self._bind_steps()

    def _bind_steps(self) -> None:
        """Let consoles play straight from the run, if they can."""
        self._batched = batched = self._group.batched
        self._step = None
        if batched is not None and self._form.frames:
            self._step = batched.stepper(self._run["env"], self._run["action0"])

    def attach(self, request: m.Attach, offer: Offer) -> None:
        history, ring = (np.frombuffer(offer.memory(each, 1), np.uint8) for each in range(2))
        number = checks.integer("number", request.number, 1, 2**32 - 1)
        stacking = stacking_for(request, self._group.row, len(self._group.all), history, ring)
        self._mailbox.first_slot = request.first_slot
        self._deliver_to(stacking, number)

    def _deliver_to(self, stacking: Stacking, number: int) -> None:
        self._stacking = stacking
        self._destination = ctypes.addressof(stacking), number, ctypes.addressof(self._tally)

    def serve(self, handled: int, stop: threading.Event, patient: bool) -> m.Result | None:
        """Go on playing until a run needs a message, or one arrives.

        `handled` is the id of the last request. Unless `patient`, it looks at `stop` each tick.
        """
        listener, wait, self._handled = self._listener, self._spin.wait, handled
        timeout_s = -1 if patient else TICK_MS / 1000
        if listener.poll(0):  # Its descriptor signals only a change, not what is queued.
            return None
        while not stop.is_set():
            if notes := self.play(handled):
                return notes
            for descriptor, _ in wait(self._poll, timeout_s):
                if descriptor == listener.descriptor and listener.poll(0):
                    return None
        return None

    def _poll(self, timeout_s: float) -> list[tuple[int, int]]:
        if self._code.is_due(self._addresses[0], self._handled, timeout_s != 0):
            return _DUE
        return self._waiter.poll(timeout_s, 2)

    def play(self, handled: int) -> m.Result | None:
        """Play the runs that wait for no later request, up to the first with infos or failures.

        Return these. Such a run is left for the client to deliver, once it has them.
        """
        code, run = self._code, self._run
        while counts := code.take(*self._addresses, handled):
            others, steps = divmod(counts, tasks.OTHERS_UNIT)
            notes, (stacking, attachment, tally) = None, self._destination
            if self._group.batched is not self._batched:  # An env was built anew.
                self._bind_steps()
            if self._step is not None and self._step(steps) is None:
                self._counters[0] += steps
            elif steps:
                notes = self._carry_out(tasks.STEP, run[:steps], None)
            if others:
                notes = self._carry_out(
                    kind := int(self._types[steps]), run[steps : steps + others], notes
                )
                attachment *= kind == tasks.RESET
            if notes is not None:
                played = run["env"][: steps + others].tolist()
                infos = [notes[0].get(env, {}) for env in played] if notes[0] else None
                return m.Result(played=played, infos=infos, failures=notes[1] or None)
            code.finish(*self._addresses, steps + others, stacking, attachment, tally)
        return None

    def _carry_out(self, kind: int, part: np.ndarray, notes: _Notes | None) -> _Notes | None:
        try:
            if kind in (tasks.CLONE, tasks.RESTORE):
                envs = part["env"].tolist()
                result = self._group.use_state_buffers(envs, self._cells, kind == tasks.RESTORE)
            else:
                result = self._handle(
                    (self._form.step if kind == tasks.STEP else self._form.reset)(part)
                )
        except Exception as error:
            result = m.Result(failures=[failure_of(env, error) for env in part["env"].tolist()])
        if result.infos is None and result.failures is None:
            return notes
        infos, failures = notes or ({}, [])
        if result.infos is not None:
            infos.update(zip(part["env"].tolist(), result.infos, strict=True))
        return infos, failures + (result.failures or [])


_Notes = tuple[dict[int, dict[Any, Any]], list[m.Failure]]  # Infos by env, and failures.
