"""The main function of a worker process, which also runs in a standby that takes over."""

from __future__ import annotations

import bdb
import mmap
import os
import pickle
import random
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from envwire.protocol.addresses import Address
from envwire.protocol.keys import Keys
from envwire.protocol.messages import Order
from envwire.system import IS_PORTABLE, host
from envwire.system.processes import linux_forking
from envwire.workers.backends.catalog import Catalog
from envwire.workers.config import WorkerConfig
from envwire.workers.env_group import EnvGroup
from envwire.workers.loop import Worker
from envwire.workers.standby import Forked, Standbys

COUNTER_BYTES = 64  # A cache line for each worker: its steps, its errors and its standbys.
_MAX_PLAN_BYTES = 1 << 16


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerPlan:
    """One worker to start."""

    order: Order
    session: bytes
    address: Address  # The template fills in the bound port before the worker sees this.
    ports: range | None  # The TCP ports to try; None leaves the choice to the kernel.
    counter: int  # The worker's row in `Template.counters`.
    spin_s: float
    memory_bytes: int | None  # How much the worker may allocate.


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerContext:
    """The settings and resources that all workers of a server share."""

    catalog: Catalog
    keys: Keys | None
    counters: mmap.mmap
    set_up: Callable[[], None] | None  # Called first in each worker.
    # For takeovers: the template sends a WorkerPlan to this socket, and then wakes the one standby
    # that is to read it. The standby answers with its pid.
    plans: socket.socket


def counters_in(shared: mmap.mmap) -> np.ndarray:
    return np.frombuffer(shared, np.int64).reshape(-1, COUNTER_BYTES // 8)


def standbys_in(shared: mmap.mmap, row: int) -> np.ndarray:
    """Return the table of one worker's standbys. See `Standbys`."""
    return counters_in(shared)[row, 2:6].reshape(2, 2)


def send_plan(to: socket.socket, plan: WorkerPlan, sockets: list[socket.socket]) -> None:
    socket.send_fds(to, [pickle.dumps(plan)], [each.fileno() for each in sockets])


def receive_plan(plans: socket.socket) -> tuple[WorkerPlan, list[socket.socket]]:
    """Read a plan and its sockets. Unpickling is safe: only the template writes to `plans`."""
    message, descriptors, _, _ = socket.recv_fds(plans, _MAX_PLAN_BYTES, 2)
    sockets = [socket.socket(fileno=each) for each in descriptors]
    for each in sockets:
        each.set_inheritable(False)
        each.setblocking(False)
    return pickle.loads(message), sockets


def run(
    common: WorkerContext, plan: WorkerPlan, server: socket.socket, *fd_server: socket.socket
) -> None:
    """Serve on these sockets until the worker is closed.

    A standby is forked inside `_serve`, and comes back here by raising `Forked`. The standby waits
    until it must take over, and then calls `_serve` with new sockets and its inherited envs.
    """
    os.setpgid(0, 0)  # Lead a process group, so that the template can end our envs' subprocesses.
    inherited = None if IS_PORTABLE else linux_forking.resources()
    _set_up(common)
    sockets, group, standbys = [server, *fd_server], None, None
    while True:
        checkpoint = standbys.number if standbys else 0
        if inherited is not None:
            standbys = Standbys(standbys_in(common.counters, plan.counter), plan.address, inherited)
        try:
            if group is not None and standbys is not None:
                # A standby has just taken over. It needs a standby of its own, in case it dies
                # before the next checkpoint. Then it tells the template that it is ready.
                standbys.fork(checkpoint)
                common.plans.send(str(os.getpid()).encode())
            _serve(common, plan, sockets, standbys, group)
            return
        except Forked as forked:
            group = forked.group or group
        assert standbys is not None
        for each in sockets:
            each.close()
        standbys.wait()
        plan, sockets = receive_plan(common.plans)


def _set_up(common: WorkerContext) -> None:
    if common.set_up is not None:
        common.set_up()
    if "PYTHONBREAKPOINT" not in os.environ:
        sys.breakpointhook = _refuse_breakpoint
    common.catalog.import_modules()
    np.random.seed()  # Otherwise all forked workers would draw the same random numbers.
    random.seed()


def _refuse_breakpoint(*_: Any, **__: Any) -> None:
    raise bdb.BdbQuit  # As pdb does without a terminal. `codec.describe` adds advice for the user.


def _serve(
    common: WorkerContext,
    plan: WorkerPlan,
    sockets: list[socket.socket],
    standbys: Standbys | None,
    group: EnvGroup | None,
) -> None:
    config = WorkerConfig(
        catalog=common.catalog,
        max_envs=plan.order.envs,
        keys=common.keys,
        session=plan.session,
        spin_s=plan.spin_s,
        counters=counters_in(common.counters)[plan.counter],
        standbys=standbys,
    )
    # Creating the Worker starts ZeroMQ's I/O thread, which inherits our scheduling policy. A worker
    # that spins has a core to itself, so its I/O thread is left without SCHED_BATCH: the thread
    # then wakes at once, which is faster.
    with host.batch_threads(not plan.spin_s):
        fd_server = sockets[1] if plan.address.path else None
        worker = Worker(sockets[0], plan.address, config, fd_server, group)
    if plan.memory_bytes is not None:
        host.limit_memory(plan.memory_bytes)
    with host.batch_threads():
        worker.run()
